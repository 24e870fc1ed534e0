"""The cost model: how long one token takes round a ring, alone and at a short context."""

from collections.abc import Sequence

from topology.placement import Offer, offers
from topology.state import Model, NodeState, Plan

# What Ringlet's own code adds, from benchmarks/placement.py.
TOKEN_SECONDS = 0.0005  # scheduling and sampling
LINK_SECONDS = 0.0004  # packing a frame for a link, unpacking it, and waking the next stage
HANDOVER_SECONDS = 0.0002  # between two devices of one node

Ring = Sequence[tuple[Offer, int]]  # each device and its count of layers, the head first


def measured(offered: Sequence[Offer]) -> bool:
    return all(offer.device.speed.q4 for offer in offered)


def rate(offer: Offer, model: Model) -> float:
    """Bytes a second. Only its name tells a GGUF's type, and the K types count as q4."""
    speed = offer.device.speed
    kind = model.name.lower() if model.precision == "gguf" else model.precision
    return speed.dense if "f16" in kind or "f32" in kind else speed.q8 if "q8" in kind else speed.q4


def layer_seconds(offer: Offer, model: Model) -> float:
    cost = model.cost(offer.device.backend)
    return offer.device.speed.layer_seconds + (cost.layer_read or cost.layer) / rate(offer, model)


def head_seconds(offer: Offer, model: Model) -> float:
    cost = model.cost(offer.device.backend)
    return TOKEN_SECONDS + (cost.head_read or cost.head) / rate(offer, model)


def hop_seconds(one: Offer, other: Offer) -> float:
    """Both ends time a link. A busy end only ever adds to its figure, so the lower is nearer the truth."""
    if one.node == other.node:
        return HANDOVER_SECONDS * (one is not other)
    there = one.round_trips.get(other.node, 0)
    back = other.round_trips.get(one.node, 0)
    return LINK_SECONDS + (min(there, back) or there or back) / 2


def token_seconds(ring: Ring, model: Model) -> float:
    return head_seconds(ring[0][0], model) + sum(
        layers * layer_seconds(offer, model) + hop_seconds(ring[index - 1][0], offer)
        for index, (offer, layers) in enumerate(ring)
    )


def prompt_cost(ring: Ring) -> float:
    """A prompt's chunks keep every stage busy, so the slowest sets the pace. Only ratios mean anything."""
    return max(layers / offer.device.speed.prompt for offer, layers in ring)


def ring_of(offered: Sequence[Offer], plan: Plan) -> Ring | None:
    """None unless each of the plan's devices is among those, and measured."""
    known = {offer.key: offer for offer in offered if measured([offer])}
    if any((stage.node, stage.device) not in known for stage in plan.stages):
        return None
    return [(known[stage.node, stage.device], len(stage.layers)) for stage in plan.stages]


def predict(nodes: Sequence[NodeState], plan: Plan) -> float | None:
    """Seconds a token. With experts on disk that depends on the text, and there is no figure."""
    ring = ring_of(offers(nodes), plan)
    return token_seconds(ring, plan.model) if ring and not plan.offloaded else None
