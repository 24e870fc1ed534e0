"""What a deployment needs on disk to survive the loss of any one node."""

from collections.abc import Sequence

from topology.placement import DoesNotFit, offers, place
from topology.reconcile import usable
from topology.state import NodeState, Plan


def fallbacks(nodes: Sequence[NodeState], plan: Plan) -> list[Plan | DoesNotFit]:
    """For each of the plan's nodes, the plan that would follow its loss."""
    offered = offers(usable(nodes, plan.model.name), plan.model.name)
    return [
        place([offer for offer in offered if offer.node != lost], plan.model, plan) for lost in plan.nodes
    ]


def covered(nodes: Sequence[NodeState], plan: Plan) -> bool:
    stock = {n.id: set(s.layers) for n in nodes for s in n.stock if s.model == plan.model.name}
    return all(
        isinstance(fallback, Plan) and all(set(s.layers) <= stock.get(s.node, set()) for s in fallback.stages)
        for fallback in fallbacks(nodes, plan)
    )
