"""Quantized matrices on torch's packed 4-bit matmul, which takes w = (nibble - 8) * scale + zero.

torch's 8-bit matmul has one scale a row, too coarse for our groups. So wider levels are held as
two planes of nibbles, and are kept: level = 16 * (high - 8) + (low - 8) + 8.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from engines.backends.quantize import to_blocks
from engines.backends.torch.nibbles import BAND, pack, unpack
from engines.backends.torch.ops import plus
from engines.formats.layouts import fits_nibbles, has_whole_groups
from engines.formats.matrix import GROUP, Matrix
from engines.precision import Precision

# The packed matmul is made for a few rows, and above these counts it pays to unpack for a dense one. The CPU's was
# measured. The GPUs' are estimates, from their ratios of arithmetic to memory bandwidth.
PACKED_ROWS = {"cuda": 128, "mps": 32, "cpu": 256}
DENSE_WEIGHTS = 1 << 23  # that are unpacked at a time

Plane = tuple[Tensor, Tensor]  # packed nibbles, and [groups, outputs, 2] of scales and zeros


def _planes(matrix: Matrix, rows: Tensor, device: torch.device, dtype: torch.dtype) -> list[Plane]:
    if not has_whole_groups(matrix.precision):  # the kernel takes neither groups of 16 nor a grid
        matrix = Matrix(Precision.Q8, len(rows), matrix.inputs, to_blocks(Precision.Q8, matrix.rows(rows)))
        rows = torch.arange(len(rows))
    stored, exact, minimums = matrix.levels(rows)
    padding = (0, 0, 0, -len(rows) % 32)
    levels = pad(stored.flatten(1), padding).short()
    scales = pad(exact, padding).T.to(dtype)
    floors = torch.zeros_like(scales) if minimums is None else -pad(minimums, padding).T
    if matrix.precision is Precision.Q4:
        planes = [(levels + 8, scales, floors)]
    else:
        planes = [(levels & 15, scales, 8 * scales + floors)]
        if not fits_nibbles(matrix.precision):
            planes.append(((levels >> 4) + 8, 16 * scales, torch.zeros_like(scales)))
    return [
        (
            pack(nibbles.to(torch.uint8), device),
            torch.stack([scale, zero.to(dtype)], dim=2).contiguous().to(device),
        )
        for nibbles, scale, zero in planes
    ]


def check_device(device: torch.device) -> None:
    """Raises RuntimeError on NVIDIA's GPUs before Ampere, for which torch compiles no packed matmul.

    It would launch the kernel all the same, and report the failure from some later operation.
    """
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError("it needs compute capability 8.0")


class PackedLinear:
    """A `Linear` that holds only the packed weights."""

    def __init__(self, matrix: Matrix, device: torch.device, dtype: torch.dtype) -> None:
        check_device(device)
        on_cpu = device.type == "cpu"
        self._multiply = torch._weight_int4pack_mm_for_cpu if on_cpu else torch._weight_int4pack_mm
        self._dense_dtype = torch.float32 if on_cpu else dtype  # most CPUs only emulate bf16
        self.unpacks = True  # many rows take the dense product
        self._packed_rows = PACKED_ROWS[device.type]
        # A packed tensor can't be joined to another, and packing takes several times its size on the host.
        self._slices = [_planes(matrix, rows, device, dtype) for rows in matrix.slices(1 << 25)]
        self._outputs = matrix.outputs
        self._extra_inputs = -matrix.inputs % GROUP

    def __call__(self, x: Tensor, add: Tensor | None = None, /) -> Tensor:
        is_many = self.unpacks and len(x) > self._packed_rows
        return plus(self.dense(x) if is_many else self.packed(x), add)

    def packed(self, x: Tensor) -> Tensor:
        x = self._padded(x)
        ys = []
        for planes in self._slices:
            first, *second = (self._multiply(x, nibbles, GROUP, scales) for nibbles, scales in planes)
            ys.append(first + second[0] if second else first)
        return self._joined(ys)

    def dense(self, x: Tensor) -> Tensor:
        wide = self._padded(x).to(self._dense_dtype)
        ys = []
        for planes in self._slices:
            for rows in _runs_of_bands(planes[0][1].shape[1], wide.shape[1]):
                first, *second = (_weights(plane, rows, wide.dtype) for plane in planes)
                ys.append(linear(wide, first.add_(second[0]) if second else first))
        return self._joined(ys).to(x.dtype)

    def _padded(self, x: Tensor) -> Tensor:
        return pad(x, (0, self._extra_inputs)) if self._extra_inputs else x.contiguous()

    def _joined(self, ys: list[Tensor]) -> Tensor:
        return (torch.cat(ys, dim=1) if len(ys) > 1 else ys[0])[:, : self._outputs]


def _runs_of_bands(outputs: int, inputs: int) -> Iterator[range]:
    whole = outputs - outputs % BAND
    step = max(1, DENSE_WEIGHTS // inputs // BAND) * BAND
    for first in range(0, whole, step):
        yield range(first, min(first + step, whole))
    if whole < outputs:
        yield range(whole, outputs)


def _weights(plane: Plane, rows: range, dtype: torch.dtype) -> Tensor:
    nibbles, numbers = plane
    own = numbers[:, rows.start : rows.stop].transpose(0, 1).to(dtype)
    levels = unpack(nibbles, rows, len(numbers) * GROUP).view(torch.int8).sub_(8).view(len(rows), -1, GROUP)
    return levels.to(dtype).mul_(own[..., :1]).add_(own[..., 1:]).flatten(1)
