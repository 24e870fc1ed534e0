"""The coordinator's next step for a model: snapshot in, decision out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from topology.adapters import with_adapters
from topology.auto import TOLERANCE, by_speed, choose, gains
from topology.cost import modelled_seconds
from topology.groups import regroups, splits_alike, with_groups, with_split_of
from topology.in_place import replan_in_place
from topology.layers import as_planned_by, with_costs_of, without_layers
from topology.offload import place_offloaded, place_offloaded_reduced, place_somehow, supersedes
from topology.placement import DoesNotFit, offers, place, place_reduced
from topology.settling import explain, settle
from topology.state import DeploymentStatus, Model, NodeId, NodeState, Plan


@dataclass(frozen=True)
class Deploy:
    plan: Plan
    replaces: Plan | None
    held: bool = False  # it is only faster: carry it out once that has lasted, as holds.py has it
    cause: str = ""  # why it replaces a plan that works, in words that can follow "because"
    joiners: tuple[NodeId, ...] = ()  # of a held step: the nodes that it takes in, which may be new


@dataclass(frozen=True)
class Retire:
    plan: Plan
    resumable: bool = False  # its requests can go on in another deployment


@dataclass(frozen=True)
class Unplaced:
    reason: str
    standby: bool = False


def _joiners(plan: Plan, current: Plan) -> tuple[NodeId, ...]:
    """The nodes whose devices the plan adds, if the devices on offer have changed since the current one."""
    if plan.offered == current.offered:
        return ()
    had = {stage.key for stage in current.holders}
    return tuple(sorted({stage.node for stage in plan.holders if stage.key not in had}))


def deployments(nodes: Sequence[NodeState], model: str | None = None) -> list[DeploymentStatus]:
    """The deployments of one model or of all, as their heads report them, by replica and then by id."""
    found = [
        deployment
        for node in nodes
        for deployment in node.deployments
        if deployment.plan.head == node.id and model in (None, deployment.plan.model.name)
    ]
    return sorted(found, key=lambda deployment: (deployment.plan.replica, deployment.plan.id))


def usable(nodes: Sequence[NodeState], model: Model) -> list[NodeState]:
    """The nodes that can run the model, and have not failed to load it."""
    able = [node for node in nodes if model.runs_on(node)]
    return [node for node in able if all(failure.model != model.name for failure in node.failures)]


def stocked(nodes: Sequence[NodeState], plan: Plan) -> bool:
    """Whether each of the plan's nodes has its layers on disk."""
    weights = plan.model.weights
    on_disk = {
        node.id: set(stored.layers) for node in nodes for stored in node.stock if stored.weights == weights
    }
    return all(set(stage.layers) <= on_disk.get(stage.node, set()) for stage in plan.holders)


def target(group: Sequence[NodeState], model: Model, previous: Plan | None) -> Plan | None:
    """The plan that the model should have. Every node of the group comes to the same one."""
    planned = with_adapters(group, as_planned_by(group, model.unplanned))
    plan = _target_with_encoder(group, planned, previous)
    if plan is None and planned.adapter_bytes:
        # Adapters never cost the base model its place. Each then takes what is left.
        plan = _target_with_encoder(group, planned.unplanned, previous)
    # A plan's record goes back into the catalog, so it keeps its layers even if they were not planned by.
    if plan is None:
        return None
    return with_split_of(group, replace(plan, model=with_costs_of(plan.model, model)), model)


def _target_with_encoder(group: Sequence[NodeState], model: Model, previous: Plan | None) -> Plan | None:
    """A plan with room for the model's image encoder, if that is worth what it costs the text."""
    blind = _target(group, model, previous)
    if blind is None or not model.has_encoder:
        return blind
    seeing = _target(group, replace(model, holds_encoder=True), previous)
    if seeing is None or seeing.reduced or seeing.offloaded > blind.offloaded:
        return blind
    trusted = {node.id for node in _trusted(group, usable(group, model), previous)}
    if not trusted.union(blind.nodes).issuperset(seeing.nodes):
        return blind
    return seeing if model.gets_images or _is_as_good(group, seeing, blind) else blind


def _is_as_good(group: Sequence[NodeState], plan: Plan, other: Plan) -> bool:
    """Whether the plan keeps the other's precision and, within the tolerance, its speed."""
    if plan.offloaded or plan.model.precision != other.model.precision:
        return False
    seconds = modelled_seconds(offers(group), plan)
    other_seconds = None if other.offloaded else modelled_seconds(offers(group), other)
    if seconds and other_seconds:
        return seconds <= TOLERANCE * other_seconds
    return {stage.key for stage in plan.holders} <= {stage.key for stage in other.holders}


def _target(group: Sequence[NodeState], model: Model, previous: Plan | None) -> Plan | None:
    """A resident plan, or else an offloaded one, or else one with fewer pages.

    There is none of the lesser kinds while other models hold the memory for a better one.
    """
    nodes = usable(group, model)
    everything = offers(nodes, model.name)
    trusted = _trusted(group, nodes, previous)
    pools = [everything] if len(trusted) == len(nodes) else [offers(trusted, model.name), everything]
    for offered in pools:
        plan = choose(offered, settle(offered, model), previous)
        if isinstance(plan, Plan):
            return with_groups(group, offered, plan, previous)
    if _fits_instead_of(nodes, model, deployments(group)):
        return None
    for offered in pools:
        offloaded = place_offloaded(offered, settle(offered, model), previous)
        if offloaded:
            return offloaded
    if not model.settled or _fits_instead_of(nodes, model, deployments(group), offloading=True):
        return None
    return place_reduced(everything, model, previous) or place_offloaded_reduced(everything, model, previous)


def _trusted(
    group: Sequence[NodeState], nodes: Sequence[NodeState], previous: Plan | None
) -> Sequence[NodeState]:
    """Those of `nodes` that nobody doubts, or that served in the previous plan. A first plan trusts all."""
    if previous is None:
        return nodes
    proven = {(stage.node, stage.incarnation) for stage in previous.holders}
    doubted = {peer for node in group for peer in node.doubts}
    return [node for node in nodes if node.id not in doubted or (node.id, node.incarnation) in proven]


def decide(
    group: Sequence[NodeState], model: Model, last: Plan | None = None
) -> Deploy | Retire | Unplaced | None:
    """The next step for a model, or None if nothing need change.

    `last` is the model's latest plan, which may have ended.
    """
    running = deployments(group, model.name)
    running.sort(key=lambda deployment: (not deployment.plan.model.serves_like(model), not deployment.ready))
    if model.unloaded:
        return Retire(running[0].plan) if running else None
    if len(running) > 1:
        worst = running[-1].plan
        return Retire(worst, resumable=worst.model.serves_like(running[0].plan.model))
    if running and running[0].plan.model.serves_like(model):
        return _improve(group, model, running[0])
    current = running[0].plan if running else None
    plan = target(group, model, current or last)
    if plan is None:
        return Retire(current) if current else _make_room(group, as_planned_by(group, model))
    awaited = _awaited(group)
    # Memory that was just freed for a request is not for a model that nobody is waiting for.
    if model.name not in awaited and awaited - set(_names(deployments(group))):
        return None
    return Deploy(plan, current)


def _improve(group: Sequence[NodeState], model: Model, deployment: DeploymentStatus) -> Deploy | None:
    """The next step for a deployment that already has the right weights and context."""
    current = deployment.plan
    asked = (model.ask.placement, model.ask.template)
    running = (current.model.ask.placement, current.model.ask.template)
    if asked != running or not splits_alike(group, model, current.model):
        return _change_options(group, model, current)
    if not (_same_draft(model, current.model) and _sees_alike(group, model, current.model)):
        return _change_options(group, model, current)
    # The nodes fetch ahead by the plan's record. If an older node passed on only one of the two records, that
    # one has lost its layers, and the coordinator would wait for layers that nobody fetches.
    plan = target(group, with_costs_of(model, current.model), current)
    step = _replacement(group, plan, current)
    if step is None:
        return None
    if deployment.ready:
        # The old plan serves until the new one's nodes have fetched their layers.
        return step if stocked(group, step.plan) else None
    # It has no cache to lose, but figures taken while nodes load are no reason to start again.
    if step.held and not step.joiners:
        return None
    return replace(step, held=False)


def _same_draft(one: Model, other: Model) -> bool:
    """Whether both records name the same draft. An older head reports the draft without its layers."""
    return one.ask.draft == other.ask.draft and without_layers(one).drafts == without_layers(other).drafts


def _sees_alike(group: Sequence[NodeState], one: Model, other: Model) -> bool:
    """Whether both records say the same of images. A node of protocol 1 drops that from those that it passes on."""
    if any(node.protocol < 2 for node in group):
        return True
    return (one.mmproj_revision, one.gets_images) == (other.mmproj_revision, other.gets_images)


def _change_options(group: Sequence[NodeState], model: Model, current: Plan) -> Deploy | None:
    """Deploys other options. All but another placement keep the stages and pages if they still fit."""
    fresh = target(group, model, current)
    if fresh is None:
        return None
    if model.ask.placement == current.model.ask.placement and splits_alike(group, model, current.model):
        offered = offers(usable(group, model), model.name)
        kept = replan_in_place(offered, as_planned_by(group, fresh.model), current)
        if kept:
            fresh = replace(kept, model=fresh.model)
    is_first_image = model.gets_images and not current.model.gets_images
    return Deploy(
        fresh, current, cause="it has been sent an image" if is_first_image else "its options were changed"
    )


def successor(group: Sequence[NodeState], current: Plan) -> Deploy | None:
    """What will replace a working plan, once its nodes have their layers."""
    return _replacement(group, target(group, current.model, current), current)


def _replacement(group: Sequence[NodeState], plan: Plan | None, current: Plan) -> Deploy | None:
    """The step from the current plan to the target, if it is worth taking."""
    if plan is None:
        return None
    if (current.reduced and plan.pages > current.pages) or supersedes(plan, current):
        return Deploy(plan, current, cause="there is more memory for it now")
    is_lesser = (plan.reduced, plan.offloaded) > (current.reduced, current.offloaded)
    if plan.model.gets_images and plan.model.holds_encoder and not (current.model.holds_encoder or is_lesser):
        return Deploy(plan, current, cause="there is memory for its image encoder now")
    offered = offers(group, current.model.name)
    free = {offer.key: offer.free for offer in offered}
    over_budget = any(stage.memory > free.get(stage.key, 0) for stage in current.holders)
    # A group can relieve a member by other shares of the same layers.
    if _layout(plan) == _layout(current) and not (over_budget and current.has_groups):
        return None
    if not (over_budget or is_lesser) and regroups(group, offered, plan, current):
        is_chosen = by_speed(offered, plan.model)
        cause = "one stream is faster this way" if is_chosen else "other nodes can form a group now"
        return Deploy(plan, current, held=is_chosen, cause=cause, joiners=_joiners(plan, current))
    if over_budget or plan.reduced or plan.offloaded or not by_speed(offered, plan.model):
        cause = "a device is over its budget" if over_budget else "the devices or their budgets have changed"
        if any(node.draining and node.id in current.nodes for node in group):
            cause = "a node is draining"
        return Deploy(plan, current, cause=cause) if plan.offered != current.offered else None
    new = replace(plan, model=as_planned_by(group, plan.model))
    old = replace(current, model=as_planned_by(group, current.model))
    if not gains(offered, new, old):
        return None
    joiners = _joiners(plan, current)
    news = "with a device that has joined" if joiners else "by new measurements"
    cause = f"this plan is at least a fifth faster, {news}"
    return Deploy(plan, current, held=True, cause=cause, joiners=joiners)


def _layout(plan: Plan) -> list[tuple[NodeId, str, str, range]]:
    return [(stage.node, stage.incarnation, stage.device, stage.layers) for stage in plan.holders]


def _awaited(group: Sequence[NodeState]) -> set[str]:
    return {name for node in group for name in node.awaited}


def _names(running: Sequence[DeploymentStatus]) -> list[str]:
    return [deployment.plan.model.name for deployment in running]


def _fits_instead_of(
    nodes: Sequence[NodeState], model: Model, others: Sequence[DeploymentStatus], offloading: bool = False
) -> bool:
    offered = offers(nodes, model.name, *_names(others))
    settled = settle(offered, model)
    outcome = place_somehow(offered, settled) if offloading else place(offered, settled)
    return isinstance(outcome, Plan)


def _make_room(group: Sequence[NodeState], model: Model) -> Retire | Unplaced:
    """Retires another model for this one, or says why it has no plan.

    Only a request makes one model give way to another, and only an idle one gives way.
    """
    nodes = usable(group, model)
    others = deployments(group)
    offloading = not _fits_instead_of(nodes, model, others)
    if not _fits_instead_of(nodes, model, others, offloading):
        return Unplaced(_refusal(group, model))
    awaited = _awaited(group)
    idle = [other for other in others if not other.active_requests and other.plan.model.name not in awaited]
    if model.name in awaited and _fits_instead_of(nodes, model, idle, offloading):
        return Retire(max(idle, key=lambda deployment: deployment.idle_seconds).plan)
    names = ", ".join(_names(others))
    reason = f"{model.name} needs memory that {names} holds, and loads on request once that is idle."
    return Unplaced(reason, standby=True)


def _refusal(group: Sequence[NodeState], model: Model) -> str:
    """Why a model would have no plan even if it had the group to itself."""
    reasons = [
        f"Node {node.name} can't load it: {failure.text}"
        for node in group
        for failure in node.failures
        if failure.model == model.name
    ]
    reasons += [
        f"Node {node.name} needs a newer Ringlet for it." for node in group if not model.runs_on(node)
    ]
    reasons += [f"Node {node.name} is draining." for node in group if node.draining]
    offered = offers(usable(group, model), model.name, *_names(deployments(group)))
    settled = settle(offered, model)
    outcome = place_somehow(offered, settled)
    if isinstance(outcome, DoesNotFit) and (offered or not reasons):
        reasons.append(f"{explain(offered, settled, outcome)} It is waiting for more nodes.")
    return " ".join(reasons)
