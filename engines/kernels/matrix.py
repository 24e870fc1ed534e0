"""The stored layout of a weight matrix: blocks of 32 outputs by 32 inputs (see docs/kernels.md)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engines.precision import Precision

PANEL = 32
GROUP = 32
SCALE_BYTES = 2 * PANEL
BLOCK_BYTES = {
    Precision.F32: 4 * PANEL * GROUP,
    Precision.BF16: 2 * PANEL * GROUP,
    Precision.Q8: SCALE_BYTES + PANEL * GROUP,
    Precision.Q4: SCALE_BYTES + PANEL * GROUP // 2,
}
DENSE_DTYPES = {Precision.F32: torch.float32, Precision.BF16: torch.bfloat16}


def blocks_shape(precision: Precision, outputs: int, inputs: int) -> tuple[int, int, int]:
    return -(-outputs // PANEL), -(-inputs // GROUP), BLOCK_BYTES[precision]


def dense_blocks(precision: Precision, weights: Tensor) -> Tensor:
    """From [panels * PANEL, groups * GROUP]."""
    tiled: Tensor = weights.to(DENSE_DTYPES[precision]).unflatten(1, (-1, GROUP)).unflatten(0, (-1, PANEL))
    return tiled.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)


def quantized_blocks(precision: Precision, levels: Tensor, scales: Tensor) -> Tensor:
    """From int8 levels [panels * PANEL, groups, GROUP] and their f16 scales [panels * PANEL, groups]."""
    if precision is Precision.Q4:
        nibbles = (levels + 8).view(torch.uint8).unflatten(2, (4, 2, 4))
        quads = nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4
    else:
        quads = levels.view(torch.uint8).unflatten(2, (8, 4))
    scale_bytes = scales.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous().view(torch.uint8)
    return torch.cat([scale_bytes, quads.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).flatten(2)], dim=2)


@dataclass(frozen=True, eq=False)
class Matrix:
    precision: Precision
    outputs: int
    inputs: int
    blocks: Tensor  # uint8 [panels, groups, block bytes], padded with zero weights

    def __post_init__(self) -> None:
        expected = blocks_shape(self.precision, self.outputs, self.inputs)
        if (
            self.blocks.shape != expected
            or self.blocks.dtype != torch.uint8
            or not self.blocks.is_contiguous()
        ):
            raise ValueError(f"expected blocks of shape {expected}, not {tuple(self.blocks.shape)}")

    def levels(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Those rows of a quantized matrix: int8 [rows, groups, GROUP] and f16 scales [rows, groups]."""
        panels, within = rows // PANEL, rows % PANEL
        scales = self.blocks[:, :, :SCALE_BYTES].view(torch.float16)[panels, :, within]
        quads = self.blocks[:, :, SCALE_BYTES:].unflatten(2, (-1, PANEL, 4))[panels, :, :, within]
        if self.precision is Precision.Q8:
            return quads.flatten(2).view(torch.int8), scales
        return torch.stack([quads & 15, quads >> 4], dim=3).flatten(2).view(torch.int8) - 8, scales

    def rows(self, rows: Tensor) -> Tensor:
        """Those rows' exact values, as f32 [rows, inputs]."""
        if self.precision.quantized:
            levels, scales = self.levels(rows)
            values = levels.float() * scales.float()[:, :, None]
        else:
            tiled = self.blocks.view(DENSE_DTYPES[self.precision]).unflatten(2, (GROUP, PANEL))
            values = tiled[rows // PANEL, :, :, rows % PANEL].float()
        return values.flatten(1)[:, : self.inputs]

    def slices(self, weights: int = 1 << 22) -> list[Tensor]:
        """All row numbers, in whole panels and about that many weights at a time."""
        step = max(1, weights // self.inputs // PANEL) * PANEL
        return list(torch.arange(self.outputs, device=self.blocks.device).split(step))
