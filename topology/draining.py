"""How a node gives up its layers before it leaves."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from topology.membership import group_of
from topology.pools import view_of
from topology.reconcile import deployments, successor
from topology.state import NodeState, Plan

WARNING = "It is draining, and takes no layers until `ringlet resume` is run on it."


@dataclass(frozen=True)
class Handover:
    """How far a draining node has come."""

    moving: tuple[str, ...]  # the models that have yet to be ready elsewhere
    problems: tuple[str, ...]  # a sentence for each model that the others can't hold


def as_draining(node: NodeState) -> NodeState:
    """Returns the state that a draining node announces.

    Its devices offer no memory. Planners of every release then move its layers, if the others have room.
    """
    devices = tuple(replace(device, budget=0) for device in node.devices)
    return replace(node, draining=True, devices=devices, warnings=(*node.warnings, WARNING))


def plans_on(nodes: Sequence[NodeState], node: NodeState) -> list[Plan]:
    """Lists the running plans that have a stage on the node."""
    return [each.plan for each in deployments(nodes) if node.id in each.plan.nodes]


def needs_draining_node(plan: Plan, nodes: Sequence[NodeState]) -> bool:
    return any(node.draining and node.id in plan.nodes for node in nodes)


def is_dispensable(plan: Plan, nodes: Sequence[NodeState]) -> bool:
    """Says whether the plan is on a draining node, while a replica that is on none can take over its answers."""
    others = deployments(nodes, plan.model.name)
    has_heir = any(each.ready and not needs_draining_node(each.plan, nodes) for each in others)
    return has_heir and needs_draining_node(plan, nodes)


def handover(nodes: Sequence[NodeState], held: Collection[str]) -> Handover:
    """Reviews the models of which the first node, which is draining, has held layers."""
    own = nodes[0]
    group = group_of(own.follows, nodes)
    unplaced = {problem.model: problem.text for node in group for problem in node.unplaced}
    moving = []
    problems = []
    for model in own.models:
        if model.name not in held:
            continue
        running = deployments(nodes, model.name)
        staying = [each.plan for each in running if own.id in each.plan.nodes]
        if model.unloaded:
            if staying:  # until its answers end
                moving.append(model.name)
        elif any(_is_stuck(plan, group) for plan in staying):
            problems.append(
                f"The other nodes can't hold {model.name}, so it still runs here, and stops if this node does."
            )
        elif not running and model.name in unplaced:
            problems.append(f"The other nodes can't hold {model.name}. {unplaced[model.name]}")
        elif staying or not any(each.ready for each in running):
            moving.append(model.name)
    return Handover(tuple(moving), tuple(problems))


def _is_stuck(plan: Plan, group: Sequence[NodeState]) -> bool:
    return not is_dispensable(plan, group) and successor(view_of(group, plan), plan) is None
