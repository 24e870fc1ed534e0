"""Quantized matrices on torch's packed 4-bit matmul, which takes w = (nibble - 8) * scale + zero.

torch's 8-bit matmul has one scale a row, too coarse for q8's groups. So a q8 matrix is held as two
planes of nibbles, and keeps its levels: level = 16 * (high - 8) + (low - 8) + 8.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.kernels.matrix import GROUP, Matrix
from engines.kernels.ops import Linear
from engines.kernels.torch_ops import plus
from engines.precision import Precision

INNER_K_TILES = 2  # the kernel then takes inputs in multiples of 32


def packed_bytes(precision: Precision, outputs: int, inputs: int) -> int:
    """A plane has 16 bytes of nibbles, a 16-bit scale and a 16-bit zero for each group."""
    planes = 2 if precision is Precision.Q8 else 1
    return planes * (outputs + -outputs % 32) * -(-inputs // GROUP) * (GROUP // 2 + 4)


def _pack(nibbles: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), INNER_K_TILES)
    return torch._convert_weight_to_int4pack(
        (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(device), INNER_K_TILES
    )


def _planes(
    matrix: Matrix, rows: Tensor, device: torch.device, dtype: torch.dtype
) -> list[tuple[Tensor, Tensor]]:
    levels, stored_scales = matrix.levels(rows)
    extra = -len(rows) % 32
    levels = pad(levels.flatten(1), (0, 0, 0, extra)).short()
    scales = pad(stored_scales, (0, 0, 0, extra)).to(dtype).T
    none = torch.zeros_like(scales)
    if matrix.precision is Precision.Q4:
        planes = [(levels + 8, scales, none)]
    else:
        planes = [((levels + 128) >> 4, 16 * scales, none), ((levels + 128) & 15, scales, 8 * scales)]
    return [
        (_pack(nibbles.to(torch.uint8), device), torch.stack([scale, zero], dim=2).contiguous().to(device))
        for nibbles, scale, zero in planes
    ]


def packed_linear(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Linear:
    multiply = torch._weight_int4pack_mm_for_cpu if device.type == "cpu" else torch._weight_int4pack_mm
    # A packed tensor can't be joined to another, and packing takes several times its size on the host.
    slices = [_planes(matrix, rows, device, dtype) for rows in matrix.slices(1 << 25)]
    outputs, extra = matrix.outputs, -matrix.inputs % GROUP

    def product(x: Tensor, planes: list[tuple[Tensor, Tensor]]) -> Tensor:
        first, *second = (multiply(x, nibbles, GROUP, scales) for nibbles, scales in planes)
        return first + second[0] if second else first

    def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
        x = pad(x, (0, extra)) if extra else x.contiguous()
        ys = [product(x, planes) for planes in slices]
        return plus((torch.cat(ys, dim=1) if len(ys) > 1 else ys[0])[:, :outputs], add)

    return linear
