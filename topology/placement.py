"""Who gets which layers: contiguous shards, in proportion to memory, counted in bytes."""

import hashlib
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from topology.adapters import unreserved_bytes
from topology.state import PAGE_TOKENS, Device, Model, NodeId, NodeState, Plan, PlanId, StagePlan

MAX_CONTEXTS = 8  # a deployment's KV pool holds at most this many full contexts
LEAST_REDUCED_CONTEXT = 256
CPU_FRAME_TOKENS = 128
GPU_FRAME_TOKENS = 512


@dataclass(frozen=True)
class Offer:
    """A device, and the bytes on it that this model may have."""

    node: NodeId
    incarnation: str
    device: Device
    free: int
    round_trips: Mapping[NodeId, float] = field(default_factory=dict, compare=False)  # from its node

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> tuple[NodeId, str]:
        return self.node, self.device.name


@dataclass(frozen=True)
class DoesNotFit:
    needed: int
    available: int


def offers(nodes: Sequence[NodeState], *models: str) -> list[Offer]:
    """What those models hold now counts as free: a new plan takes the old one's place."""
    found = []
    for node in nodes:
        held = [
            (s.device, s.memory + unreserved_bytes(h.plan, index, node.adapter_statuses))
            for h in node.deployments
            if h.plan.model.name in models
            for index, s in enumerate(h.plan.stages)
            if s.node == node.id
        ]
        round_trips = {peer.id: peer.round_trip for peer in node.peers}
        for device in node.devices:
            own = sum(memory for name, memory in held if name == device.name)
            free = max(0, device.budget - device.used + own)
            found.append(Offer(node.id, node.incarnation, device, free, round_trips))
    return found


def digest(offered: Sequence[Offer]) -> str:
    """Changes when a device comes, goes or gets another budget, but not when other models move."""
    facts = sorted((offer.key, offer.incarnation, offer.device.budget) for offer in offered)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def least_pages(model: Model) -> int:
    """For one full context."""
    return -(-model.context // PAGE_TOKENS)


def place(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | DoesNotFit:
    """A plan for a settled model, without its id. The order of `offered` doesn't matter."""
    pages = least_pages(model)
    main = [offer for offer in offered if not offer.device.spare]
    for devices in (main, offered):
        if sum(room_for(offer, model, pages, head=False) for offer in devices) < model.layers:
            continue
        ring = ring_order(devices, previous)
        for head in ring:
            others = [] if model.unsplittable else [offer for offer in ring if offer is not head]
            counts = share_layers([head, *others], model, pages)
            if counts:
                return build(counts, model, pages, digest(offered))
    backend = "core" if all(offer.device.backend == "core" for offer in offered) else "torch"
    cost = model.cost(backend)
    needed = cost.head + cost.working * max(1, len(offered)) + model.layers * (cost.layer + pages * cost.page)
    return DoesNotFit(needed, sum(offer.free for offer in offered))


def place_reduced(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | None:
    """After a loss: a plan with less KV than one full context, which shorter sequences can still use."""
    context = model.context
    while (context := context * 3 // 4) >= LEAST_REDUCED_CONTEXT:
        if isinstance(plan := place(offered, replace(model, context=context), previous), Plan):
            reason = (
                f"{plan.reason}, with room for only {plan.pages * PAGE_TOKENS} tokens until memory returns"
            )
            return replace(plan, model=model, reason=reason)
    return None


def ring_order(offered: Sequence[Offer], previous: Plan | None) -> list[Offer]:
    """Stages keep their order, so that most layers stay put. A node's devices stand together."""
    places = {(stage.node, stage.device): i for i, stage in enumerate(previous.stages if previous else ())}
    totals: dict[NodeId, int] = {}
    for offer in offered:
        totals[offer.node] = totals.get(offer.node, 0) + offer.free
    return sorted(
        offered,
        key=lambda o: (
            places.get(o.key, len(places)),
            o.device.spare,
            -totals[o.node],
            o.node,
            -o.free,
            o.key,
        ),
    )


def _bytes(offer: Offer, model: Model, layers: float, pages: int, head: bool) -> int:
    cost = model.cost(offer.device.backend)
    return cost.working + head * cost.head + int(layers * (cost.layer + pages * cost.page))


def room_for(offer: Offer, model: Model, pages: int, head: bool) -> int:
    """In layers."""
    fixed = _bytes(offer, model, 0, pages, head)
    return max(0, offer.free - fixed) // (_bytes(offer, model, 1, pages, head) - fixed)


def share_layers(ring: list[Offer], model: Model, pages: int) -> dict[Offer, int] | None:
    """Every device that can hold a layer gets one. Each further layer goes to the device that is least
    full with half of it added, which is the rounding that favours neither large nor small."""

    fixed = [_bytes(offer, model, 0, pages, index == 0) for index, offer in enumerate(ring)]
    each = [_bytes(offer, model, 1, pages, index == 0) - fixed[index] for index, offer in enumerate(ring)]

    def fullness(index: int, layers: float) -> float:
        return (fixed[index] + int(layers * each[index])) / (ring[index].free or 1e-9)

    if fullness(0, 1) > 1:
        return None
    able = [i for i in range(1, len(ring)) if fullness(i, 1) <= 1]
    chosen = [0, *sorted(able, key=lambda i: fullness(i, 1))[: model.layers - 1]]
    counts = dict.fromkeys(sorted(chosen), 1)
    # A spare device is slow beside an accelerator, so it takes only what nothing else has room for.
    queue = [(ring[i].device.spare, fullness(i, 1.5), i) for i in counts]
    heapq.heapify(queue)
    left = model.layers - len(counts)
    while left and queue:
        spare, _, index = heapq.heappop(queue)
        if fullness(index, counts[index] + 1) <= 1:
            counts[index] += 1
            left -= 1
            heapq.heappush(queue, (spare, fullness(index, counts[index] + 0.5), index))
    return None if left else {ring[index]: count for index, count in counts.items()}


def build(counts: dict[Offer, int], model: Model, least: int, offered: str) -> Plan:
    pages = MAX_CONTEXTS * least
    for index, (offer, layers) in enumerate(counts.items()):
        # KV beyond one context takes half of what the weights leave. The rest is for other models.
        room = (offer.free - _bytes(offer, model, layers, 0, index == 0)) // 2
        pages = min(pages, max(least, room // max(1, layers * model.cost(offer.device.backend).page)))
    stages = []
    start = 0
    for offer, layers in counts.items():
        memory = _bytes(offer, model, layers, pages, start == 0)
        stages.append(
            StagePlan(offer.node, offer.incarnation, offer.device.name, start, start + layers, memory)
        )
        start += layers
    frame_tokens = (
        CPU_FRAME_TOKENS if any(offer.device.backend == "core" for offer in counts) else GPU_FRAME_TOKENS
    )
    reason = "split by memory" if len(stages) > 1 else "whole on one device"
    if model.unsplittable:
        reason += f": {model.unsplittable}"
    return Plan(PlanId(""), model, tuple(stages), pages, frame_tokens, reason, offered)
