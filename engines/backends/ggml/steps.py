"""The emitters of the simple operations. `Ops` says what each computes."""

import math

from engines.backends.ggml.graph import Columns, Graph, width_of
from engines.backends.ggml.library import Tensor, shape
from engines.backends.ops import Clamp


def linear(graph: Graph, matrix: Columns, x: Columns, added: Columns | None) -> Columns:
    y = graph.matmul(matrix[0], graph.whole(x))
    return [y if added is None else graph.add(y, graph.whole(added))]


def head_linear(inputs: int, graph: Graph, stack: Columns, x: Columns) -> Columns:
    by_head = graph.contiguous(graph.swap_middle(graph.heads(graph.whole(x), inputs)))
    return [graph.flat(graph.swap_middle(graph.matmul(stack[0], by_head)))]


def column_run(start: int, stop: int, graph: Graph, x: Columns) -> Columns:
    return graph.between(x, start, stop)


def column_blocks(size: int, stop: int, graph: Graph, indices: Columns, x: Columns) -> Columns:
    """Gathers blocks of `size` columns, which lie before `stop`. ggml gathers only rows, so each becomes one."""
    blocks = graph.swap_middle(graph.heads(graph.columns(x, 0, stop), size))
    _, rows, count, _ = shape(blocks)
    picked = graph.op("get_rows", graph.reshape(blocks, size * rows, count), indices[0])
    return [graph.flat(graph.swap_middle(graph.reshape(picked, size, rows, shape(picked)[1])))]


def rms_norm(epsilon: float, graph: Graph, weight: Columns, x: Columns) -> Columns:
    return [graph.mul(graph.op("rms_norm", graph.whole(x), epsilon), weight[0])]


def head_norms(epsilon: float, graph: Graph, weights: Columns, x: Columns) -> Columns:
    dim, count, _, _ = shape(weights[0])
    heads = graph.heads(graph.columns(x, 0, count * dim), dim)
    normed = graph.mul(graph.op("rms_norm", heads, epsilon), weights[0])
    return [graph.flat(normed), *graph.between(x, count * dim)]


def add(graph: Graph, x: Columns, y: Columns) -> Columns:
    return [graph.add(graph.whole(x), graph.whole(y))]


def scale(factor: float, graph: Graph, x: Columns) -> Columns:
    return [graph.op("scale", graph.whole(x), factor)]


def take_rows(graph: Graph, x: Columns, rows: Columns) -> Columns:
    return [graph.op("get_rows", graph.whole(x), rows[0])]


def concat_rows(graph: Graph, *values: Columns) -> Columns:
    return [graph.concat([graph.whole(value) for value in values], axis=1)]


def concat_columns(graph: Graph, *values: Columns) -> Columns:
    return [piece for value in values for piece in value]


def gate(gelu: bool, clamp: Clamp | None, graph: Graph, gate_up: Columns) -> Columns:
    return [activated(graph, gate_up, gelu, clamp)]


def activated(graph: Graph, gate_up: Columns, gelu: bool, clamp: Clamp | None) -> Tensor:
    half = width_of(gate_up) // 2
    halves = [graph.columns(gate_up, 0, half), graph.columns(gate_up, half, 2 * half)]
    if clamp:
        return graph.op("swiglu_oai", *halves, clamp.alpha, clamp.limit)
    if gelu and graph.device.name == "cpu":  # its kernel looks GELU up in a table of f16
        return graph.mul(_gelu(graph, graph.contiguous(halves[0])), halves[1])
    return graph.op("geglu_split" if gelu else "swiglu_split", *halves)


def _gelu(graph: Graph, x: Tensor) -> Tensor:
    inner = graph.add(graph.op("scale", graph.mul(graph.mul(x, x), x), 0.044715), x)
    return graph.mul(graph.op("sigmoid", graph.op("scale", inner, math.sqrt(8 / math.pi))), x)


def sigmoid_gate(graph: Graph, x: Columns, gates: Columns) -> Columns:
    return [graph.mul(graph.whole(x), graph.op("sigmoid", graph.whole(gates)))]


def soft_cap(cap: float, graph: Graph, x: Columns) -> Columns:
    return [graph.op("scale", graph.op("tanh", graph.op("scale", graph.whole(x), 1 / cap)), cap)]
