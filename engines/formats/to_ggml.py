"""Rearranges our blocks into GGUF's rows. It is the inverse of `from_ggml`, so a GGUF's tensor gets its bytes back."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engines.formats.layouts import GRID_BYTES, GROUP, LAYOUTS, PANEL, Scales
from engines.formats.matrix import DENSE_DTYPES, Matrix, unpack_quads
from engines.precision import Format, GgufType, Precision


class _Block(NamedTuple):
    """The contents of GGUF's blocks, each as uint8 [rows, blocks, ...]."""

    levels: Tensor  # unsigned
    scale: Tensor  # the bytes of the block's own scale, and then of any minimum
    small_scales: Tensor  # by which those are multiplied, in a super-group


def to_ggml(matrix: Matrix) -> Tensor:
    """Returns uint8 [rows, bytes of a row], with the rows that fill the last panel."""
    form = matrix.precision
    if form in DENSE_DTYPES:
        tiled: Tensor = matrix.blocks.view(DENSE_DTYPES[form]).unflatten(2, (GROUP, PANEL))
        rows = tiled.permute(0, 3, 1, 2).flatten(2).flatten(0, 1)[:, : matrix.inputs]
        return rows.contiguous().view(torch.uint8)
    if form in GRID_BYTES:
        by_output: Tensor = matrix.blocks.unflatten(2, (PANEL, -1))
        return by_output.transpose(1, 2).flatten(2).flatten(0, 1).contiguous()
    return torch.cat(_WRITERS[form](_read(matrix)), dim=2).flatten(1)


def _by_row(data: Tensor, dtype: torch.dtype) -> Tensor:
    """[panels, blocks, bytes of [sets, PANEL] of the dtype] -> [rows, blocks, bytes of [sets]]"""
    tiled: Tensor = data.view(dtype).unflatten(2, (-1, PANEL)).permute(0, 3, 1, 2)
    return tiled.clone(memory_format=torch.contiguous_format).flatten(0, 1).view(torch.uint8)


def _read(matrix: Matrix) -> _Block:
    layout = LAYOUTS[matrix.precision]
    header = layout.header_bytes
    groups = matrix.blocks[:, :, header:].unflatten(2, (-1, layout.block_bytes)).flatten(1, 2)
    quads = groups[..., layout.scale_bytes :].unflatten(2, (-1, 4 * PANEL))
    levels = unpack_quads(quads[:, :, : layout.low_bits])
    if layout.upper_bits:
        levels |= unpack_quads(quads[:, :, layout.low_bits :]) << layout.low_bits
    levels = _by_row(levels.flatten(2), torch.int32)
    by_block = (len(levels), matrix.blocks.shape[1], -1)
    scale_dtype = torch.float16 if layout.scales is Scales.F16 else torch.uint8
    scales = _by_row(groups[..., : layout.scale_bytes], scale_dtype).view(by_block)
    if header:
        return _Block(levels.view(by_block), _by_row(matrix.blocks[:, :, :header], torch.float16), scales)
    if layout.minimums:  # Q4_1 and Q5_1 add their minimum, and our blocks subtract it
        scales.view(torch.float16)[..., 1] *= -1
    return _Block(levels.view(by_block), scales, scales[..., :0])


def _packed(values: Tensor, bits: int, run: int) -> Tensor:
    """Packs each value's lowest bits, so that `run` bytes hold `run` values in their lowest bits, then the next."""
    fields = (values & (1 << bits) - 1).unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    packed: Tensor = functools.reduce(torch.bitwise_or, (field << i * bits for i, field in enumerate(fields)))
    return packed.flatten(-2)


def _nibbles(block: _Block) -> list[Tensor]:
    return [block.scale, _packed(block.levels, 4, 16)]


def _five_bits(block: _Block) -> list[Tensor]:
    return [block.scale, _packed(block.levels >> 4, 1, 1), _packed(block.levels, 4, 16)]


def _q2_k(block: _Block) -> list[Tensor]:
    return [block.small_scales, _packed(block.levels, 2, 32), block.scale]


def _q3_k(block: _Block) -> list[Tensor]:
    scales = block.small_scales + 32
    levels = [_packed(block.levels >> 2, 1, 32), _packed(block.levels, 2, 32)]
    return [*levels, _packed(scales, 4, 8), _packed(scales >> 4, 2, 4), block.scale]


def _six_bit_pairs(block: _Block) -> list[Tensor]:
    """Writes eight scales and eight minimums in 12 bytes: the first four of each whole, the rest in pieces."""
    first, rest = block.small_scales.unflatten(2, (8, 2)).transpose(2, 3).chunk(2, dim=3)
    return [(first | rest >> 4 << 6).flatten(2), _packed(rest.flatten(2), 4, 4)]


def _q4_k(block: _Block) -> list[Tensor]:
    return [block.scale, *_six_bit_pairs(block), _packed(block.levels, 4, 32)]


def _q5_k(block: _Block) -> list[Tensor]:
    levels = [_packed(block.levels >> 4, 1, 32), _packed(block.levels, 4, 32)]
    return [block.scale, *_six_bit_pairs(block), *levels]


def _q6_k(block: _Block) -> list[Tensor]:
    return [_packed(block.levels, 4, 64), _packed(block.levels >> 4, 2, 32), block.small_scales, block.scale]


def _iq4_xs(block: _Block) -> list[Tensor]:
    scales = block.small_scales + 32
    return [block.scale, _packed(scales >> 4, 2, 1), _packed(scales, 4, 1), _packed(block.levels, 4, 16)]


_WRITERS: dict[Format, Callable[[_Block], list[Tensor]]] = {
    Precision.Q8: lambda block: [block.scale, block.levels],
    Precision.Q4: _nibbles,
    GgufType.Q4_1: _nibbles,
    GgufType.Q5_0: _five_bits,
    GgufType.Q5_1: _five_bits,
    GgufType.Q2_K: _q2_k,
    GgufType.Q3_K: _q3_k,
    GgufType.Q4_K: _q4_k,
    GgufType.Q5_K: _q5_k,
    GgufType.Q6_K: _q6_k,
    GgufType.IQ4_NL: _nibbles,
    GgufType.IQ4_XS: _iq4_xs,
    GgufType.MXFP4: _nibbles,
}
