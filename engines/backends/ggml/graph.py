"""Builds one of ggml's graphs. Activations are f32 tensors of [width, rows], in ggml's order of dimensions."""

import functools
import weakref
from collections.abc import Sequence

from engines.backends.ggml.device import GgmlDevice
from engines.backends.ggml.library import (
    F16,
    F32,
    PREC_BF16,
    PREC_F32,
    InitParams,
    Tensor,
    fields,
    shape,
    strides,
)

CONTEXT_TENSORS = 2048

# A value's columns, in one tensor or in several side by side. Most operations need only some of a fused
# projection's columns, so these are joined only for one that needs all.
Columns = Sequence[Tensor]


class Graph:
    """It holds descriptions of tensors, and none of their data."""

    def __init__(self, device: GgmlDevice) -> None:
        self.device = device
        self.ggml = device.ggml
        self.tensors: list[Tensor] = []
        self._contexts: list[int] = []
        self._roots: list[Tensor] = []
        self._written: dict[Tensor, Tensor] = {}
        weakref.finalize(self, _free_contexts, device, self._contexts).atexit = False

    def op(self, name: str, *arguments: float | None) -> Tensor:
        """Adds the operation `ggml_<name>`."""
        if not len(self.tensors) % (CONTEXT_TENSORS // 2):  # an operation makes at most two
            self._new_context(CONTEXT_TENSORS * self.ggml.tensor_overhead())
        tensor: Tensor = getattr(self.ggml, name)(self._contexts[-1], *arguments)
        self.tensors.append(tensor)
        return tensor

    def new(self, kind: int, *sizes: int) -> Tensor:
        return self.op("new_tensor_4d", kind, *(*sizes, 1, 1, 1)[:4])

    def compute(self, tensor: Tensor) -> None:
        """Has the tensor computed, after those that were named before it."""
        self._roots.append(tensor)

    def finish(self) -> tuple[int, int]:
        """Returns the `ggml_cgraph`, and a bound on its tensors, with the resident ones."""
        size = 2 * len(self.tensors) + 16
        self._new_context(self.ggml.graph_overhead_custom(size, False))
        graph: int = self.ggml.new_graph_custom(self._contexts[-1], size, False)
        for root in self._roots:
            self.ggml.build_forward_expand(graph, root)
        return graph, size

    def _new_context(self, size: int) -> None:
        self._contexts.append(self.ggml.init(InitParams(size, None, True)))

    # Views.

    def view(self, x: Tensor, sizes: Sequence[int], steps: Sequence[int], offset: int = 0) -> Tensor:
        """`steps` are the strides of all dimensions but the first. They and the offset are in bytes."""
        all_sizes = (*sizes, 1, 1, 1)[:4]
        all_steps = [*steps] or [self.ggml.row_size(fields(x).type, sizes[0])]
        while len(all_steps) < 3:
            all_steps.append(all_steps[-1] * all_sizes[len(all_steps)])
        view = self.op("view_4d", x, *all_sizes, *all_steps, offset)
        # Many of Vulkan's shaders can't start at just any address.
        return self.op("cont", view) if offset % self.device.alignment else view

    def slice(self, x: Tensor, axis: int, start: int, count: int) -> Tensor:
        sizes = shape(x)
        if count == sizes[axis]:
            return x
        steps = strides(x)
        sizes[axis] = count
        return self.view(x, sizes, steps[1:], start * steps[axis])

    def contiguous(self, x: Tensor) -> Tensor:
        return x if self.ggml.is_contiguous(x) else self.op("cont", x)

    def reshape(self, x: Tensor, *sizes: int) -> Tensor:
        all_sizes = [*sizes, 1, 1, 1][:4]
        return x if all_sizes == shape(x) else self.op("reshape_4d", self.contiguous(x), *all_sizes)

    def swap_middle(self, x: Tensor) -> Tensor:
        """Swaps dimensions 1 and 2."""
        return self.op("permute", x, 0, 2, 1, 3)

    def heads(self, x: Tensor, dim: int) -> Tensor:
        """Views [heads * dim, rows] as [dim, heads, rows]."""
        width, rows, _, _ = shape(x)
        if self.ggml.is_contiguous(x):
            return self.reshape(x, dim, width // dim, rows)
        return self.view(x, (dim, width // dim, rows), (4 * dim, strides(x)[1]))

    def flat(self, x: Tensor) -> Tensor:
        """Makes [heads * dim, rows] of [dim, heads, ...]."""
        dim, heads, rows, sequences = shape(x)
        return self.reshape(x, dim * heads, rows * sequences)

    def retyped(self, x: Tensor, kind: int, width: int) -> Tensor:
        """Views a contiguous tensor's bytes as rows of another type. ggml has no function for this."""
        view = self.op("view_4d", x, *shape(x), *strides(x)[1:], 0)
        described = fields(view)
        described.nb[0] = strides(self.new(kind, width))[0]
        described.ne[0] = width
        described.type = kind
        return view

    # Columns.

    def between(self, value: Columns, start: int, stop: int | None = None) -> list[Tensor]:
        """Returns views of some of a value's columns."""
        total = width_of(value)
        end = total if stop is None else stop
        if end > total:
            raise ValueError(f"expected at least {end} columns, not {total}")
        pieces = []
        first = 0
        for piece in value:
            width = shape(piece)[0]
            low = max(start - first, 0)
            high = min(end - first, width)
            if low < high:
                pieces.append(self.slice(piece, 0, low, high - low))
            first += width
        return pieces

    def columns(self, value: Columns, start: int, stop: int) -> Tensor:
        """Returns one tensor, whose rows may have gaps between them."""
        return self.concat(self.between(value, start, stop), axis=0)

    def whole(self, value: Columns) -> Tensor:
        """Returns one contiguous tensor."""
        return self.contiguous(self.concat(value, axis=0))

    # Operations whose shapes are checked here, since ggml would abort.

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if len({(*shape(x)[:axis], *shape(x)[axis + 1 :]) for x in tensors}) > 1:
            raise ValueError(f"can't join values of shapes {[shape(x) for x in tensors]}")
        return functools.reduce(lambda a, b: self.op("concat", a, b, axis), tensors)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self.op("add", x, _broadcasting(y, x))

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return self.op("mul", x, _broadcasting(y, x))

    def matmul(self, matrix: Tensor, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Rules out sums in f16, which some GPUs would choose, and which overflow in models such as GLM."""
        inputs = shape(matrix)[0]
        if not 0 <= inputs - shape(x)[0] < 32:
            raise ValueError(f"expected {inputs} columns, not {shape(x)[0]}")
        x = self.padded(x, inputs)  # a quantized row ends with a whole group
        y = self.op("mul_mat", matrix, x) if experts is None else self.op("mul_mat_id", matrix, x, experts)
        # To ask for f32 would have CUDA convert all of a bf16 matrix for each prompt.
        self.ggml.prec_set_acc(y, PREC_F32 if fields(matrix).type in (F32, F16) else PREC_BF16)
        return y

    def padded(self, x: Tensor, width: int, left: bool = False) -> Tensor:
        """Adds zeros to each row."""
        extra = width - shape(x)[0]
        if not extra:
            return x
        sides = (extra, 0) if left else (0, extra)
        return self.op("pad_ext", self.contiguous(x), *sides, 0, 0, 0, 0, 0, 0)

    # State.

    def set_rows(self, state: Tensor, rows: Tensor, indices: Tensor) -> None:
        self._written[state] = self.op("set_rows", self.latest(state), rows, indices)
        self.compute(self._written[state])

    def latest(self, state: Tensor) -> Tensor:
        """Returns a view of resident state that depends on the writes so far, so that no device reorders them."""
        return self._written.get(state, state)


def width_of(value: Columns) -> int:
    return sum(shape(piece)[0] for piece in value)


def _broadcasting(y: Tensor, x: Tensor) -> Tensor:
    if any(size not in (1, full) for size, full in zip(shape(y), shape(x), strict=True)):
        raise ValueError(f"expected a value of shape {shape(x)}, not {shape(y)}")
    return y


def _free_contexts(device: GgmlDevice, contexts: list[int]) -> None:
    for context in contexts:
        device.ggml.free(context)
