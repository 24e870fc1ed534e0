"""The stored layout of a weight matrix: blocks of 32 outputs by 32 inputs (see docs/kernels.md)."""

import functools
from dataclasses import dataclass

import gguf.quants
import torch
from torch import Tensor

from engines.formats.layouts import (
    GRID_BYTES,
    GROUP,
    LAYOUTS,
    PANEL,
    Scales,
    groups_together,
    level_table,
)
from engines.precision import Format, Precision

__all__ = [
    "DENSE_DTYPES",
    "GROUP",
    "PANEL",
    "Matrix",
    "blocks_shape",
    "dense_blocks",
    "quantized_blocks",
    "unpack_quads",
]

DENSE_DTYPES: dict[Format, torch.dtype] = {Precision.F32: torch.float32, Precision.BF16: torch.bfloat16}
_POWERS_OF_TWO = torch.tensor([2.0 ** (byte - 128) for byte in range(256)], dtype=torch.float32, device="cpu")


def blocks_shape(form: Format, outputs: int, inputs: int) -> tuple[int, int, int]:
    """Returns [panels, blocks, bytes]. Where a format has super-groups, each counts as one block."""
    groups = groups_together(form)
    if form in DENSE_DTYPES:
        size = PANEL * GROUP * DENSE_DTYPES[form].itemsize
    elif form in GRID_BYTES:
        size = PANEL * GRID_BYTES[form]
    else:
        size = LAYOUTS[form].header_bytes + groups * LAYOUTS[form].block_bytes
    return -(-outputs // PANEL), -(-inputs // (groups * GROUP)), size


def dense_blocks(precision: Precision, weights: Tensor) -> Tensor:
    """Makes blocks from [panels * PANEL, groups * GROUP]."""
    tiled: Tensor = weights.to(DENSE_DTYPES[precision]).unflatten(1, (-1, GROUP)).unflatten(0, (-1, PANEL))
    return tiled.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)


def _by_panel(values: Tensor) -> Tensor:
    """[panels * PANEL, blocks, sets, n] -> the bytes of [panels, blocks, sets, PANEL, n]"""
    tiled: Tensor = values.unflatten(0, (-1, PANEL))
    return tiled.permute(0, 2, 3, 1, 4).contiguous().flatten(2).view(torch.uint8)


def _pack(quads: Tensor, bits: int) -> Tensor:
    """Packs the lowest bits of [..., groups, 8, n] into [..., groups, bits, n], the first quad lowest."""
    fields = (quads & (1 << bits) - 1).unflatten(2, (bits, -1)).unbind(3)
    packed: Tensor = functools.reduce(torch.bitwise_or, (field << i * bits for i, field in enumerate(fields)))
    return packed


def unpack_quads(packed: Tensor) -> Tensor:
    """Undoes `_pack`."""
    bits = packed.shape[2]
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed[:, :, :, None] >> shifts & (1 << bits) - 1).flatten(2, 3)


def quantized_blocks(form: Format, levels: Tensor, scales: Tensor, headers: Tensor | None = None) -> Tensor:
    """Makes blocks from int8 `levels` [rows, groups, GROUP], in whole panels. A table's levels are indexes.

    `scales` are [rows, groups, sets] as they are stored, and f16 `headers` are [rows, groups / 8, 1 or 2].
    """
    layout = LAYOUTS[form]
    # Moving whole quads to their places first lets the packing run along a panel, which is several times as fast.
    words = (levels + layout.bias).contiguous().view(torch.int32)
    unsigned = _by_panel(words[..., None]).unflatten(2, (8, -1))
    quads = [_pack(unsigned, layout.low_bits)]
    if layout.upper_bits:
        quads.append(_pack(unsigned >> layout.low_bits, layout.upper_bits))
    stored_scales = _by_panel(scales.reshape(*levels.shape[:2], -1, 1))
    blocks = torch.cat([stored_scales, *(each.flatten(2) for each in quads)], dim=2)
    if headers is None:
        return blocks
    return torch.cat([_by_panel(headers[..., None]), blocks.view(len(blocks), headers.shape[1], -1)], dim=2)


@dataclass(frozen=True, eq=False)
class Matrix:
    precision: Format
    outputs: int
    inputs: int
    blocks: Tensor  # uint8, of `blocks_shape`, padded with zero weights
    laid_out: Tensor | None = None  # the same weights in a backend's `Layout`, if they were stored in it

    def __post_init__(self) -> None:
        expected = blocks_shape(self.precision, self.outputs, self.inputs)
        if (
            self.blocks.shape != expected
            or self.blocks.dtype != torch.uint8
            or not self.blocks.is_contiguous()
        ):
            raise ValueError(f"expected blocks of shape {expected}, not {tuple(self.blocks.shape)}")
        groups = groups_together(self.precision)
        if groups > 1 and self.inputs % (groups * GROUP):
            raise ValueError(f"{self.precision} can't hold rows of {self.inputs}")

    def unstack(self, count: int, outputs: int) -> list["Matrix"]:
        """Returns views of the matrices that were stacked in this one, each from the start of a panel."""
        each = len(self.blocks) // count
        return [self.from_panel(index * each, outputs) for index in range(count)]

    def from_panel(self, first: int, outputs: int) -> "Matrix":
        """Returns a view of so many outputs, from the start of that panel."""
        panels = slice(first, first + -(-outputs // PANEL))
        laid_out = None if self.laid_out is None else self.laid_out[panels]
        return Matrix(self.precision, outputs, self.inputs, self.blocks[panels], laid_out)

    def levels(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns those rows of a matrix that has a `BlockLayout`, as level * scale - minimum.

        Levels are int8 [rows, parts of groups, inputs in each]. The others are f32 [rows, parts of groups].
        """
        layout = LAYOUTS[self.precision]
        panels = rows // PANEL
        within = rows % PANEL

        def own(data: Tensor, dtype: torch.dtype, width: int) -> Tensor:
            """[panels, ..., bytes of [sets, PANEL, width]] -> [rows, ..., sets, width]"""
            picked: Tensor = data.view(dtype).unflatten(-1, (-1, PANEL, width))[panels, ..., within, :]
            return picked

        header = layout.header_bytes
        blocks = self.blocks[:, :, header:].unflatten(2, (-1, layout.block_bytes))
        packed = own(blocks[..., layout.scale_bytes :], torch.uint8, 4).flatten(1, 2)
        quads = unpack_quads(packed[:, :, : layout.low_bits])
        if layout.upper_bits:
            quads |= unpack_quads(packed[:, :, layout.low_bits :]) << layout.low_bits
        levels = quads.view(torch.int8).view(len(rows), -1, GROUP // layout.parts) - layout.bias
        table = level_table(self.precision)
        if table is not None:
            levels = torch.from_numpy(table).to(levels.device)[levels.int()]

        stored = blocks[..., : layout.scale_bytes]
        if layout.scales is Scales.F16:
            numbers = own(stored, torch.float16, 1).float()
        elif layout.scales is Scales.EXPONENT:
            numbers = _POWERS_OF_TWO.to(stored.device)[own(stored, torch.uint8, 1).int()]
        elif layout.scales is Scales.BYTE:
            numbers = own(stored, torch.int8, 1)
        else:
            both = own(stored, torch.uint8, 1)
            numbers = torch.cat([both & 15, both >> 4], dim=3)
        # [rows, blocks, groups in each, the scale and any minimum, parts]
        numbers = numbers.flatten(3).unflatten(3, (-1, layout.parts))
        if header:
            numbers = numbers * own(self.blocks[:, :, None, :header], torch.float16, 1).float()
        minimums = numbers[:, :, :, 1].flatten(1) if layout.minimums else None
        return levels, numbers[:, :, :, 0].flatten(1), minimums

    def rows(self, rows: Tensor) -> Tensor:
        """Returns those rows' values, as f32 [rows, inputs]."""
        if self.precision in GRID_BYTES:
            raw = self.blocks.unflatten(2, (PANEL, -1))[rows // PANEL, :, rows % PANEL].flatten(1)
            kind = gguf.GGMLQuantizationType[self.precision]
            values = torch.from_numpy(gguf.quants.dequantize(raw.cpu().numpy(), kind)).to(raw.device)
        elif self.precision.quantized:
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
