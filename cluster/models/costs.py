"""Turns an engine's footprints into the costs that the planner takes."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from engines.capabilities import Capabilities
from engines.interface import Footprint
from engines.precision import Precision, storage_precision
from engines.select import Opened, division_of
from topology.backends import FRAME_TOKENS, PROTOCOL_1_BACKENDS
from topology.layers import pack_layers
from topology.state import FALLBACK_BACKEND, PAGE_TOKENS, Q8_KV_MARK, Cost, Division, LayerCost, Portion


def costs_of(opened: Opened, kv: str = "f16") -> tuple[Cost, ...]:
    """The model's cost at each precision that it can have, on each backend.

    With KV in q8 it has each cost twice, since a node of protocol 1 looks up precisions by their plain names.
    """
    engine = opened.engine
    vision = opened.vision
    costs = []
    for name in (*map(str, Precision), *opened.kept_as):
        for backend, rows in FRAME_TOKENS.items():
            footprint = engine.footprint(storage_precision(name), rows, backend)
            encoder = 0 if isinstance(vision, str) else vision.memory(name == Precision.F32, backend)
            footprints = {name: footprint}
            if kv == "q8":
                footprints[name + Q8_KV_MARK] = _with_q8_kv(footprint)
            for precision, each in footprints.items():
                costs.append(replace(cost_of(each, precision, backend, engine.capabilities), encoder=encoder))
    return _without_repeats(costs)


def recorded_division(opened: Opened) -> Division:
    division = division_of(opened.engine)
    portions = tuple(Portion(**asdict(portion)) for portion in division.portions)
    return Division(division.refusal, portions, division.exchanges, division.values, division.vocabulary)


def _without_repeats(costs: Sequence[Cost]) -> tuple[Cost, ...]:
    """Leaves out a newer backend's cost where the fallback's says the same, which keeps the record small."""
    fallbacks = {cost for cost in costs if cost.backend == FALLBACK_BACKEND}
    return tuple(
        cost
        for cost in costs
        if cost.backend in PROTOCOL_1_BACKENDS or replace(cost, backend=FALLBACK_BACKEND) not in fallbacks
    )


def _with_q8_kv(footprint: Footprint) -> Footprint:
    return replace(footprint, layers=tuple(replace(layer, page=layer.q8_page) for layer in footprint.layers))


def cost_of(footprint: Footprint, precision: str, backend: str, capabilities: Capabilities) -> Cost:
    """A cost with the figures that protocol 1 plans by and, unless those say it all, the real layers."""
    layers = [
        LayerCost(
            count=1,
            weights=layer.weights,
            page=layer.page,
            state=layer.state,
            read=layer.read,
            experts=layer.experts,
            window=layer.window,
            may_start=index in capabilities.cuts,
        )
        for index, layer in enumerate(footprint.layers)
    ]
    weights = _one_for_all([layer.weights for layer in layers], capabilities)
    dense = _one_for_all([layer.weights - layer.experts for layer in layers], capabilities)
    cost = Cost(
        precision=precision,
        backend=backend,
        layer=weights,
        head=footprint.head,
        page=_page([layer.page for layer in layers], precision, capabilities),
        working=footprint.working + sum(layer.state for layer in layers),
        layer_read=sum(layer.read for layer in layers) // len(layers),
        head_read=footprint.head_read,
        experts=weights - dense,
        least_cache=footprint.least_cache,
        context_working=footprint.context_working,
    )
    is_plain = len(set(layers)) == 1 and not layers[0].window
    return cost if is_plain else pack_layers(cost, layers)


def _one_for_all(sizes: Sequence[int], capabilities: Capabilities) -> int:
    """The size that stands for every layer: the mean or, since a split may group them, the largest."""
    return _divide_up(sum(sizes), len(sizes)) if capabilities.unsplittable else max(sizes)


def _page(pages: Sequence[int], precision: str, capabilities: Capabilities) -> int:
    """The page that stands for every layer's. Protocol 1 counts whole values a token, and at least one."""
    if capabilities.embeds and not any(pages):
        return 0
    value_bytes = 4 if precision == Precision.F32 or capabilities.unsplittable else 2
    step = PAGE_TOKENS * value_bytes
    return step * max(1, _divide_up(_one_for_all(pages, capabilities), step))


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
