"""The cost model: how long one token takes round a ring, alone and at a short context."""

from collections.abc import Sequence

from topology.corrections import measured_seconds
from topology.gguf_precisions import GGUF, shown_precision
from topology.group_cost import Group
from topology.placement import Offer, Ring, layer_ranges, offers
from topology.state import Model, NodeState, Plan, StagePlan

# What Ringlet's own code adds, from benchmarks/placement.py.
TOKEN_SECONDS = 0.0005  # scheduling and sampling
LINK_SECONDS = 0.0004  # packing a frame for a link, unpacking it, and waking the next stage
HANDOVER_SECONDS = 0.0002  # between two devices of one node


def measured(offered: Sequence[Offer]) -> bool:
    return all(offer.device.speed.q4 for offer in offered)


def rate(offer: Offer, model: Model) -> float:
    """The bytes of this model's weights that the device reads in a second.

    Only its name tells a GGUF's type, and the K types count as q4.
    """
    speed = offer.device.speed
    kind = model.name.lower() if shown_precision(model.precision) == GGUF else model.precision
    if "f16" in kind or "f32" in kind:
        return speed.dense
    return speed.q8 if "q8" in kind else speed.q4


def layer_seconds(offer: Offer, model: Model) -> float:
    """A token's time in an average layer."""
    read = offer.sizes(model).read.total / model.layers
    return offer.device.speed.layer_seconds + read / rate(offer, model)


def stage_seconds(offer: Offer, model: Model, layers: range) -> float:
    """A token's time in these layers, without the head."""
    read = offer.sizes(model).read.over(layers)
    return len(layers) * offer.device.speed.layer_seconds + read / rate(offer, model)


def head_seconds(offer: Offer, model: Model) -> float:
    return TOKEN_SECONDS + offer.sizes(model).head_read / rate(offer, model)


def hop_seconds(one: Offer, other: Offer) -> float:
    """A frame's time from one device to the other."""
    if one is other:
        return 0
    if one.node == other.node:
        return HANDOVER_SECONDS
    return LINK_SECONDS + round_trip(one, other) / 2


def round_trip(one: Offer, other: Offer) -> float:
    """Both ends time a link. A busy end only ever adds to its figure, so the lower is nearer the truth."""
    there = one.round_trips.get(other.node, 0)
    back = other.round_trips.get(one.node, 0)
    return min(there, back) or there or back


def token_seconds(ring: Ring, model: Model) -> float:
    seconds = head_seconds(ring[0][0], model)
    before = ring[-1][0]
    for offer, layers in layer_ranges(ring):
        seconds += hop_seconds(before, offer) + stage_seconds(offer, model, layers)
        before = offer
    return seconds


def prefill_cost(ring: Ring, model: Model) -> float:
    """A figure in proportion to a long prompt's time. Only ratios mean anything.

    A prompt's chunks keep every stage busy, so the slowest stage sets the pace. A layer's arithmetic is taken
    to grow with the weights that a token reads.
    """
    slowest = 0.0
    for offer, layers in layer_ranges(ring):
        read = offer.sizes(model).read
        average_layers = read.over(layers) * model.layers / read.total
        slowest = max(slowest, average_layers / offer.device.speed.prompt)
    return slowest


def ring_of(offered: Sequence[Offer], plan: Plan) -> Ring | None:
    """The plan's ring, or None unless each of its devices is offered and measured."""
    known = {offer.key: offer for offer in offered if measured([offer])}
    if any(stage.key not in known for stage in plan.holders):
        return None

    def device_of(stage: StagePlan) -> Offer:
        if not stage.members:
            return known[stage.key]
        members = tuple(known[holder.key] for holder in stage.holders)
        return Group(plan.model, members, tuple(member.share for member in stage.members)).as_one()

    return [(device_of(stage), len(stage.layers)) for stage in plan.stages]


def modelled_seconds(offered: Sequence[Offer], plan: Plan) -> float | None:
    """The plan's seconds a token, from the speeds of its devices and links."""
    ring = ring_of(offered, plan)
    return token_seconds(ring, plan.model) if ring else None


def predict(nodes: Sequence[NodeState], plan: Plan) -> float | None:
    """The plan's seconds a token: as its head has timed them, or else as modelled.

    With experts on disk they depend on the text, and there is no figure.
    """
    modelled = None if plan.offloaded else modelled_seconds(offers(nodes), plan)
    return modelled and (measured_seconds(nodes, plan) or modelled)
