"""Puts matrices on a device, in GGUF's own blocks."""

import gguf
import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.device import Allocation, GgmlDevice, TensorType
from engines.backends.ggml.graph import Graph
from engines.backends.ggml.library import F32, I32, fields
from engines.backends.layout import Layout
from engines.backends.ops import Floats
from engines.formats.ggml import GGML_FORMATS
from engines.formats.matrix import GROUP, PANEL, Matrix
from engines.formats.to_ggml import to_ggml
from engines.precision import Format, Precision

LAYOUT = Layout("ggml-1", lambda matrix: to_ggml(matrix).view(len(matrix.blocks), -1), has_gguf_rows=True)

KINDS: dict[Format, int] = {
    form: int(gguf.GGMLQuantizationType[name])
    for name, form in {**GGML_FORMATS, "F32": Precision.F32, "BF16": Precision.BF16}.items()
}


def load_matrix(device: GgmlDevice, matrix: Matrix) -> Allocation:
    kind = TensorType(KINDS[matrix.precision], (_stored_inputs(matrix), matrix.outputs))
    return device.load([(kind, _rows(matrix)[: matrix.outputs])], _fastest_buffer(device, kind))


def load_stack(device: GgmlDevice, matrix: Matrix, count: int, outputs: int, routed: bool) -> Allocation:
    """Loads `count` matrices as one tensor, without the padding between them. `routed` ones are experts."""
    kind = TensorType(KINDS[matrix.precision], (_stored_inputs(matrix), outputs, count))
    rows = _rows(matrix)
    stack = rows.reshape(count, -1, rows.shape[1])[:, :outputs]
    return device.load([(kind, stack)], _fastest_buffer(device, kind) if routed else 0)


def load_floats(device: GgmlDevice, *arrays: Floats) -> Allocation:
    return device.load([(TensorType(F32, array.shape[::-1]), array) for array in arrays])


def can_multiply(device: GgmlDevice, form: Format) -> bool:
    graph = Graph(device)
    return device.supports(graph.matmul(graph.new(KINDS[form], 256, 32), graph.new(F32, 256, 1)))


def _rows(matrix: Matrix) -> NDArray[np.uint8]:
    rows: NDArray[np.uint8] = LAYOUT.of(matrix).numpy().reshape(PANEL * len(matrix.blocks), -1)
    return rows


def _stored_inputs(matrix: Matrix) -> int:
    return matrix.inputs + -matrix.inputs % GROUP if matrix.precision.quantized else matrix.inputs


def _fastest_buffer(device: GgmlDevice, kind: TensorType) -> int:
    """Returns a kind of buffer that repacks such a matrix, or else 0.

    A device tells by the buffer that a product's matrix lies in, so this lends the matrix an empty one.
    """
    for buffer_type in device.repacking_types:
        graph = Graph(device)
        matrix = graph.new(kind.kind, *kind.sizes)
        experts = graph.new(I32, 1, 1) if len(kind.sizes) == 3 else None
        product = graph.matmul(matrix, graph.new(F32, kind.sizes[0]), experts)
        empty = device.ggml.backend_buft_alloc_buffer(buffer_type, 0)
        fields(matrix).buffer = empty
        supported = device.supports(product)
        device.ggml.backend_buffer_free(empty)
        if supported:
            return buffer_type
    return 0
