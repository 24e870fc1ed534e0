"""The bytes of any contiguous range of a model's layers, from prefix sums.

A `Cost` describes the layers twice: one by one, and as protocol 1 does, by a single layer that stands for
them all. The rest of the planner reads `ModelSizes`, which hides the difference.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, groupby

from topology.backends import PROTOCOL_1_BACKENDS, STORAGE_BACKEND
from topology.gguf_precisions import with_common_precisions
from topology.state import Cost, LayerCost, Model, NodeState, pages_for
from topology.windows import window_room

REAL_LAYERS_PROTOCOL = 2  # the first that plans by each layer's own cost


class Sums:
    """Prefix sums of one figure of each layer."""

    def __init__(self, values: Iterable[int]) -> None:
        self.before = (0, *accumulate(values))  # item i is the sum over the layers before layer i
        self.total = self.before[-1]

    def over(self, layers: range) -> int:
        return self.before[layers.stop] - self.before[layers.start]


@dataclass(frozen=True, eq=False)
class ModelSizes:
    """A model's bytes at its precision on one backend. `LayerCost` explains the sums."""

    layers: tuple[LayerCost, ...]  # one for each layer
    head: int  # with the draft model and the image encoder
    head_read: int
    working: int  # on each stage
    weights: Sums  # with the room for adapters
    state: Sums
    page: Sums  # for each page of the main pool, of which a windowed layer holds only a share
    read: Sums
    experts: Sums
    alike: bool  # every layer costs the same
    boundaries: tuple[int, ...]  # where a stage may start or end, from 0 to the count of layers

    @property
    def most_stages(self) -> int:
        return len(self.boundaries) - 1

    def layer_bytes(self, layers: range, pages: int) -> int:
        """What these layers hold: their weights, their state and their part of the KV pool."""
        return self.weights.over(layers) + self.state.over(layers) + pages * self.page.over(layers)

    def stage_bytes(self, layers: range, pages: int) -> int:
        """The memory of a stage with these layers. The stage with layer 0 also has the head."""
        head = self.head if layers.start == 0 else 0
        return self.working + head + self.layer_bytes(layers, pages)


def sizes_of(model: Model, backend: str) -> ModelSizes:
    """The sizes of a model whose precision is set."""
    cost = model.cost(backend)
    head = cost.head + cost.encoder if model.holds_encoder else cost.head
    for draft in model.drafts:
        sizes = sizes_of(replace(draft, context=0), backend)  # its windowed layers keep all their pages
        real = sizes.head + sizes.layer_bytes(range(draft.layers), pages_for(draft.context))
        head += real - recorded_draft_bytes(draft, cost.backend)
    if cost.context_working and 0 < model.context < model.max_context:
        unused = cost.context_working * (model.max_context - model.context) // model.max_context
        cost = replace(cost, working=cost.working - unused)
    return _sizes(
        cost, model.layers, head, model.adapter_room, pages_for(model.context), bool(model.unsplittable)
    )


def recorded_draft_bytes(draft: Model, backend: str) -> int:
    """What a draft model adds to `Cost.head`. A node of protocol 1 may take it off again, so it is its figure.

    A draft runs between the model's frames, in the same working space.
    """
    cost = draft.cost(backend)
    return cost.head + draft.layers * (cost.layer + pages_for(draft.context) * cost.page)


@lru_cache(maxsize=256)
def _sizes(
    cost: Cost, count: int, head: int, adapter_room: int, context_pages: int, unsplittable: bool
) -> ModelSizes:
    layers = unpack_layers(cost)
    if not layers:
        layers = (LayerCost(1, cost.layer, cost.page, read=cost.layer_read, experts=cost.experts),) * count
    room = window_room([cost])
    if room < context_pages:
        layers = tuple(
            replace(layer, page=-(-layer.page * room // context_pages)) if layer.window else layer
            for layer in layers
        )
    cuts = [index for index in range(1, count) if layers[index].may_start or not unsplittable]
    state = Sums(layer.state for layer in layers)
    return ModelSizes(
        layers=layers,
        head=head,
        head_read=cost.head_read or head,
        working=cost.working - state.total,
        weights=Sums(layer.weights + adapter_room for layer in layers),
        state=state,
        page=Sums(layer.page for layer in layers),
        read=Sums(layer.read or layer.weights + adapter_room for layer in layers),
        experts=Sums(layer.experts for layer in layers),
        alike=len(set(layers)) == 1,
        boundaries=(0, *cuts, count),
    )


def most_stages(model: Model) -> int:
    return sizes_of(model, STORAGE_BACKEND).most_stages


def pack_layers(cost: Cost, layers: Sequence[LayerCost]) -> Cost:
    """The cost with these layers, each of count 1, as runs. A run that recurs is written only once."""
    runs = [replace(layer, count=len(list(alike))) for layer, alike in groupby(layers)]
    distinct = tuple(dict.fromkeys(runs))
    order = tuple(distinct.index(run) for run in runs) if len(distinct) < len(runs) else ()
    return replace(cost, layers=distinct, order=order)


def unpack_layers(cost: Cost) -> tuple[LayerCost, ...]:
    """One item for each layer, or none if the cost doesn't list its layers."""
    singles = [(replace(run, count=1),) * run.count for run in cost.layers]
    order = cost.order or range(len(singles))
    return tuple(layer for index in order for layer in singles[index])


def without_layers(model: Model) -> Model:
    """The record as a node of protocol 1 plans by it."""
    firsts: dict[tuple[str, str], Cost] = {}
    for cost in model.costs:
        if cost.backend in PROTOCOL_1_BACKENDS:  # it passes on any other's as a further one of torch's
            plain = replace(cost, layers=(), order=(), encoder=0, context_working=0)
            firsts.setdefault((cost.precision, cost.backend), plain)
    return replace(
        model, costs=tuple(firsts.values()), drafts=tuple(without_layers(draft) for draft in model.drafts)
    )


def as_planned_by(group: Sequence[NodeState], model: Model) -> Model:
    """The record that this group plans by.

    Each node works out the next plan for itself to fetch its layers, and the coordinator waits for them. So
    beside a node of protocol 1, every node plans as that one does.
    """
    if any(node.protocol < REAL_LAYERS_PROTOCOL for node in group):
        plain = replace(model, ask=replace(model.ask, split=""))
        return without_layers(with_common_precisions(group, plain))
    return model


def with_costs_of(model: Model, other: Model) -> Model:
    """The model with the costs of another record of it, and of the same draft."""
    return replace(model, costs=other.costs, drafts=other.drafts)
