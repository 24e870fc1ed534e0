"""RoPE with any frequencies, on ggml's kernel for geometric ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.graph import Columns, Graph
from engines.backends.ggml.library import ROPE_NEOX, shape
from engines.backends.ggml.tape import GgmlValue, Tape, bound, ref_of
from engines.backends.ops import Heads, Rotary
from engines.batch import Batch

LEAST_FREQUENCY = 1e-30  # stands for 0, since Metal's shaders assume that nothing is infinite


def rope(tape: Tape, heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[GgmlValue], GgmlValue]:
    """ggml's angle is position * base^(-2i / dim) / factor[i]. With a base of 1, a factor is 1 / frequency.

    A kernel takes one set of factors. Where LongRoPE gives a batch two, each turns the other's rows by 0.
    """
    positions = np.array(batch.positions(), np.int32)
    by_span = [rotary.frequencies_for(span) for span in batch.spans]
    distinct = {id(frequencies): frequencies for frequencies in by_span}
    arrays: list[NDArray[Any]] = []
    for frequencies in distinct.values():
        own = positions
        if len(distinct) > 1:
            uses = np.repeat([each is frequencies for each in by_span], [span.count for span in batch.spans])
            own = positions * uses
        arrays += [own, np.reciprocal(np.maximum(frequencies, np.float32(LEAST_FREQUENCY)))]
    inputs = [tape.input(array) for array in arrays]
    scales = rotary.query_scales(batch)
    query_scales = None if scales is None else tape.input(scales)
    emitter = bound(_emit, heads, rotary.scale)
    tape.preparation.note(emitter, len(inputs))

    def rotate(qkv: GgmlValue) -> GgmlValue:
        return tape.record(
            qkv.rows, (emitter, qkv.ref, query_scales and query_scales.ref, *map(ref_of, inputs))
        )

    return rotate


def _emit(
    heads: Heads, scale: float, graph: Graph, qkv: Columns, query_scales: Columns | None, *inputs: Columns
) -> Columns:
    width = heads.rotated * heads.dim
    x = graph.heads(graph.columns(qkv, 0, width), heads.dim)
    for (positions,), (factors,) in zip(inputs[::2], inputs[1::2], strict=True):
        x = graph.op(
            "rope_ext", x, positions, factors, 2 * shape(factors)[0], ROPE_NEOX, 0, 1, 1, 0, scale, 0, 0
        )
        scale = 1
    rotated = [graph.flat(x), *graph.between(qkv, width)]
    if query_scales is None:
        return rotated
    query_width = heads.queries * heads.dim
    scaled = graph.mul(graph.columns(rotated, 0, query_width), query_scales[0])
    return [scaled, *graph.between(rotated, query_width)]
