"""A mixture of experts, routed on the device."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.device import GgmlDevice
from engines.backends.ggml.graph import Columns, Graph
from engines.backends.ggml.library import Tensor, shape, strides
from engines.backends.ggml.steps import activated
from engines.backends.ggml.tape import GgmlValue, Tape, bound, resident_value
from engines.backends.ggml.weights import load_floats, load_stack
from engines.backends.ops import ExpertVectors, Floats, Mixture
from engines.formats.matrix import Matrix

LEAST_SUM = 1e-20  # every sigmoid may be 0
RULED_OUT = -1e30


def experts(
    device: GgmlDevice, tape: Tape, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors
) -> Callable[[GgmlValue, GgmlValue], GgmlValue]:
    stacks = [
        load_stack(device, gate_up, mixture.experts, 2 * mixture.mlp_width, routed=True),
        load_stack(device, down, mixture.experts, gate_up.inputs, routed=True),
    ]
    small = (vectors.choice_bias, vectors.scales, vectors.gate_up_bias, vectors.down_bias)
    loaded = [*stacks, *(None if each is None else load_floats(device, each) for each in small)]
    weights = [each and resident_value(each) for each in loaded]
    emitter = bound(_emit, mixture)

    def run(x: GgmlValue, logits: GgmlValue) -> GgmlValue:
        return tape.record(x.rows, (emitter, x.ref, logits.ref, *[each and each.ref for each in weights]))

    return run


def route(
    tape: Tape, mixture: Mixture, logits: GgmlValue, vectors: ExpertVectors
) -> tuple[NDArray[np.integer], GgmlValue]:
    def sent(values: Floats | None) -> object:
        return None if values is None else tape.input(values).ref

    choices = tape.record(logits.rows, (bound(_emit_choices, mixture), logits.ref, sent(vectors.choice_bias)))
    step = (bound(_emit_weights, mixture), logits.ref, choices.ref, sent(vectors.scales))
    weights = tape.record(logits.rows, step)
    return tape.fetch(choices), weights


def emit_mix(graph: Graph, outputs: Columns, weights: Columns) -> Columns:
    chosen, rows, _, _ = shape(weights[0])
    joined = graph.whole(outputs)
    by_row = graph.reshape(joined, shape(joined)[0], chosen, rows)
    return [_mixed(graph, by_row, graph.reshape(graph.whole(weights), 1, chosen, rows))]


def _emit_choices(mixture: Mixture, graph: Graph, logits: Columns, bias: Columns | None) -> Columns:
    return [_choices(graph, mixture, _scores(graph, mixture, logits), bias)]


def _emit_weights(
    mixture: Mixture, graph: Graph, logits: Columns, choices: Columns, scales: Columns | None
) -> Columns:
    weights = _weights(graph, mixture, _scores(graph, mixture, logits), choices[0], scales)
    return [graph.flat(weights)]


def _emit(
    mixture: Mixture,
    graph: Graph,
    x: Columns,
    logits: Columns,
    gate_up: Columns,
    down: Columns,
    choice_bias: Columns | None,
    scales: Columns | None,
    gate_up_bias: Columns | None,
    down_bias: Columns | None,
) -> Columns:
    scores = _scores(graph, mixture, logits)
    choices = _choices(graph, mixture, scores, choice_bias)
    weights = _weights(graph, mixture, scores, choices, scales)
    graph.compute(weights)  # GPUs fuse the routing's operations if nothing comes between them

    def product(stack: Columns, inputs: Tensor, bias: Columns | None) -> Tensor:
        y = graph.matmul(stack[0], inputs, choices)
        return graph.op("add_id", y, bias[0], choices) if bias else y

    joined = graph.whole(x)
    width, rows, _, _ = shape(joined)
    both = product(gate_up, graph.reshape(joined, width, 1, rows), gate_up_bias)
    gated = activated(graph, [both], mixture.gelu, mixture.clamp)
    return [_mixed(graph, product(down, gated, down_bias), weights)]


def _scores(graph: Graph, mixture: Mixture, logits: Columns) -> Tensor:
    return graph.op("sigmoid" if mixture.sigmoid else "soft_max", graph.whole(logits))


def _choices(graph: Graph, mixture: Mixture, scores: Tensor, bias: Columns | None) -> Tensor:
    """Returns [chosen, rows]."""
    merits = graph.add(scores, bias[0]) if bias else scores
    if mixture.chosen_groups < mixture.groups:
        merits = _within_best_groups(graph, mixture, merits)
    return graph.op("argsort_top_k", merits, mixture.chosen)


def _within_best_groups(graph: Graph, mixture: Mixture, merits: Tensor) -> Tensor:
    rows = shape(merits)[1]
    size = mixture.experts // mixture.groups
    grouped = graph.reshape(merits, size, mixture.groups, rows)
    singly = graph.reshape(merits, 1, size, mixture.groups, rows)
    best_two = graph.op("get_rows", singly, graph.op("argsort_top_k", grouped, 2))
    sums = graph.op("sum_rows", graph.reshape(best_two, 2, mixture.groups, rows))
    best = graph.op("argsort_top_k", graph.reshape(sums, mixture.groups, rows), mixture.chosen_groups)
    kept = graph.op(
        "set_rows", graph.op("fill", grouped, RULED_OUT), graph.op("get_rows", grouped, best), best
    )
    return graph.reshape(kept, mixture.experts, rows)


def _weights(
    graph: Graph, mixture: Mixture, scores: Tensor, choices: Tensor, scales: Columns | None
) -> Tensor:
    """Returns [1, chosen, rows]."""
    rows = shape(scores)[1]
    weights = graph.op("get_rows", graph.reshape(scores, 1, mixture.experts, rows), choices)
    if mixture.normalize:
        flat = graph.reshape(weights, mixture.chosen, rows)
        total = graph.op("clamp", graph.op("sum_rows", flat), LEAST_SUM, np.inf)
        weights = graph.reshape(graph.op("div", flat, total), 1, mixture.chosen, rows)
    if scales:
        listed = graph.reshape(choices, mixture.chosen * rows)
        own = graph.op("get_rows", graph.reshape(scales[0], 1, mixture.experts), listed)
        weights = graph.mul(weights, graph.reshape(own, 1, mixture.chosen, rows))
    return weights


def _mixed(graph: Graph, outputs: Tensor, weights: Tensor) -> Tensor:
    """Sums [width, chosen, rows] over the experts."""
    weighted = graph.mul(outputs, weights)
    width, chosen, rows, _ = shape(weighted)
    _, expert, row, _ = strides(weighted)
    each = [graph.view(weighted, (width, rows), (row,), index * expert) for index in range(chosen)]
    for view in each:  # GPUs fuse a run of additions if no view comes between them
        graph.compute(view)
    total = each[0]
    for view in each[1:]:
        total = graph.add(total, view)
    return total
