"""What nodes keep on disk so that the next plan needs no download."""

from collections.abc import Sequence
from dataclasses import dataclass

from topology.pools import view_of
from topology.reconcile import deployments, stocked, successor, target
from topology.state import NodeId, NodeState, Plan, StagePlan


@dataclass(frozen=True)
class Outlook:
    """The plans that may follow a working one."""

    better: Plan | None
    fallbacks: tuple[Plan | None, ...]  # for each of its nodes, the plan that would follow that one's loss

    def covered(self, nodes: Sequence[NodeState]) -> bool:
        """Whether the plan would survive any single loss without a download."""
        return all(fallback and stocked(nodes, fallback) for fallback in self.fallbacks)

    def layers_to_keep(self, node: NodeId) -> tuple[list[int], list[int]]:
        """The node's layers in a better plan that waits for them, and those that it may inherit."""
        return _layers_on(node, [self.better]), _layers_on(node, self.fallbacks)


def _layers_on(node: NodeId, plans: Sequence[Plan | None]) -> list[int]:
    stages = [stage for plan in plans if plan for stage in plan.holders]
    return sorted({layer for stage in stages if stage.node == node for layer in stage.layers})


def look_ahead(nodes: Sequence[NodeState], plan: Plan) -> Outlook:
    """Works out the plans that may follow this one.

    It plans once for each node, which on a large ring is too slow for an event loop.
    """
    has_twin = any(each.ready and each.plan.id != plan.id for each in deployments(nodes, plan.model.name))
    nodes = view_of(nodes, plan)
    step = successor(nodes, plan)
    if has_twin:  # its answers would go on in the other replica, which has its layers
        return Outlook(step.plan if step else None, ())
    fallbacks = (target([node for node in nodes if node.id != lost], plan.model, plan) for lost in plan.nodes)
    return Outlook(step.plan if step else None, tuple(fallbacks))


def heirs(nodes: Sequence[NodeState], plan: Plan, lost: NodeId) -> tuple[StagePlan, ...]:
    """Returns the stages of the plan that would follow that node's loss, or none if there would be no plan."""
    survivors = [node for node in nodes if node.id != lost]
    fallback = target(survivors, plan.model, plan) if survivors else None
    return fallback.stages if fallback else ()
