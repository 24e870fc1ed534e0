"""`--placement auto`: a split by memory, less whatever would slow a single stream by more than a tenth."""

from collections.abc import Sequence
from dataclasses import replace

from topology.cost import Ring, measured, prompt_cost, ring_of, token_seconds
from topology.placement import DoesNotFit, Offer, build, digest, least_pages, place, ring_order, share_layers
from topology.search import Search
from topology.state import Model, Plan
from topology.tours import inserted, length

TOLERANCE = 1.1  # a token may take this many times as long as on the fastest ring
GAIN = 1.2  # in single-stream or in prompt speed, for which a working plan is replaced


def by_speed(offered: Sequence[Offer], model: Model) -> bool:
    """An older node measures nothing and plans by memory, so beside one every node does."""
    return model.ask.placement == "auto" and measured(offered)


def choose(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | DoesNotFit:
    """As `place`, under the model's own kind of placement. It fits exactly when `place` does."""
    plain = place(offered, model, previous)
    if isinstance(plain, DoesNotFit) or not by_speed(offered, model):
        return plain
    accelerators = [offer for offer in offered if offer.device.accelerator]
    needs_spare = isinstance(place(accelerators, model), DoesNotFit)
    search = Search(ring_order([o for o in offered if needs_spare or not o.device.spare], previous), model)
    # The split by memory is the ring of last resort: it fits, however tight the memory is.
    fastest = search.fastest() or search.headed(_devices(search, plain))
    limit = TOLERANCE * search.seconds(fastest)
    ring = _widened(search, fastest, model, limit)
    # What is left of the last plan keeps its head and order, and so most of its layers, if it is as good.
    kept = previous and _devices(search, previous)
    if kept and (kept := search.grown(kept)) and search.seconds(kept) <= limit:
        familiar = _widened(search, kept, model, limit)
        ring = familiar if prompt_cost(familiar) <= TOLERANCE * prompt_cost(ring) else ring
    plan = build(dict(ring), model, least_pages(model), digest(offered))
    by_memory = share_layers([offer for offer, _ in ring], model, least_pages(model))
    return plan if dict(ring) == by_memory else replace(plan, reason="split by memory and speed")


def gains(offered: Sequence[Offer], plan: Plan, current: Plan) -> bool:
    """Whether a chosen plan is worth the current one's warm cache.

    Under steady figures this can't go in circles. A chosen plan is within TOLERANCE of the fastest, so
    no other has GAIN on it for a stream, and any later change makes prompts faster.
    """
    new = ring_of(offered, plan)
    old = ring_of(offered, current)
    if not (new and old):
        return False
    stream = token_seconds(old, current.model) / token_seconds(new, plan.model)
    return max(stream, prompt_cost(old) / prompt_cost(new)) >= GAIN


def _devices(search: Search, plan: Plan) -> list[int]:
    index = {offer.key: i for i, offer in enumerate(search.offered)}
    return [index[key] for stage in plan.stages if (key := (stage.node, stage.device)) in index]


def _widened(search: Search, ring: list[int], model: Model, limit: float) -> Ring:
    """Takes in more devices, the cheapest first, for as long as that stays in the limit and helps prompts."""
    best = _split(search, ring, model, limit)
    outside = [i for i, offer in enumerate(search.offered) if i not in ring and not offer.device.spare]
    for device in sorted(outside, key=lambda i: search.cost_of_joining(ring, i)):
        if search.seconds(wider := inserted(search.hops, ring, device)) <= limit:
            # With whole layers, one more device may gain nothing where two more would.
            ring = wider
            split = _split(search, wider, model, limit)
            best = split if prompt_cost(split) < prompt_cost(best) else best
    return best


def _split(search: Search, ring: list[int], model: Model, limit: float) -> Ring:
    """By memory, if that is within the limit. If not, the slowest devices give layers to faster ones."""
    offered = search.offered
    layer = search.layer
    shares = share_layers([offered[i] for i in ring], model, least_pages(model))
    assert shares, "the ring was found to hold the model"
    counts = {i: shares[offered[i]] for i in ring}
    room = {i: search.head_room[i] if i == ring[0] else search.room[i] for i in ring}
    seconds = search.head[ring[0]] + length(search.hops, ring) + sum(counts[i] * layer[i] for i in ring)
    givers = sorted(ring, key=lambda i: -layer[i]) if seconds > limit else []
    for giver in givers:
        while counts[giver] > 1 and (
            takers := [i for i in ring if layer[i] < layer[giver] and counts[i] < room[i]]
        ):
            # Devices that are about as fast as the fastest share what comes, or one would hold up prompts.
            cutoff = (3 * min(layer[i] for i in takers) + layer[giver]) / 4
            taker = min((i for i in takers if layer[i] <= cutoff), key=lambda i: (counts[i] + 1) * layer[i])
            # Within the limit, it goes on only while prompts gain too.
            if seconds <= limit and (counts[taker] + 1) * layer[taker] >= counts[giver] * layer[giver]:
                break
            counts[giver] -= 1
            counts[taker] += 1
            seconds -= layer[giver] - layer[taker]
    return [(offered[i], counts[i]) for i in ring]
