"""The coordinator's next step for a model: snapshot in, decision out."""

from collections.abc import Sequence
from dataclasses import dataclass

from topology.offload import place_offloaded
from topology.placement import DoesNotFit, offers, place, place_reduced
from topology.settling import explain, settle
from topology.state import Holding, Model, NodeState, Plan


@dataclass(frozen=True)
class Deploy:
    plan: Plan
    replaces: Plan | None


@dataclass(frozen=True)
class Retire:
    plan: Plan
    resumable: bool = False  # its requests can go on in another deployment


@dataclass(frozen=True)
class Unplaced:
    reason: str
    standby: bool = False


def deployments(nodes: Sequence[NodeState], model: str | None = None) -> list[Holding]:
    """As their heads report them, lowest id first."""
    found = [
        h for n in nodes for h in n.holdings if model in (None, h.plan.model.name) and h.plan.head == n.id
    ]
    return sorted(found, key=lambda holding: holding.plan.id)


def usable(nodes: Sequence[NodeState], model: str) -> list[NodeState]:
    return [node for node in nodes if all(failure.model != model for failure in node.failures)]


def stocked(nodes: Sequence[NodeState], plan: Plan) -> bool:
    """Whether each of the plan's nodes has its layers on disk."""
    stock = {n.id: set(s.layers) for n in nodes for s in n.stock if s.weights == plan.model.weights}
    return all(set(stage.layers) <= stock.get(stage.node, set()) for stage in plan.stages)


def target(group: Sequence[NodeState], model: Model, previous: Plan | None) -> Plan | None:
    """The plan that the model should have. Every node of the group comes to the same one."""
    nodes = usable(group, model.name)
    proven = {(stage.node, stage.incarnation) for stage in previous.stages} if previous else set()
    doubted = {peer for node in group for peer in node.doubts} if previous else set()
    trusted = [node for node in nodes if node.id not in doubted or (node.id, node.incarnation) in proven]
    for pool in (trusted, nodes):
        offered = offers(pool, model.name)
        if isinstance(plan := place(offered, settle(offered, model), previous), Plan):
            return plan
    if _fits_instead_of(nodes, model, deployments(group)):
        return None
    reducible = model.settled and not (previous and previous.offloaded)
    reduced = place_reduced(offered, model, previous) if reducible else None
    return reduced or place_offloaded(offered, settle(offered, model), previous)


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
        # The old plan serves until the new one's nodes have fetched their layers.
        if plan and improves(plan, current.plan) and (stocked(group, plan) or not current.ready):
            return Deploy(plan, current.plan)
        return None
    if plan:
        awaited = _awaited(group)
        unserved = awaited - {holding.plan.model.name for holding in deployments(group)}
        # Memory that was just freed for a request is not for a model that nobody is waiting for.
        return (
            Deploy(plan, current.plan if current else None) if model.name in awaited or not unserved else None
        )
    return Retire(current.plan) if current else _make_room(group, model)


def improves(plan: Plan, current: Plan) -> bool:
    if (plan.model.ask.draft, plan.model.drafts) != (current.model.ask.draft, current.model.drafts):
        return True
    if (current.reduced and plan.pages > current.pages) or (current.offloaded and not plan.offloaded):
        return True
    old, new = (
        [(s.node, s.incarnation, s.device, s.layers) for s in each.stages] for each in (current, plan)
    )
    return plan.offered != current.offered and new != old


def _awaited(group: Sequence[NodeState]) -> set[str]:
    return {name for node in group for name in node.awaited}


def _fits_instead_of(nodes: Sequence[NodeState], model: Model, others: Sequence[Holding]) -> bool:
    offered = offers(nodes, model.name, *(holding.plan.model.name for holding in others))
    return isinstance(place(offered, settle(offered, model)), Plan)


def _make_room(group: Sequence[NodeState], model: Model) -> Retire | Unplaced:
    """Only a request makes one model give way to another, and only an idle one gives way."""
    nodes, others = usable(group, model.name), deployments(group)
    if _fits_instead_of(nodes, model, others):
        awaited = _awaited(group)
        idle = [h for h in others if not h.active_requests and h.plan.model.name not in awaited]
        if model.name in awaited and _fits_instead_of(nodes, model, idle):
            return Retire(max(idle, key=lambda holding: holding.idle_seconds).plan)
        names = ", ".join(holding.plan.model.name for holding in others)
        return Unplaced(
            f"{model.name} needs memory that {names} holds, and loads on request once that is idle.", True
        )
    reasons = [
        f"Node {n.name} can't load it: {f.text}" for n in group for f in n.failures if f.model == model.name
    ]
    offered = offers(nodes, model.name, *(holding.plan.model.name for holding in others))
    settled = settle(offered, model)
    if isinstance(verdict := place(offered, settled), DoesNotFit) and (offered or not reasons):
        reasons.append(f"{explain(offered, settled, verdict)} It is waiting for more nodes.")
    return Unplaced(" ".join(reasons))
