"""Places a model by memory: each device gets a contiguous range of layers, in proportion to its free bytes."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from topology.adapters import unreserved_bytes
from topology.backends import STORAGE_BACKEND, frame_tokens
from topology.layers import ModelSizes, most_stages, sizes_of
from topology.shares import Room, split_by_memory
from topology.state import (
    PAGE_TOKENS,
    Device,
    LinkSpeed,
    Model,
    NodeId,
    NodeState,
    Plan,
    PlanId,
    StagePlan,
    pages_for,
)
from topology.windows import window_room

MAX_CONTEXTS = 8  # a deployment's KV pool holds at most this many full contexts
LEAST_REDUCED_CONTEXT = 256


@dataclass(frozen=True)
class Offer:
    """A device, and the bytes on it that this model may have."""

    node: NodeId
    incarnation: str
    device: Device
    free: int
    round_trips: Mapping[NodeId, float] = field(default_factory=dict, compare=False)  # from its node
    shared: bool = False  # another model that writes text has a stage on it
    links: Mapping[NodeId, LinkSpeed] = field(default_factory=dict, compare=False)  # that its node measures
    beside_protocol_1: bool = False  # so it must be planned for as such a node would

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> tuple[NodeId, str]:
        return self.node, self.device.name

    def sizes(self, model: Model) -> ModelSizes:
        return sizes_of(model, self.device.backend)

    def room(self, model: Model) -> Room:
        """What it can hold of a settled model, with KV for one full context."""
        return Room(self.sizes(model), least_pages(model), self.free, self.device.spare)


@dataclass(frozen=True)
class DoesNotFit:
    needed: int
    available: int


Ring = Sequence[tuple[Offer, int]]  # each device and its count of layers, the head first


def offers(nodes: Sequence[NodeState], *models: str) -> list[Offer]:
    """Every device of the nodes. What those models hold now counts as free, since a new plan replaces it."""
    # Every node must come to the same plan, and one of protocol 1 takes no notice of other models.
    spreads = all(node.protocol >= 2 for node in nodes)
    found = []
    for node in nodes:
        held = _held_bytes(node, models)
        shared = _shared_devices(node, models) if spreads else set()
        round_trips = {peer.id: peer.round_trip for peer in node.peers}
        links = {peer.id: peer.speed for peer in node.peers}
        for device in node.devices:
            free = max(0, device.budget - device.used + held[device.name])
            found.append(
                Offer(
                    node.id,
                    node.incarnation,
                    device,
                    free,
                    round_trips,
                    device.name in shared,
                    links,
                    not spreads,
                )
            )
    return found


def _shared_devices(node: NodeState, models: Sequence[str]) -> set[str]:
    plans = (deployment.plan for deployment in node.deployments)
    others = (plan for plan in plans if plan.model.name not in models and not plan.model.embeds)
    return {stage.device for plan in others for stage in plan.holders if stage.node == node.id}


def _held_bytes(node: NodeState, models: Sequence[str]) -> Counter[str]:
    """What those models hold on each of the node's devices."""
    held = Counter[str]()
    for deployment in node.deployments:
        plan = deployment.plan
        if plan.model.name not in models:
            continue
        for index, stage in enumerate(plan.stages):
            for holder in stage.holders:
                if holder.node == node.id:
                    held[holder.device] += holder.memory + unreserved_bytes(
                        plan, index, node.adapter_statuses
                    )
    return held


def main_offers(offered: Sequence[Offer]) -> list[Offer]:
    """Those that are not the host's RAM behind an accelerator."""
    return [offer for offer in offered if not offer.device.spare]


def common_sizes(offered: Sequence[Offer], model: Model) -> ModelSizes:
    """The sizes for a figure about all of these devices together: those of the backend that needs the most.

    Which one that is depends on the model, since one needs more for weights and another more working space.
    """
    backends = sorted({offer.device.backend for offer in offered}, reverse=True) or [STORAGE_BACKEND]
    candidates = [sizes_of(model, backend) for backend in backends]
    return max(candidates, key=lambda sizes: sizes.stage_bytes(range(model.layers), pages=0))


def digest(offered: Sequence[Offer]) -> str:
    """A hash that changes when a device comes, goes or gets another budget, but not when other models move."""
    facts = sorted((offer.key, offer.incarnation, offer.device.budget) for offer in offered)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def least_pages(model: Model) -> int:
    """The pages of one full context."""
    return pages_for(model.context)


def layer_ranges(ring: Ring) -> Iterator[tuple[Offer, range]]:
    start = 0
    for offer, count in ring:
        yield offer, range(start, start + count)
        start += count


def place(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | DoesNotFit:
    """A plan for a settled model, without its id. The order of `offered` doesn't matter.

    It finds one whenever some contiguous split fits `ring_order`, with any one device moved to the front.
    If some layers must stay together, the device with the most room may also move to the back.
    """
    main = main_offers(offered)
    ring = _first_ring(ring_order(main, previous), model)
    if ring is None and len(main) < len(offered):
        ring = _first_ring(ring_order(offered, previous), model)
    if ring:
        return build(ring, model, digest(offered))
    sizes = common_sizes(offered, model)
    working = sizes.working * max(1, len(offered))
    needed = sizes.head + working + sizes.layer_bytes(range(model.layers), least_pages(model))
    return DoesNotFit(needed, available=sum(offer.free for offer in offered))


def fits(offered: Sequence[Offer], model: Model) -> bool:
    return isinstance(place(offered, model), Plan)


def _first_ring(ordered: list[Offer], model: Model) -> Ring | None:
    """The split by memory, under the first head with which there is one."""
    if not ordered or sum(offer.free for offer in ordered) < _least_bytes(ordered, model):
        return None
    rooms = [offer.room(model) for offer in ordered]
    for ring in _orders(ordered, model):
        counts = split_by_memory([rooms[index] for index in ring])
        if counts:
            return [(ordered[index], count) for index, count in zip(ring, counts, strict=True) if count]
    return None


def _orders(ordered: Sequence[Offer], model: Model) -> Iterator[list[int]]:
    """The rings to try, as indexes into `ordered`."""
    indexes = range(len(ordered))
    if most_stages(model) == 1:
        yield from ([head] for head in indexes)
        return
    if (
        most_stages(model) < model.layers
    ):  # the layers that stay together are the last, and make the largest stage
        last = max(
            reversed(indexes), key=lambda index: (not ordered[index].device.spare, ordered[index].free)
        )
        rest = [index for index in indexes if index != last]
        for head in rest:
            yield [head, *(index for index in rest if index != head), last]
    for head in indexes:
        yield [head, *(index for index in indexes if index != head)]


def _least_bytes(offered: Sequence[Offer], model: Model) -> int:
    """A bound that spares most refusals the search for a head: each layer on its leanest backend."""
    pages = least_pages(model)
    backends = [sizes_of(model, backend) for backend in {offer.device.backend for offer in offered}]
    if len(backends) == 1:
        return backends[0].stage_bytes(range(model.layers), pages)
    layers = (range(index, index + 1) for index in range(model.layers))
    return sum(min(sizes.layer_bytes(layer, pages) for sizes in backends) for layer in layers)


def place_reduced(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | None:
    """A plan with less KV than one full context, which shorter sequences can still use after a loss."""
    context = model.context * 3 // 4
    while context >= LEAST_REDUCED_CONTEXT:
        plan = place(offered, replace(model, context=context), previous)
        if isinstance(plan, Plan):
            tokens = plan.pages * PAGE_TOKENS
            reason = f"{plan.reason}, with room for only {tokens} tokens until memory returns"
            return replace(plan, model=model, reason=reason)
        context = context * 3 // 4
    return None


def ring_order(offered: Sequence[Offer], previous: Plan | None) -> list[Offer]:
    """Orders the devices. Stages keep their order, so that most layers stay put.

    New devices follow, the largest node first, and a node's devices stand together.
    """
    stages = previous.holders if previous else ()
    places = {stage.key: index for index, stage in enumerate(stages)}
    totals = Counter[NodeId]()
    for offer in offered:
        totals[offer.node] += offer.free
    return sorted(
        offered,
        key=lambda offer: (
            places.get(offer.key, len(places)),
            offer.device.spare,
            -totals[offer.node],
            offer.node,
            -offer.free,
            offer.key,
        ),
    )


def build(ring: Ring, model: Model, offered: str) -> Plan:
    """The plan for a split that fits. `offered` is the digest of the devices that it was chosen from."""
    pages = _pool_pages(ring, model)
    stages = tuple(
        StagePlan(
            node=offer.node,
            incarnation=offer.incarnation,
            device=offer.device.name,
            start=layers.start,
            end=layers.stop,
            memory=offer.sizes(model).stage_bytes(layers, pages),
        )
        for offer, layers in layer_ranges(ring)
    )
    reason = "split by memory" if len(stages) > 1 else "whole on one device"
    if model.unsplittable and most_stages(model) == 1:
        reason += f": {model.unsplittable}"
    return Plan(
        id=PlanId(""),
        model=model,
        stages=stages,
        pages=pages,
        frame_tokens=frame_tokens(offer.device for offer, _ in ring),
        reason=reason,
        offered=offered,
        window_room=window_room(model.costs),
    )


def _pool_pages(ring: Ring, model: Model) -> int:
    """The KV pool's size. Beyond one context it takes half of what the weights leave, for other models' sake."""
    least = least_pages(model)
    pages = MAX_CONTEXTS * least
    for offer, layers in layer_ranges(ring):
        sizes = offer.sizes(model)
        half = (offer.free - sizes.stage_bytes(layers, pages=0)) // 2
        pages = min(pages, half // max(1, sizes.page.over(layers)))
    return max(least, pages)
