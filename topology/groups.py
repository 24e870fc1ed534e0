"""Decides whether a model's stages are groups of nodes, which, and with what shares (see docs/tensors.md)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from topology.auto import by_speed, choose
from topology.corrections import measured_seconds
from topology.cost import measured, modelled_seconds, predict, rate, round_trip
from topology.group_cost import Group, can_join, link_between
from topology.placement import MAX_CONTEXTS, Offer, digest, least_pages, place, ring_order
from topology.state import Member, Model, NodeId, NodeState, Plan, StagePlan

MOST_MEMBERS = 8
# A link with more of either is taken for Wi-Fi, whose delay is too uneven for hundreds of exchanges a token.
MOST_DELAY_SECONDS = 0.0005
MOST_ROUND_TRIP_SECONDS = 0.004  # of heartbeats, which have gRPC's own time in them
GAIN = 1.1  # in one stream's speed, for which `auto` takes a group
KEPT_GAIN = 0.97  # with which a group that runs is kept
SAME_SPEED = 1.25  # members within this factor get equal shares, since a measurement is no more exact
SHARE_STEPS = 24  # in an average share
BLENDS = (0, 0.25, 0.5, 0.75, 1)  # from shares by speed to shares by memory


def with_groups(
    nodes: Sequence[NodeState], offered: Sequence[Offer], plain: Plan, previous: Plan | None
) -> Plan:
    """The plan with groups if they are asked for or pay, and else `plain`, which has none."""
    model = plain.model
    if model.ask.split == "tensors":
        outcome = _refusal(nodes, model) or _forced(nodes, offered, model, previous)
        if isinstance(outcome, str):
            return _refused(plain, outcome)
        return outcome
    if not by_speed(offered, model) or _refusal(nodes, model):
        return plain
    return _if_faster(nodes, offered, plain, previous)


def with_split_of(nodes: Sequence[NodeState], plan: Plan, model: Model) -> Plan:
    """Gives a plan's record its split again, which nodes don't plan by beside one of protocol 1."""
    if plan.model.ask.split == model.ask.split:
        return plan
    plan = replace(plan, model=replace(plan.model, ask=replace(plan.model.ask, split=model.ask.split)))
    return _refused(plan, _refusal(nodes, model)) if model.ask.split == "tensors" else plan


def splits_alike(nodes: Sequence[NodeState], one: Model, other: Model) -> bool:
    """Whether both records ask for the same split. A node of protocol 1 drops it from those that it passes on."""
    return one.ask.split == other.ask.split or any(node.protocol < 2 for node in nodes)


def leaders_of(plans: Sequence[Plan]) -> dict[NodeId, NodeId]:
    """The leader of each node that is in a group.

    A member holds its device while it waits for the others, so groups that share a node must share their leader,
    which takes one step at a time. Otherwise two could wait for each other for ever.
    """
    return {member.node: stage.node for plan in plans for stage in plan.stages for member in stage.members}


def regroups(nodes: Sequence[NodeState], offered: Sequence[Offer], plan: Plan, current: Plan) -> bool:
    """Whether the plan has other groups than the current one, and they are worth a move.

    Which nodes come together depends on their order, and so on the current plan. One set of groups therefore gives
    way only to a faster one or, if groups are asked for, to one with more members. So plans settle.
    """
    if _teams(plan) == _teams(current):
        return False
    if plan.has_groups != current.has_groups or _is_blocked(offered, current):
        return True
    if not by_speed(offered, plan.model):
        return sum(map(len, _teams(plan))) > sum(map(len, _teams(current)))
    seconds = predict(nodes, plan)
    current_seconds = predict(nodes, current)
    return bool(seconds and current_seconds and GAIN * seconds <= current_seconds)


def _is_blocked(offered: Sequence[Offer], plan: Plan) -> bool:
    """Whether two members of one of the plan's groups can't connect."""
    for team in _teams(plan):
        members = [offer for offer in offered if offer.node in team]
        if any(link_between(one, other).blocked for one, other in itertools.combinations(members, 2)):
            return True
    return False


def _refused(plan: Plan, why: str) -> Plan:
    return replace(plan, reason=f"{plan.reason}; not split by tensors, since {why}")


def _refusal(nodes: Sequence[NodeState], model: Model) -> str:
    """Why no group can run the model. An older node would drop a plan's members, and work out other plans."""
    for node in nodes:
        if node.protocol < 2 or not node.group_port:
            return f"node {node.name} needs a newer Ringlet"
    if model.division.portions:
        return ""
    return model.division.refusal or "an older Ringlet wrote its record: load it again with --split tensors"


def _forced(
    nodes: Sequence[NodeState], offered: Sequence[Offer], model: Model, previous: Plan | None
) -> Plan | str:
    """As few groups as will take in every node that can join one. The other devices are single stages."""
    able = [offer for offer in ring_order(offered, previous) if _has_room(offer, model)]
    if len(able) < 2:
        return "fewer than two nodes have room for it on the C core"
    leaders = _other_leaders(nodes, model)
    size = -(-len(able) // -(-len(able) // MOST_MEMBERS))
    teams: list[list[Offer]] = []
    for offer in able:
        team = next((each for each in teams if len(each) < size and _may_join(offer, each, leaders)), None)
        if team is None:
            teams.append([offer])
        else:
            team.append(offer)
    led = [members for members in (_led(team, leaders) for team in teams) if len(members) > 1]
    if not led and any(link_between(able[0], other).blocked for other in able[1:]):
        return "a firewall blocks a node's --group-port"
    if not led:
        return "its nodes are in other models' groups"
    for blend in BLENDS:
        groups = [Group(model, members, _shares(members, model, blend)) for members in led]
        plan = _expanded(place(_as_devices(offered, groups), model, previous), groups, offered)
        if plan:
            return plan
    return "no group has the memory for it"


def _if_faster(
    nodes: Sequence[NodeState], offered: Sequence[Offer], plain: Plan, previous: Plan | None
) -> Plan:
    plans = list(_candidates(nodes, offered, plain.model, previous))
    modelled = modelled_seconds(offered, plain) if plans else None
    if not modelled:
        return plain
    # What the model missed without a group, it is taken to miss with one, until that has been timed too.
    plain_seconds = measured_seconds(nodes, plain) or modelled
    error = plain_seconds / modelled

    def gain(plan: Plan) -> float:
        seconds = measured_seconds(nodes, plan) or error * (modelled_seconds(offered, plan) or modelled)
        is_running = previous is not None and _teams(plan) == _teams(previous)
        return plain_seconds / seconds / (KEPT_GAIN if is_running else GAIN)

    best = max(plans, key=gain)
    return best if gain(best) >= 1 else plain


def _candidates(
    nodes: Sequence[NodeState], offered: Sequence[Offer], model: Model, previous: Plan | None
) -> Iterator[Plan]:
    """A plan for each size of a group of the fastest nodes that have fast links: alone, or else in a ring."""
    able = [offer for offer in ring_order(offered, previous) if _has_room(offer, model) and not offer.shared]
    leaders = _other_leaders(nodes, model)
    by_rate = sorted(able, key=lambda offer: -rate(offer, model))
    linked = (one for one in by_rate if any(other is not one and _is_fast(one, other) for other in by_rate))
    team: list[Offer] = []
    for offer in linked:
        if not (_may_join(offer, team, leaders) and all(_is_fast(offer, other) for other in team)):
            continue
        team.append(offer)
        members = _led(sorted(team, key=able.index), leaders)
        if len(members) > 1:
            groups = [Group(model, members, _shares(members, model, blend)) for blend in BLENDS]
            alone = (_expanded(place([group.as_one()], model), [group], offered) for group in groups)
            plan = next(filter(None, alone), None)
            if plan is None:
                ring = choose(_as_devices(offered, groups[-1:]), model, previous)
                plan = _expanded(ring, groups[-1:], offered)
            if plan:
                yield plan
        if len(team) == MOST_MEMBERS:
            return


def _teams(plan: Plan) -> set[frozenset[NodeId]]:
    return {frozenset(member.node for member in stage.members) for stage in plan.stages if stage.members}


def _has_room(offer: Offer, model: Model) -> bool:
    return can_join(offer.device) and offer.room(model).holds_a_layer()


def _is_fast(one: Offer, other: Offer) -> bool:
    link = link_between(one, other)
    return 0 < link.delay <= MOST_DELAY_SECONDS and round_trip(one, other) <= MOST_ROUND_TRIP_SECONDS


def _other_leaders(nodes: Sequence[NodeState], model: Model) -> dict[NodeId, NodeId]:
    plans = (deployment.plan for node in nodes for deployment in node.deployments)
    return leaders_of([plan for plan in plans if plan.model.name != model.name])


def _may_join(offer: Offer, team: Sequence[Offer], leaders: dict[NodeId, NodeId]) -> bool:
    bound_to = {leaders[each.node] for each in (offer, *team) if each.node in leaders}
    is_apart = all(other.node != offer.node and not link_between(offer, other).blocked for other in team)
    return is_apart and len(bound_to) <= 1


def _led(team: Sequence[Offer], leaders: dict[NodeId, NodeId]) -> tuple[Offer, ...]:
    """The team with its leader first. If that must be a node outside it, only the members that are free of it."""
    own = {offer.node for offer in team}
    members = [offer for offer in team if leaders.get(offer.node, offer.node) in own]
    return tuple(sorted(members, key=lambda offer: leaders.get(offer.node) != offer.node))


def _shares(members: Sequence[Offer], model: Model, blend: float) -> tuple[int, ...]:
    rates = [rate(member, model) for member in members]
    if not measured(members) or max(rates) <= SAME_SPEED * min(rates):
        rates = [1.0] * len(members)
    sizes = members[0].sizes(model)
    rooms = [max(1, member.free - sizes.working) for member in members]
    rooms[0] = max(1, rooms[0] - sizes.head)
    fractions = (
        (1 - blend) * own_rate / sum(rates) + blend * room / sum(rooms)
        for own_rate, room in zip(rates, rooms, strict=True)
    )
    return tuple(max(1, round(SHARE_STEPS * len(members) * fraction)) for fraction in fractions)


def _as_devices(offered: Sequence[Offer], groups: Sequence[Group]) -> list[Offer]:
    taken = {member.key for group in groups for member in group.members}
    return [*(group.as_one() for group in groups), *(offer for offer in offered if offer.key not in taken)]


def _expanded(outcome: object, groups: Sequence[Group], offered: Sequence[Offer]) -> Plan | None:
    """Puts each group's members into a plan that took it for one device. None unless one is in it, and all fit."""
    if not isinstance(outcome, Plan):
        return None
    by_leader = {group.members[0].key: group for group in groups}
    grouped = [(stage, by_leader[stage.key]) for stage in outcome.stages if stage.key in by_leader]
    if not grouped:
        return None
    least = least_pages(outcome.model)
    pages = max(least, min(outcome.pages, *(_pages(group, stage.layers) for stage, group in grouped)))
    by_key = {offer.key: offer for offer in offered}
    stages = []
    for stage in outcome.stages:
        if stage.key in by_leader:
            stages.append(with_members(stage, by_leader[stage.key], pages))
        else:
            memory = by_key[stage.key].sizes(outcome.model).stage_bytes(stage.layers, pages)
            stages.append(replace(stage, memory=memory))
    reason = "split by tensors" if len(stages) == 1 else "split by layers and tensors"
    plan = replace(outcome, stages=tuple(stages), pages=pages, reason=reason, offered=digest(offered))
    return plan if all(holder.memory <= by_key[holder.key].free for holder in plan.holders) else None


def _pages(group: Group, layers: range) -> int:
    """The KV pool that takes half of what the weights leave on the fullest member."""
    pages = MAX_CONTEXTS * least_pages(group.model)
    for rank, member in enumerate(group.members):
        weights = group.member_bytes(rank, layers, 0)
        page = group.member_bytes(rank, layers, 1) - weights
        pages = min(pages, (member.free - weights) // 2 // max(1, page))
    return pages


def with_members(stage: StagePlan, group: Group, pages: int) -> StagePlan:
    members = tuple(
        Member(
            node=offer.node,
            incarnation=offer.incarnation,
            device=offer.device.name,
            share=group.shares[rank],
            memory=group.member_bytes(rank, stage.layers, pages),
        )
        for rank, offer in enumerate(group.members)
    )
    return replace(stage, memory=members[0].memory, members=members)
