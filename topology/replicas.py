"""The coordinator's next steps for a model that may run several times. `reconcile.decide` plans each replica."""

from collections.abc import Sequence
from dataclasses import replace

from topology.cost import predict
from topology.draining import is_dispensable
from topology.pools import Pool, confined, divide, members, unused, view_of
from topology.reconcile import Deploy, Retire, Unplaced, decide, deployments, successor, target, usable
from topology.state import DeploymentStatus, Model, NodeState, Plan, PlanId

REPLICAS_PROTOCOL = 2  # an older coordinator ends all of a model's deployments but one
CROWD = 8  # so many requests wait for each other's turns, even if each has a slot
SLOWEST = 3  # `auto` adds no replica whose token takes over so many times as long as the fastest one's
UNUSED_SECONDS = 600  # after which a replica's prefix cache counts as cold

Step = Deploy | Retire | Unplaced


def next_steps(group: Sequence[NodeState], model: Model, last: Plan | None = None) -> list[Step]:
    """The steps that are open for a model, the most urgent first. Once one is taken, the rest are void.

    `last` is the model's latest plan, which may have ended.
    """
    running = deployments(group, model.name)
    if any(node.protocol < REPLICAS_PROTOCOL for node in group) or _are_at_odds(model, running):
        steps = [decide(group, model, last)]
    elif not (running and running[0].plan.model.serves_like(model)):
        steps = [_first_placement(group, model, running, last)]
    else:
        steps = [_resize(group, model, running)]
        steps += [_improve(group, model, each.plan) for each in running]
    return [step for step in steps if step]


def _are_at_odds(model: Model, running: Sequence[DeploymentStatus]) -> bool:
    """Whether the deployments can't stay side by side, so that `decide` must end them one by one."""
    if model.unloaded:
        return True
    if len(running) < 2:
        return False
    plans = [each.plan for each in running]
    nodes = [node for plan in plans for node in plan.nodes]
    if len(set(nodes)) < len(nodes) or not all(plan.model.serves_like(model) for plan in plans):
        return True
    if model.replicas:
        return len(plans) > model.replicas
    return len({plan.replica for plan in plans}) < len(plans)  # the sides of a split network each made one


def _first_placement(
    group: Sequence[NodeState], model: Model, running: Sequence[DeploymentStatus], last: Plan | None
) -> Step | None:
    """Places a model that doesn't run with its present settings, and leaves nodes for its other replicas."""
    pools = divide(group, usable(group, model), model, model.replicas) if model.replicas > 1 else []
    if len(pools) > 1:
        # A context that is settled on the smallest pool fits the others too.
        pool = _pool_of(last, pools) if last and model.settled else pools[0]
        return decide(confined(group, pool), model, last)
    step = decide(group, model, last)
    if running or isinstance(step, Deploy):
        return step
    return _make_room(group, model) or step


def _pool_of(plan: Plan, pools: Sequence[Pool]) -> Pool:
    """The pool that has the plan's head, or else the first."""
    return next((pool for pool in pools if members(pool, [plan.head])), pools[0])


def _improve(group: Sequence[NodeState], model: Model, plan: Plan) -> Step | None:
    view = view_of(group, plan)
    if is_dispensable(plan, group) and successor(view, plan) is None:
        return Retire(plan, resumable=True)
    step = decide(view, model)
    if isinstance(step, Deploy):
        return replace(step, plan=replace(step.plan, replica=plan.replica))
    return step


def _resize(group: Sequence[NodeState], model: Model, running: Sequence[DeploymentStatus]) -> Step | None:
    """The step towards the number of replicas that is asked for, or that the requests call for."""
    if not model.replicas and len(running) > 1 and all(each.ready for each in running):
        cold = [each for each in running if each.idle_seconds >= UNUSED_SECONDS]
        if cold:
            return Retire(cold[-1].plan)
    if _awaited(group) - {each.plan.model.name for each in deployments(group)}:
        return None  # free memory is first for a model that has none
    plans = [each.plan for each in running]
    if len(plans) < model.replicas:
        return _add_as_asked(group, model, plans)
    if not model.replicas and all(map(_is_crowded, running)):
        return _add_for_a_crowd(group, model, plans)
    return None


def _is_crowded(deployment: DeploymentStatus) -> bool:
    return deployment.ready and (deployment.waiting > 0 or deployment.active_requests >= CROWD)


def _add_as_asked(group: Sequence[NodeState], model: Model, plans: Sequence[Plan]) -> Deploy | None:
    """Adds a replica on unused nodes. If they can't hold one, a running replica gives up some of its own."""
    missing = model.replicas - len(plans)
    free = unused(usable(group, model), plans)
    proven = _undoubted(group, free)
    pools = divide(group, proven, model, missing)
    if pools:
        added = _new_replica(group, model, pools[-1], plans)
        return Deploy(added, None) if added else None
    if len(proven) < len(free):
        return None  # a node that has just joined may soon spare the running ones a move
    for plan in plans:
        pools = divide(group, members(usable(group, model), plan.nodes) + free, model, missing + 1)
        if len(pools) < 2:
            continue
        smaller = target(confined(group, _pool_of(plan, pools)), model, plan)
        if smaller and not set(plan.nodes) <= set(smaller.nodes):
            return Deploy(
                replace(smaller, replica=plan.replica), plan, cause="it leaves nodes to another replica"
            )
    return None


def _add_for_a_crowd(group: Sequence[NodeState], model: Model, plans: Sequence[Plan]) -> Deploy | None:
    """Adds a replica on nodes that no running one has or is about to take, so that no answer is disturbed."""
    free = _undoubted(group, unused(usable(group, model), plans))
    if not free:
        return None
    coming = [successor(view_of(group, plan), plan) for plan in plans]
    added = _new_replica(group, model, unused(free, [step.plan for step in coming if step]), plans)
    if added is None:
        return None
    seconds = predict(group, added)
    known = [each for each in (predict(group, plan) for plan in plans) if each]
    if seconds and known and seconds > SLOWEST * min(known):
        return None
    return Deploy(added, None, held=True)


def _new_replica(group: Sequence[NodeState], model: Model, pool: Pool, plans: Sequence[Plan]) -> Plan | None:
    """A further replica must hold all its weights and a full context, since any request may be sent to it."""
    plan = target(confined(group, pool), model, None) if pool else None
    if plan is None or plan.reduced or plan.offloaded:
        return None
    return replace(plan, replica=1 + max(other.replica for other in plans))


def _undoubted(group: Sequence[NodeState], nodes: Pool) -> Pool:
    doubted = {peer for node in group for peer in node.doubts}
    return [node for node in nodes if node.id not in doubted]


def _awaited(group: Sequence[NodeState]) -> set[str]:
    return {name for node in group for name in node.awaited}


def _make_room(group: Sequence[NodeState], model: Model) -> Retire | None:
    """Ends another model's idle replica for a model that a request awaits, before any model is ended whole."""
    if model.name not in _awaited(group):
        return None
    spares: list[DeploymentStatus] = []
    for name in sorted({each.plan.model.name for each in deployments(group)}):
        by_use = sorted(deployments(group, name), key=_disuse)
        spares += [each for each in by_use[1:] if not each.active_requests]
    if not spares:
        return None
    plan = target(_without(group, {each.plan.id for each in spares}), model, None)
    in_the_way = [each for each in spares if plan and set(each.plan.nodes) & set(plan.nodes)]
    return Retire(max(in_the_way, key=_disuse).plan) if in_the_way else None


def _disuse(deployment: DeploymentStatus) -> tuple[bool, int, float]:
    return not deployment.ready, -deployment.active_requests, deployment.idle_seconds


def _without(group: Sequence[NodeState], ended: set[PlanId]) -> list[NodeState]:
    """The group as it would be once those plans had ended."""
    nodes = []
    for node in group:
        stages = [stage for each in node.deployments if each.plan.id in ended for stage in each.plan.holders]
        freed = {stage.device: stage.memory for stage in stages if stage.node == node.id}
        devices = tuple(replace(each, used=each.used - freed.get(each.name, 0)) for each in node.devices)
        staying = tuple(each for each in node.deployments if each.plan.id not in ended)
        nodes.append(replace(node, devices=devices, deployments=staying))
    return nodes
