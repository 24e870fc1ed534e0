"""The stored layout of a weight matrix: blocks of 32 outputs by 32 inputs (see docs/kernels.md)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engines.precision import Format, KQuant, Precision

PANEL = 32
GROUP = 32
SUPER_GROUPS = 8  # groups under one header, in the K formats
SCALE_BYTES = 2 * PANEL
BITS: dict[Format, int] = {
    Precision.F32: 32,
    Precision.BF16: 16,
    Precision.Q8: 8,
    Precision.Q4: 4,
    KQuant.Q4_K: 4,
    KQuant.Q5_K: 5,
    KQuant.Q6_K: 6,
}
DENSE_DTYPES: dict[Format, torch.dtype] = {Precision.F32: torch.float32, Precision.BF16: torch.bfloat16}
_BIASES: dict[Format, int] = {Precision.Q4: 8, KQuant.Q6_K: 32}  # added to a level to store it unsigned


def _header_bytes(form: Format) -> int:
    if not isinstance(form, KQuant):
        return 0
    return SCALE_BYTES if form is KQuant.Q6_K else 2 * SCALE_BYTES


def blocks_shape(form: Format, outputs: int, inputs: int) -> tuple[int, int, int]:
    """Returns [panels, blocks, bytes]. In a K format, a header and the blocks under it count as one."""
    groups = SUPER_GROUPS if isinstance(form, KQuant) else 1
    block = PANEL * GROUP * BITS[form] // 8
    if form.quantized:
        block += SCALE_BYTES
    return -(-outputs // PANEL), -(-inputs // (groups * GROUP)), _header_bytes(form) + groups * block


def dense_blocks(precision: Precision, weights: Tensor) -> Tensor:
    """Makes blocks from [panels * PANEL, groups * GROUP]."""
    tiled: Tensor = weights.to(DENSE_DTYPES[precision]).unflatten(1, (-1, GROUP)).unflatten(0, (-1, PANEL))
    return tiled.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)


def _by_panel(values: Tensor) -> Tensor:
    """[panels * PANEL, blocks, sets, n] -> the bytes of [panels, blocks, sets, PANEL, n]"""
    tiled: Tensor = values.unflatten(0, (-1, PANEL))
    return tiled.permute(0, 2, 3, 1, 4).contiguous().flatten(2).view(torch.uint8)


def quantized_blocks(form: Format, levels: Tensor, scales: Tensor, headers: Tensor | None = None) -> Tensor:
    """Makes blocks from int8 `levels` [rows, groups, GROUP], in whole panels, and f16 `scales` [rows, groups].

    A K format has int8 `scales` [rows, groups, 2], and f16 `headers` [rows, groups / 8, 1 or 2].
    """
    quads = (levels + _BIASES.get(form, 0)).view(torch.uint8).unflatten(2, (8, 4))
    if form is not Precision.Q8:
        planes = [quads[:, :, ::2] & 15 | quads[:, :, 1::2] << 4]
        upper = BITS[form] - 4
        if upper:
            shifts = torch.arange(0, 8, upper, dtype=torch.uint8)[:, None]
            planes.append(((quads >> 4).unflatten(2, (upper, -1)) << shifts).sum(dim=3, dtype=torch.uint8))
        quads = torch.cat(planes, dim=2)
    blocks = torch.cat([_by_panel(scales.reshape(*levels.shape[:2], -1, 1)), _by_panel(quads)], dim=2)
    if headers is None:
        return blocks
    return torch.cat([_by_panel(headers[..., None]), blocks.view(len(blocks), headers.shape[1], -1)], dim=2)


@dataclass(frozen=True, eq=False)
class Matrix:
    precision: Format
    outputs: int
    inputs: int
    blocks: Tensor  # uint8, of `blocks_shape`, padded with zero weights

    def __post_init__(self) -> None:
        expected = blocks_shape(self.precision, self.outputs, self.inputs)
        if (
            self.blocks.shape != expected
            or self.blocks.dtype != torch.uint8
            or not self.blocks.is_contiguous()
        ):
            raise ValueError(f"expected blocks of shape {expected}, not {tuple(self.blocks.shape)}")
        if isinstance(self.precision, KQuant) and self.inputs % (SUPER_GROUPS * GROUP):
            raise ValueError(f"{self.precision} can't hold rows of {self.inputs}")

    def unstack(self, count: int, outputs: int) -> list["Matrix"]:
        """Returns views of the matrices that were stacked in this one, each from the start of a panel."""
        return [
            Matrix(self.precision, outputs, self.inputs, b) for b in self.blocks.unflatten(0, (count, -1))
        ]

    def levels(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns those rows of a quantized matrix, as level * scale - minimum.

        Levels are int8 [rows, groups, GROUP], or half that wide for Q6_K. The others are f32 [rows, groups].
        """
        form = self.precision
        panels = rows // PANEL
        within = rows % PANEL

        def own(data: Tensor, dtype: torch.dtype, width: int) -> Tensor:
            """[panels, ..., bytes of [sets, PANEL, width]] -> [rows, ..., sets, width]"""
            picked: Tensor = data.view(dtype).unflatten(-1, (-1, PANEL, width))[panels, ..., within, :]
            return picked

        header = _header_bytes(form)
        blocks = self.blocks[:, :, header:].unflatten(2, (SUPER_GROUPS if header else 1, -1))
        quads = own(blocks[..., SCALE_BYTES:], torch.uint8, 4).flatten(1, 2)  # [rows, groups, sets, 4]
        if form is not Precision.Q8:
            low = torch.stack([quads[:, :, :4] & 15, quads[:, :, :4] >> 4], dim=3).flatten(2, 3)
            upper = BITS[form] - 4
            if upper:
                shifts = torch.arange(0, 8, upper, dtype=torch.uint8, device=quads.device)[:, None]
                low |= (quads[:, :, 4:, None] >> shifts & (1 << upper) - 1).flatten(2, 3) << 4
            quads = low
        levels = quads.flatten(2).view(torch.int8) - _BIASES.get(form, 0)
        if not header:
            return levels, own(blocks[..., :SCALE_BYTES], torch.float16, 1).flatten(1).float(), None
        common = own(self.blocks[:, :, None, :header], torch.float16, 1).float()
        both = (common * own(blocks[..., :SCALE_BYTES], torch.int8, 1)).view(len(rows), -1, 2)
        if form is KQuant.Q6_K:
            return levels.view(len(rows), -1, GROUP // 2), both.flatten(1), None
        return levels, both[:, :, 0], both[:, :, 1]

    def rows(self, rows: Tensor) -> Tensor:
        """Returns those rows' values, as f32 [rows, inputs]."""
        if self.precision.quantized:
            levels, scales, minimums = self.levels(rows)
            values = levels * scales[:, :, None]
            if minimums is not None:
                values -= minimums[:, :, None]
        else:
            tiled = self.blocks.view(DENSE_DTYPES[self.precision]).unflatten(2, (GROUP, PANEL))
            values = tiled[rows // PANEL, :, :, rows % PANEL].float()
        return values.flatten(1)[:, : self.inputs]

    def slices(self, weights: int = 1 << 22) -> list[Tensor]:
        """Returns all row numbers, in whole panels and about that many weights at a time."""
        step = max(1, weights // self.inputs // PANEL) * PANEL
        return list(torch.arange(self.outputs, device=self.blocks.device).split(step))
