"""The coordinator's next step for a model: snapshot in, decision out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from topology.adapters import with_adapters
from topology.auto import by_speed, choose, gains
from topology.offload import place_offloaded, place_offloaded_reduced, place_somehow, supersedes
from topology.placement import DoesNotFit, offers, place, place_reduced
from topology.settling import explain, settle
from topology.state import DeploymentStatus, Model, NodeState, Plan

HOLD_SECONDS = 30


@dataclass(frozen=True)
class Deploy:
    plan: Plan
    replaces: Plan | None
    held: bool = False  # it is only faster: carry it out once that has been so for HOLD_SECONDS


@dataclass(frozen=True)
class Retire:
    plan: Plan
    resumable: bool = False  # its requests can go on in another deployment


@dataclass(frozen=True)
class Unplaced:
    reason: str
    standby: bool = False


def deployments(nodes: Sequence[NodeState], model: str | None = None) -> list[DeploymentStatus]:
    """As their heads report them, lowest id first."""
    found = [
        h for n in nodes for h in n.deployments if model in (None, h.plan.model.name) and h.plan.head == n.id
    ]
    return sorted(found, key=lambda deployment: deployment.plan.id)


def usable(nodes: Sequence[NodeState], model: str) -> list[NodeState]:
    return [node for node in nodes if all(failure.model != model for failure in node.failures)]


def stocked(nodes: Sequence[NodeState], plan: Plan) -> bool:
    """Whether each of the plan's nodes has its layers on disk."""
    stock = {n.id: set(s.layers) for n in nodes for s in n.stock if s.weights == plan.model.weights}
    return all(set(stage.layers) <= stock.get(stage.node, set()) for stage in plan.stages)


def target(group: Sequence[NodeState], model: Model, previous: Plan | None) -> Plan | None:
    """The plan that the model should have. Every node of the group comes to the same one."""
    plan = _target(group, whole := with_adapters(group, model), previous)
    if plan is None and whole.adapter_bytes:  # they never cost the base its place: each takes what is left
        return _target(group, replace(model, adapter_bytes=0), previous)
    return plan


def _target(group: Sequence[NodeState], model: Model, previous: Plan | None) -> Plan | None:
    nodes = usable(group, model.name)
    proven = {(stage.node, stage.incarnation) for stage in previous.stages} if previous else set()
    doubted = {peer for node in group for peer in node.doubts} if previous else set()
    trusted = [node for node in nodes if node.id not in doubted or (node.id, node.incarnation) in proven]
    for pool in (trusted, nodes):
        offered = offers(pool, model.name)
        if isinstance(plan := choose(offered, settle(offered, model), previous), Plan):
            return plan
    if _fits_instead_of(nodes, model, deployments(group)):
        return None
    for pool in (trusted, nodes):
        offered = offers(pool, model.name)
        offloaded = place_offloaded(offered, settle(offered, model), previous)
        if offloaded:
            return offloaded
    if not model.settled or _fits_instead_of(nodes, model, deployments(group), offloading=True):
        return None
    return place_reduced(offered, model, previous) or place_offloaded_reduced(offered, model, previous)


def decide(
    group: Sequence[NodeState], model: Model, last: Plan | None = None
) -> Deploy | Retire | Unplaced | None:
    """`last` is the model's latest plan, which may have ended. None means that nothing need change."""
    running = sorted(
        deployments(group, model.name), key=lambda h: (not h.plan.model.serves_like(model), not h.ready)
    )
    if model.unloaded:
        return Retire(running[0].plan) if running else None
    if len(running) > 1:
        return Retire(running[-1].plan, resumable=running[-1].plan.model.serves_like(running[0].plan.model))
    current = running[0] if running else None
    plan = target(group, model, current.plan if current else last)
    if current and current.plan.model.serves_like(model):
        old = current.plan.model
        if plan and (model.ask.draft, model.drafts) != (old.ask.draft, old.drafts):
            return Deploy(plan, current.plan)
        # The old plan serves until the new one's nodes have fetched their layers.
        step = _replacement(group, plan, current.plan)
        if step and not current.ready:
            # It has no cache to lose, but figures taken while nodes load are no reason to start again.
            return (
                Deploy(step.plan, current.plan)
                if not step.held or step.plan.offered != current.plan.offered
                else None
            )
        return step if step and stocked(group, step.plan) else None
    if plan:
        awaited = _awaited(group)
        unserved = awaited - {deployment.plan.model.name for deployment in deployments(group)}
        # Memory that was just freed for a request is not for a model that nobody is waiting for.
        return (
            Deploy(plan, current.plan if current else None) if model.name in awaited or not unserved else None
        )
    return Retire(current.plan) if current else _make_room(group, model)


def successor(group: Sequence[NodeState], current: Plan) -> Deploy | None:
    """What will replace a working plan, once its nodes have their layers."""
    return _replacement(group, target(group, current.model, current), current)


def _replacement(group: Sequence[NodeState], plan: Plan | None, current: Plan) -> Deploy | None:
    if plan is None:
        return None
    if (current.reduced and plan.pages > current.pages) or supersedes(plan, current):
        return Deploy(plan, current)
    old, new = (
        [(s.node, s.incarnation, s.device, s.layers) for s in each.stages] for each in (current, plan)
    )
    if new == old:
        return None
    offered = offers(group, current.model.name)
    free = {offer.key: offer.free for offer in offered}
    over_budget = any(stage.memory > free.get((stage.node, stage.device), 0) for stage in current.stages)
    if over_budget or plan.reduced or plan.offloaded or not by_speed(offered, plan.model):
        return Deploy(plan, current) if plan.offered != current.offered else None
    return Deploy(plan, current, held=True) if gains(offered, plan, current) else None


def _awaited(group: Sequence[NodeState]) -> set[str]:
    return {name for node in group for name in node.awaited}


def _fits_instead_of(
    nodes: Sequence[NodeState], model: Model, others: Sequence[DeploymentStatus], offloading: bool = False
) -> bool:
    offered = offers(nodes, model.name, *(deployment.plan.model.name for deployment in others))
    return isinstance((place_somehow if offloading else place)(offered, settle(offered, model)), Plan)


def _make_room(group: Sequence[NodeState], model: Model) -> Retire | Unplaced:
    """Only a request makes one model give way to another, and only an idle one gives way."""
    nodes = usable(group, model.name)
    others = deployments(group)
    offloading = not _fits_instead_of(nodes, model, others)
    if _fits_instead_of(nodes, model, others, offloading):
        awaited = _awaited(group)
        idle = [h for h in others if not h.active_requests and h.plan.model.name not in awaited]
        if model.name in awaited and _fits_instead_of(nodes, model, idle, offloading):
            return Retire(max(idle, key=lambda deployment: deployment.idle_seconds).plan)
        names = ", ".join(deployment.plan.model.name for deployment in others)
        return Unplaced(
            f"{model.name} needs memory that {names} holds, and loads on request once that is idle.", True
        )
    reasons = [
        f"Node {n.name} can't load it: {f.text}" for n in group for f in n.failures if f.model == model.name
    ]
    offered = offers(nodes, model.name, *(deployment.plan.model.name for deployment in others))
    settled = settle(offered, model)
    if isinstance(verdict := place_somehow(offered, settled), DoesNotFit) and (offered or not reasons):
        reasons.append(f"{explain(offered, settled, verdict)} It is waiting for more nodes.")
    return Unplaced(" ".join(reasons))
