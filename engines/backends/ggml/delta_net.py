"""The gated delta net, on ggml's fused kernel. Cells are two tensors: the states, and the convolution's tails."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engines.backends.delta_net import (
    CONV_TAPS,
    SEQUENCES_AT_ONCE,
    ZEROS,
    DeltaHeads,
    Recur,
    Segment,
    segments_of,
)
from engines.backends.ggml.device import GgmlDevice, TensorType
from engines.backends.ggml.graph import Columns, Graph
from engines.backends.ggml.library import F32, Tensor, shape
from engines.backends.ggml.tape import GgmlValue, Tape, bound, resident_value
from engines.batch import Batch

TAIL_ROWS = CONV_TAPS - 1
UNIT_EPSILON = 1e-6  # in the length of a query or a key


class _Group(NamedTuple):
    """The shape of segments that run side by side."""

    length: int
    sequences: int
    from_zeros: bool


def new_cells(device: GgmlDevice, heads: DeltaHeads, count: int) -> GgmlValue:
    sizes = (_side(heads) ** 2 * heads.values, TAIL_ROWS * heads.channels)
    allocation = device.allocate([TensorType(F32, (size, count)) for size in sizes], weights=False)
    return resident_value(allocation, count)


def delta_net(tape: Tape, heads: DeltaHeads, batch: Batch) -> Recur[GgmlValue]:
    groups = []
    arrays = []
    order = []
    for segments in _side_by_side(batch):
        groups.append(_Group(segments[0].rows, len(segments), segments[0].source == ZEROS))
        arrays.append([segment.source for segment in segments])
        arrays.append([segment.target for segment in segments])
        order += [row for first, rows, _, _ in segments for row in range(first, first + rows)]
    reorders = order != sorted(order)
    if reorders:
        arrays = [order, np.argsort(order).tolist(), *arrays]
    inputs = [tape.input(np.array(array, np.int32)) for array in arrays]
    emitter = bound(_emit, heads, tuple(groups), reorders)
    tape.preparation.note(emitter)
    check_cells = tape.preparation.for_each_pool(batch.check_cells)

    def recur(
        qkvz: GgmlValue,
        strengths: GgmlValue,
        cells: GgmlValue,
        taps: GgmlValue,
        decay: GgmlValue,
        norm: GgmlValue,
    ) -> GgmlValue:
        check_cells(cells.rows)
        refs = [each.ref for each in (qkvz, strengths, cells, taps, decay, norm, *inputs)]
        return tape.record(qkvz.rows, (emitter, *refs))

    return recur


def _side(heads: DeltaHeads) -> int:
    """The kernel's states are square, as all released models' are. Any other is padded with zeros."""
    return max(heads.key_dim, heads.value_dim)


def _side_by_side(batch: Batch) -> Iterator[list[Segment]]:
    """Yields every span's first segment before any span's second, and so on."""
    for wave in itertools.zip_longest(*segments_of(batch)):
        alike = defaultdict[tuple[int, bool], list[Segment]](list)
        for segment in filter(None, wave):
            alike[segment.rows, segment.source == ZEROS].append(segment)
        for segments in alike.values():
            for start in range(0, len(segments), SEQUENCES_AT_ONCE):
                yield segments[start : start + SEQUENCES_AT_ONCE]


def _emit(
    heads: DeltaHeads,
    groups: tuple[_Group, ...],
    reorders: bool,
    graph: Graph,
    qkvz: Columns,
    strengths: Columns,
    cells: Sequence[Tensor],
    taps: Columns,
    decay: Columns,
    norm: Columns,
    *inputs: Columns,
) -> Columns:
    indices = [tensor for (tensor,) in inputs]
    b, a = (graph.contiguous(graph.columns(strengths, at, at + heads.values)) for at in (0, heads.values))
    rates, biases = (graph.columns(decay, at, at + heads.values) for at in (0, heads.values))
    by_row = [
        graph.columns(qkvz, 0, heads.channels),
        graph.mul(graph.op("softplus", graph.add(a, biases)), rates),
        graph.op("sigmoid", b),
    ]
    if reorders:
        order, inverse, *indices = indices
        by_row = [graph.op("get_rows", each, order) for each in by_row]
    by_channel = graph.op("cont", graph.op("transpose", graph.reshape(taps[0], heads.channels, CONV_TAPS)))

    outputs = []
    first_row = 0
    for group, sources, targets in zip(groups, indices[::2], indices[1::2], strict=True):
        if group.from_zeros:
            own = [graph.op("fill", graph.new(F32, shape(each)[0], group.sequences), 0) for each in cells]
        else:
            own = [graph.op("get_rows", graph.latest(each), sources) for each in cells]
        rows = group.length * group.sequences
        if rows:
            channels, log_decays, betas = (graph.slice(each, 1, first_row, rows) for each in by_row)
            convolved, own[1] = _convolve(graph, heads, group, channels, own[1], by_channel)
            output, own[0] = _recur(graph, heads, group, convolved, log_decays, betas, own[0])
            outputs.append(output)
            first_row += rows
        for pool, updated in zip(cells, own, strict=True):
            graph.set_rows(pool, updated, targets)

    joined = graph.concat(outputs, axis=1)
    if reorders:
        joined = graph.op("get_rows", joined, inverse)
    normed = graph.mul(graph.op("rms_norm", graph.heads(joined, heads.value_dim), heads.epsilon), norm[0])
    gates = graph.columns(qkvz, heads.channels, heads.qkvz_width)
    return [graph.op("swiglu_split", gates, graph.flat(normed))]


def _convolve(
    graph: Graph, heads: DeltaHeads, group: _Group, channels: Tensor, tails: Tensor, taps: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the activated channels, and the new tails."""
    length, sequences, _ = group
    by_time = graph.op("transpose", graph.reshape(channels, heads.channels, length, sequences))
    history = graph.concat([graph.reshape(tails, TAIL_ROWS, heads.channels, sequences), by_time], axis=0)
    convolved = graph.op("silu", graph.op("ssm_conv", history, taps))
    new_tails = graph.reshape(
        graph.slice(history, 0, length, TAIL_ROWS), TAIL_ROWS * heads.channels, sequences
    )
    return graph.reshape(convolved, heads.channels, length * sequences), new_tails


def _recur(
    graph: Graph,
    heads: DeltaHeads,
    group: _Group,
    convolved: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    states: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the new states."""
    length, sequences, _ = group
    rows = length * sequences
    side = _side(heads)

    def unit_heads(first: int, factor: float) -> Tensor:
        x = graph.heads(graph.slice(convolved, 0, first, heads.key_width), heads.key_dim)
        x = graph.op("rms_norm", x, UNIT_EPSILON / heads.key_dim)
        x = graph.padded(graph.op("scale", x, factor * heads.key_dim**-0.5), side)
        if heads.tiled or heads.keys == heads.values:  # the kernel gives value head h the key head h % keys
            return graph.reshape(x, side, heads.keys, length, sequences)
        copies = heads.values // heads.keys
        x = graph.op("repeat_4d", graph.reshape(x, side, 1, heads.keys, rows), side, copies, heads.keys, rows)
        return graph.reshape(x, side, heads.values, length, sequences)

    values = graph.heads(graph.slice(convolved, 0, 2 * heads.key_width, heads.value_width), heads.value_dim)
    both = graph.op(
        "gated_delta_net",
        unit_heads(0, (side / heads.key_dim) ** 0.5),  # the kernel divides by the root of its side
        unit_heads(heads.key_width, 1),
        graph.reshape(graph.padded(values, side), side, heads.values, length, sequences),
        graph.reshape(log_decays, 1, heads.values, length, sequences),
        graph.reshape(betas, 1, heads.values, length, sequences),
        graph.reshape(states, side, side, heads.values, sequences),
        1,
    )
    outputs = graph.slice(graph.heads(graph.slice(both, 1, 0, rows), side), 0, 0, heads.value_dim)
    new_states = graph.slice(both, 1, rows, side * sequences)
    return graph.flat(outputs), graph.reshape(new_states, side * side * heads.values, sequences)
