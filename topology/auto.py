"""`--placement auto`: a split by memory, less whatever would slow a single stream by more than a tenth.

A model that is fastest on one node stays there.

The search counts in average layers. Each ring that it proposes is then cut into real layers, and judged by
those.
"""

from collections.abc import Sequence
from dataclasses import replace

from topology.cost import measured, prefill_cost, ring_of, token_seconds
from topology.placement import (
    DoesNotFit,
    Offer,
    Ring,
    build,
    digest,
    fits,
    main_offers,
    place,
    ring_order,
)
from topology.search import Search
from topology.shares import average_shares, cut, holds, split_by_memory
from topology.state import Model, Plan
from topology.tours import NOTHING, inserted, length

TOLERANCE = 1.1  # a token may take this many times as long as on the fastest ring
GAIN = 1.2  # in decode or in prefill speed, for which a working plan is replaced
SHARING = 1.3  # a model takes a ring that is so much slower, to keep off another model's devices
MOST_TURNED = 6  # devices in a ring of uneven layers that is tried under each head
AIMS = (1, 0.96, 0)  # shares of the time limit that a split aims at, until its real layers meet the limit


def by_speed(offered: Sequence[Offer], model: Model) -> bool:
    """Whether speed counts. An older node measures nothing and plans by memory, so beside one all do."""
    return model.ask.placement == "auto" and not model.ask.split and measured(offered)


def choose(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | DoesNotFit:
    """A plan under the model's own kind of placement. It fits exactly when `place` does."""
    best = _choose_alone(offered, model, previous)
    ring = ring_of(offered, best) if isinstance(best, Plan) and by_speed(offered, model) else None
    if not (ring and _is_shared(ring)):
        return best
    apart = _choose_alone([offer for offer in offered if not offer.shared], model, previous)
    if isinstance(apart, DoesNotFit):
        return best
    ring_apart = ring_of(offered, apart)
    assert ring_apart, "its devices are offered and measured"
    if _gain(ring, ring_apart, model, model) > SHARING:
        return best
    return replace(apart, offered=digest(offered), reason=f"{apart.reason}, away from other models")


def _is_shared(ring: Ring) -> bool:
    return any(offer.shared for offer, _ in ring)


def _choose_alone(offered: Sequence[Offer], model: Model, previous: Plan | None) -> Plan | DoesNotFit:
    """The plan that is best if no other model has requests."""
    plain = place(offered, model, previous)
    if isinstance(plain, DoesNotFit) or not by_speed(offered, model):
        return plain
    accelerators = [offer for offer in offered if offer.device.accelerator]
    candidates = main_offers(offered) if fits(accelerators, model) else offered
    search = Search(ring_order(candidates, previous), model)
    # The split by memory is the ring of last resort: it fits, however tight the memory is.
    last_resort = ring_of(offered, plain)
    assert last_resort, "its devices are offered and measured"
    fastest = _fastest(search, last_resort)
    is_one_node = len({offer.node for offer, _ in fastest}) == 1
    if is_one_node and not offered[0].beside_protocol_1:  # another would only make one stream slower
        own = [offer for offer in search.offered if offer.node == fastest[0][0].node]
        search = Search(own, model)
    limit = TOLERANCE * token_seconds(fastest, model)
    ring = _widened(search, search.devices(offer.key for offer, _ in fastest), limit) or fastest
    # What is left of the last plan keeps its head and order, and so most of its layers, if it is as good.
    familiar = _familiar(search, previous, limit) if previous else None
    if familiar and prefill_cost(familiar, model) <= TOLERANCE * prefill_cost(ring, model):
        ring = familiar
    plan = build(ring, model, digest(offered))
    if [count for _, count in ring] == split_by_memory([offer.room(model) for offer, _ in ring]):
        return plan
    return replace(plan, reason="split by memory and speed")


def gains(offered: Sequence[Offer], plan: Plan, current: Plan) -> bool:
    """Whether a chosen plan is worth the current one's warm cache.

    Under steady figures this can't go in circles. A chosen plan is within TOLERANCE of the fastest, so
    no other has GAIN on it for a stream, and any later change makes prefill faster.
    """
    new = ring_of(offered, plan)
    old = ring_of(offered, current)
    if not (new and old):
        return False
    needed = GAIN * SHARING if _is_shared(new) and not _is_shared(old) else GAIN
    return _gain(new, old, plan.model, current.model) >= needed


def _gain(new: Ring, old: Ring, new_model: Model, old_model: Model) -> float:
    """How many times as fast the new ring is, at decode or at prefill, whichever gains more."""
    decode = token_seconds(old, old_model) / token_seconds(new, new_model)
    prefill = prefill_cost(old, old_model) / prefill_cost(new, new_model)
    return max(decode, prefill)


def _fastest(search: Search, last_resort: Ring) -> Ring:
    """The fastest ring that is found, with the split that is best for a single stream."""
    devices = search.fastest() or search.headed(search.devices(offer.key for offer, _ in last_resort))
    if search.alike:
        return _split(search, devices, aim=0) or last_resort
    found = [ring for ring in (_corrected(search, devices), last_resort) if ring]
    return min(found, key=lambda ring: token_seconds(ring, search.model))


def _corrected(search: Search, devices: list[int]) -> Ring | None:
    """The best split of a ring that was found for average layers. Real ones may need more devices, or fewer."""
    if not devices:
        return None
    joining = iter(search.joiners(devices))
    best = _best_turn(search, devices)
    while best is None:
        device = next(joining, None)
        if device is None or len(devices) == search.most_stages:
            return None
        devices = inserted(search.hops, devices, device)
        best = _best_turn(search, devices)
    for device in sorted(devices, key=lambda device: -search.layer[device]):
        rest = [other for other in devices if other != device]
        split = _best_turn(search, rest)
        if split and token_seconds(split, search.model) < token_seconds(best, search.model):
            devices = rest
            best = split
    return best


def _best_turn(search: Search, devices: list[int]) -> Ring | None:
    """The fastest split under any head and in either direction, which use the same links but other layers."""
    turns = [devices]
    if len(devices) <= MOST_TURNED:
        turns = [way[head:] + way[:head] for way in (devices, devices[::-1]) for head in range(len(devices))]
    fitting = [turn for turn in turns if holds([search.rooms[device] for device in turn])]
    splits = [_split(search, turn, aim=0) for turn in fitting]
    return min(filter(None, splits), key=lambda split: token_seconds(split, search.model), default=None)


def _familiar(search: Search, previous: Plan, limit: float) -> Ring | None:
    """A ring within the limit that is grown from what is left of the previous plan."""
    kept = search.devices(stage.key for stage in previous.stages)
    grown = search.grown(kept) if kept else None
    if grown is None or search.seconds(grown) > limit:
        return None
    return _widened(search, grown, limit)


def _widened(search: Search, devices: list[int], limit: float) -> Ring | None:
    """Takes in more devices, the cheapest first, for as long as that stays in the limit and helps prefill."""
    if not devices:
        return None
    rings = [devices]
    for device in search.joiners(devices):
        if search.offered[device].device.spare:
            continue
        wider = inserted(search.hops, rings[-1], device)
        # With whole layers, one more device may gain nothing where two more would. So it stays in.
        if search.seconds(wider) <= limit:
            rings.append(wider)
    splits = [_split_within(search, ring, limit) for ring in rings]
    return min(filter(None, splits), key=lambda split: prefill_cost(split, search.model), default=None)


def _split_within(search: Search, devices: list[int], limit: float) -> Ring | None:
    """The split nearest to that by memory with which a token takes no longer than the limit."""
    if search.alike:  # the search has already timed this ring exactly
        return _split(search, devices, aim=limit)
    for share in AIMS:
        split = _split(search, devices, aim=share * limit)
        if split is None or token_seconds(split, search.model) <= limit + NOTHING:
            return split
    return None


def _split(search: Search, devices: list[int], aim: float) -> Ring | None:
    """Splits by memory, and then moves layers to faster devices if a token would take longer than `aim`."""
    if not devices:
        return None
    rooms = [search.rooms[device] for device in devices]
    shares = dict(zip(devices, average_shares(rooms), strict=True))
    _shift_to_faster(search, shares, aim)
    counts = cut(rooms, list(shares.values()))
    if counts is None:
        return None
    return [(search.offered[device], count) for device, count in zip(devices, counts, strict=True) if count]


def _shift_to_faster(search: Search, shares: dict[int, int], aim: float) -> None:
    """Has the slowest devices give layers to faster ones. `shares` is in ring order, and is changed."""
    devices = list(shares)
    head = devices[0]
    layer = search.layer
    most = {i: search.head_room[i] if i == head else search.room[i] for i in devices}
    seconds = search.head[head] + length(search.hops, devices) + sum(shares[i] * layer[i] for i in devices)
    if seconds <= aim:
        return
    for giver in sorted(devices, key=lambda i: -layer[i]):
        while shares[giver] > 1:
            takers = [i for i in devices if layer[i] < layer[giver] and shares[i] < most[i]]
            if not takers:
                break
            # Devices that are about as fast as the fastest share what comes, or one would hold up prefill.
            cutoff = (3 * min(layer[i] for i in takers) + layer[giver]) / 4
            taker = min((i for i in takers if layer[i] <= cutoff), key=lambda i: (shares[i] + 1) * layer[i])
            # Once the aim is met, it goes on only while prefill gains too.
            if seconds <= aim and (shares[taker] + 1) * layer[taker] >= shares[giver] * layer[giver]:
                break
            shares[giver] -= 1
            shares[taker] += 1
            seconds -= layer[giver] - layer[taker]
