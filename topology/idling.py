"""When an idle model is unloaded, and which node sees to it."""

from collections.abc import Sequence

from topology.state import Model, NodeId, NodeState, Plan

FOREVER = -1.0  # the `Model.keep_alive` of a model that a request has asked to stay
KEEP_ALIVE_PROTOCOL = 2


def idle_seconds_allowed(nodes: Sequence[NodeState], model: Model, plans: Sequence[Plan]) -> float:
    """Returns the idle time after which the model is unloaded, or 0 for never.

    A request's `keep_alive` decides. Without one, the shortest `--idle-unload` on any replica's nodes does.
    """
    if model.keep_alive:
        return max(model.keep_alive, 0)
    holders = {node for plan in plans for node in plan.nodes}
    return min((node.idle_unload for node in nodes if node.idle_unload and node.id in holders), default=0)


def timekeeper(nodes: Sequence[NodeState], plan: Plan) -> NodeId | None:
    """Returns the plan's first node that can unload idle models. As a rule that is the head."""
    able = {node.id for node in nodes if node.protocol >= KEEP_ALIVE_PROTOCOL}
    return next((node for node in plan.nodes if node in able), None)
