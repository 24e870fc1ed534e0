"""Quantized matrices on torch's packed 4-bit matmul, which takes w = (nibble - 8) * scale + zero.

torch's 8-bit matmul has one scale a row, too coarse for our groups. So wider levels are held as
two planes of nibbles, and are kept: level = 16 * (high - 8) + (low - 8) + 8.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.backends.ops import Linear
from engines.backends.quantize import to_blocks
from engines.backends.torch.ops import plus
from engines.formats.layouts import fits_nibbles, has_whole_groups
from engines.formats.matrix import GROUP, Matrix
from engines.precision import Precision

INNER_K_TILES = 2  # the kernel then takes inputs in multiples of 32


def _pack(nibbles: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), INNER_K_TILES)
    return torch._convert_weight_to_int4pack(
        (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(device), INNER_K_TILES
    )


def _planes(
    matrix: Matrix, rows: Tensor, device: torch.device, dtype: torch.dtype
) -> list[tuple[Tensor, Tensor]]:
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
            _pack(nibbles.to(torch.uint8), device),
            torch.stack([scale, zero.to(dtype)], dim=2).contiguous().to(device),
        )
        for nibbles, scale, zero in planes
    ]


def packed_linear(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Linear[Tensor]:
    multiply = torch._weight_int4pack_mm_for_cpu if device.type == "cpu" else torch._weight_int4pack_mm
    # A packed tensor can't be joined to another, and packing takes several times its size on the host.
    slices = [_planes(matrix, rows, device, dtype) for rows in matrix.slices(1 << 25)]
    outputs = matrix.outputs
    extra = -matrix.inputs % GROUP

    def product(x: Tensor, planes: list[tuple[Tensor, Tensor]]) -> Tensor:
        first, *second = (multiply(x, nibbles, GROUP, scales) for nibbles, scales in planes)
        return first + second[0] if second else first

    def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
        x = pad(x, (0, extra)) if extra else x.contiguous()
        ys = [product(x, planes) for planes in slices]
        return plus((torch.cat(ys, dim=1) if len(ys) > 1 else ys[0])[:, :outputs], add)

    return linear
