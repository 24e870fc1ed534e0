"""Rearranges GGUF's quantized rows into our blocks. Every level and scale is kept as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.formats.layouts import GRID_BYTES, GROUP, PANEL, groups_together
from engines.formats.matrix import quantized_blocks
from engines.precision import Format, GgufType, Precision

GGML_FORMATS: dict[str, Format] = {
    "Q4_0": Precision.Q4,
    "Q8_0": Precision.Q8,
    **{kind.value: kind for kind in GgufType},
}
_BLOCK_BYTES = {
    form: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1] for name, form in GGML_FORMATS.items()
}
# Where a block has its f16 scale and any f16 minimum, unless it starts with the scale alone.
_HALVES: dict[Format, slice] = {
    GgufType.Q4_1: slice(0, 4),
    GgufType.Q5_1: slice(0, 4),
    GgufType.Q2_K: slice(80, 84),
    GgufType.Q3_K: slice(108, 110),
    GgufType.Q4_K: slice(0, 4),
    GgufType.Q5_K: slice(0, 4),
    GgufType.Q6_K: slice(208, 210),
}
_NAN_EXPONENT = 255


def from_ggml(form: Format, raw: Tensor) -> Tensor:
    """Makes blocks from uint8 [rows, bytes of a row]."""
    data = pad(raw, (0, 0, 0, -len(raw) % PANEL)).unflatten(1, (-1, _BLOCK_BYTES[form]))
    if form in GRID_BYTES:
        by_panel: Tensor = data.unflatten(0, (-1, PANEL))
        return by_panel.transpose(1, 2).flatten(2).contiguous()
    read = _READERS[form](data)
    levels = read.levels.view(torch.int8).view(len(data), -1, GROUP)
    if form is GgufType.MXFP4:
        return quantized_blocks(form, levels, data[..., :1])
    halves = _halves(form, data)
    if read.small_scales is not None:
        return quantized_blocks(form, levels, read.small_scales, halves)
    halves[..., 1:] *= -1  # Q4_1 and Q5_1 add their minimum, and our blocks subtract it
    return quantized_blocks(form, levels, halves)


def row_bytes(form: Format, inputs: int) -> int:
    return inputs // (GROUP * groups_together(form)) * _BLOCK_BYTES[form]


def has_finite_scales(form: Format, raw: Tensor) -> bool:
    """Says whether uint8 [rows, bytes of a row] hold only numbers. Any other bits of a block are valid."""
    data = raw.unflatten(1, (-1, _BLOCK_BYTES[form]))
    if form is GgufType.MXFP4:
        return bool((data[..., 0] != _NAN_EXPONENT).all())
    return bool(_halves(form, data).isfinite().all())


def _halves(form: Format, data: Tensor) -> Tensor:
    """Returns a copy of each block's f16 numbers."""
    if form is GgufType.IQ1_M:  # four bits at the top of each of the last four words
        nibbles = data[..., 49::2] >> 4
        stored = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    else:
        stored = data[..., _HALVES.get(form, slice(0, 2))]
    return stored.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks [..., bytes] in which each `run` of bytes holds `run` values in its lowest bits, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = data.unflatten(-1, (-1, 1, run)) >> shifts & (1 << bits) - 1
    return fields.flatten(-3)


def _less(fields: Tensor, bias: int) -> Tensor:
    return fields.view(torch.int8) - bias


@dataclass(frozen=True)
class _Integers:
    """The integers in [rows, blocks] of GGUF's."""

    levels: Tensor
    small_scales: Tensor | None = None  # by which a block's f16 numbers are multiplied


def _nibbles(data: Tensor) -> Tensor:
    return _fields(data[..., -16:], 4, 16)


def _five_bits(data: Tensor) -> Tensor:
    return _nibbles(data) | _fields(data[..., -20:-16], 1, 1) << 4


def _q2_k(data: Tensor) -> _Integers:
    return _Integers(_fields(data[..., 16:80], 2, 32), data[..., :16])


def _q3_k(data: Tensor) -> _Integers:
    levels = _fields(data[..., 32:96], 2, 32) | _fields(data[..., :32], 1, 32) << 2
    scales = _fields(data[..., 96:104], 4, 8) | _fields(data[..., 104:108], 2, 4) << 4
    return _Integers(_less(levels, 4), _less(scales, 32))


def _six_bit_pairs(data: Tensor) -> Tensor:
    """Reads eight scales and eight minimums from 12 bytes: the first four of each whole, the rest in pieces."""
    first = data[..., 4:12].unflatten(2, (2, 4))
    pieces = _fields(data[..., 12:16], 4, 4).unflatten(2, (2, 4))
    return torch.cat([first & 63, pieces | first >> 6 << 4], dim=3).transpose(2, 3)


def _q4_k(data: Tensor) -> _Integers:
    return _Integers(_fields(data[..., 16:], 4, 32), _six_bit_pairs(data))


def _q5_k(data: Tensor) -> _Integers:
    levels = _fields(data[..., 48:], 4, 32) | _fields(data[..., 16:48], 1, 32) << 4
    return _Integers(levels, _six_bit_pairs(data))


def _q6_k(data: Tensor) -> _Integers:
    levels = _fields(data[..., :128], 4, 64) | _fields(data[..., 128:192], 2, 32) << 4
    return _Integers(_less(levels, 32), data[..., 192:208])


def _iq4_xs(data: Tensor) -> _Integers:
    scales = _fields(data[..., 4:8], 4, 1) | _fields(data[..., 2:4], 2, 1) << 4
    return _Integers(_fields(data[..., 8:], 4, 16), _less(scales, 32))


_READERS: dict[Format, Callable[[Tensor], _Integers]] = {
    Precision.Q8: lambda data: _Integers(data[..., 2:]),
    Precision.Q4: lambda data: _Integers(_less(_nibbles(data), 8)),
    GgufType.Q4_1: lambda data: _Integers(_nibbles(data)),
    GgufType.Q5_0: lambda data: _Integers(_less(_five_bits(data), 16)),
    GgufType.Q5_1: lambda data: _Integers(_five_bits(data)),
    GgufType.Q2_K: _q2_k,
    GgufType.Q3_K: _q3_k,
    GgufType.Q4_K: _q4_k,
    GgufType.Q5_K: _q5_k,
    GgufType.Q6_K: _q6_k,
    GgufType.IQ4_NL: lambda data: _Integers(_nibbles(data)),
    GgufType.IQ4_XS: _iq4_xs,
    GgufType.MXFP4: lambda data: _Integers(_nibbles(data)),
}
