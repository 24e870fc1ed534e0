"""Matrices on the device, and products with them."""

from typing import Any

import mlx.core as mx
import numpy as np

from engines.backends.mlx.arithmetic import Arithmetic
from engines.backends.mlx.layout import LAYOUT
from engines.backends.mlx.sizes import AFFINE_BITS, group_bytes
from engines.formats.matrix import GROUP, PANEL, Matrix
from engines.precision import Format, GgufType, Precision


class LoadedMatrix:
    """A matrix, or a stack of `count` that have `outputs` rows each. It keeps the rows that pad a panel."""

    def __init__(self, matrix: Matrix, arithmetic: Arithmetic, count: int = 0, outputs: int = 0) -> None:
        form = matrix.precision
        self._arithmetic = arithmetic
        self._quantized = form.quantized
        self._outputs = outputs or matrix.outputs
        self._padding = -matrix.inputs % GROUP
        self._weights, *numbers = _load(matrix, (count,) if count else ())
        self._quantization = _quantization(form, numbers)

    def __call__(self, x: mx.array, add: mx.array | None = None, /) -> mx.array:
        """Returns x @ matrix.T + add. A stack takes [count, rows, inputs]."""
        return self._apply(x, add, None, False)

    def gathered(self, x: mx.array, choices: mx.array, in_order: bool) -> mx.array:
        """Multiplies [..., 1, inputs] by the stack's matrices that `choices` name. `in_order` says they are sorted."""
        return self._apply(x, None, choices, in_order)

    def _apply(self, x: mx.array, add: mx.array | None, choices: mx.array | None, in_order: bool) -> mx.array:
        if self._padding:
            x = mx.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, self._padding)])
        half = self._arithmetic.half
        if half and self._quantized:
            # The scales are f16, so the product's input and output are too. Each row is first brought to a
            # largest value of 1, so that neither can overflow.
            elementwise = self._arithmetic.elementwise
            peaks = mx.abs(x).max(axis=-1, keepdims=True)
            y = self._product(elementwise.shrink(x, peaks), choices, in_order)
            return elementwise.grow(y, peaks) if add is None else elementwise.grow_and_add(y, peaks, add)
        if half:
            x = x.astype(self._weights.dtype)
        y = self._product(x, choices, in_order).astype(mx.float32)
        return y if add is None else y + add

    def _product(self, x: mx.array, choices: mx.array | None, in_order: bool) -> mx.array:
        weights = self._weights
        if self._quantized and choices is None:
            y = mx.quantized_matmul(x, weights, **self._quantization)
        elif self._quantized:
            y = mx.gather_qmm(x, weights, rhs_indices=choices, sorted_indices=in_order, **self._quantization)
        elif choices is None:
            y = x @ weights.swapaxes(-1, -2)
        else:
            y = mx.gather_mm(x, weights.swapaxes(-1, -2), rhs_indices=choices, sorted_indices=in_order)
        return y if y.shape[-1] == self._outputs else y[..., : self._outputs]


def _load(matrix: Matrix, stack: tuple[int, ...]) -> list[mx.array]:
    """Copies each of the layout's arrays to the device, as [*stack, rows, a row's values]."""
    form = matrix.precision
    panels = LAYOUT.of(matrix).numpy()
    groups = -(-matrix.inputs // GROUP)
    arrays = []
    start = 0
    for size, dtype in zip(group_bytes(form), _dtypes(form), strict=True):
        end = start + PANEL * groups * size
        array = mx.array(panels[:, start:end].view(dtype))
        if form is Precision.BF16:
            array = array.view(mx.bfloat16)
        arrays.append(array.reshape(*stack, -1, array.shape[1] // PANEL))
        start = end
    mx.eval(arrays)
    return arrays


def _quantization(form: Format, numbers: list[mx.array]) -> dict[str, Any]:
    """Returns the arguments that tell MLX how to read a format's levels."""
    if form is GgufType.MXFP4:
        return {"mode": "mxfp4", "scales": numbers[0]}
    if form in AFFINE_BITS:
        return {"scales": numbers[0], "biases": numbers[1], "group_size": GROUP, "bits": AFFINE_BITS[form]}
    return {}


def _dtypes(form: Format) -> list[type[np.generic]]:
    if form is Precision.F32:
        return [np.float32]
    if form is Precision.BF16:
        return [np.uint16]  # numpy has no bf16
    if form is GgufType.MXFP4:
        return [np.uint32, np.uint8]
    return [np.uint32, np.float16, np.float16]
