"""What nodes keep on disk so that the next plan needs no download."""

from collections.abc import Sequence

from topology.reconcile import improves, stocked, target
from topology.state import NodeId, NodeState, Plan


def fallbacks(nodes: Sequence[NodeState], plan: Plan) -> list[Plan | None]:
    """For each of the plan's nodes, the plan that would follow its loss."""
    return [target([node for node in nodes if node.id != lost], plan.model, plan) for lost in plan.nodes]


def covered(nodes: Sequence[NodeState], plan: Plan) -> bool:
    return all(fallback and stocked(nodes, fallback) for fallback in fallbacks(nodes, plan))


def layers_to_keep(node: NodeId, nodes: Sequence[NodeState], plan: Plan) -> tuple[list[int], list[int]]:
    """The node's layers in a better plan that waits for them, and those that it may inherit."""

    def layers(*plans: Plan | None) -> list[int]:
        return sorted({i for each in plans if each for s in each.stages if s.node == node for i in s.layers})

    better = target(nodes, plan.model, plan)
    return layers(better if better and improves(better, plan) else None), layers(*fallbacks(nodes, plan))
