"""Rearranges GGUF's quantized rows into our blocks. Every level and scale is kept as it is."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.formats.matrix import GROUP, PANEL, quantized_blocks
from engines.precision import Format, KQuant, Precision

GGML_FORMATS: dict[str, Format] = {"Q4_0": Precision.Q4, "Q8_0": Precision.Q8, **{k.value: k for k in KQuant}}
_BYTES = {Precision.Q4: 18, Precision.Q8: 34, KQuant.Q4_K: 144, KQuant.Q5_K: 176, KQuant.Q6_K: 210}


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks [..., bytes] in which each `run` of bytes holds `run` values in its lowest bits, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = data.unflatten(-1, (-1, 1, run)) >> shifts & (1 << bits) - 1
    return fields.flatten(-3)


def from_ggml(form: Format, raw: Tensor) -> Tensor:
    """Makes blocks from uint8 [rows, bytes of a row]."""
    data = pad(raw, (0, 0, 0, -len(raw) % PANEL)).unflatten(1, (-1, _BYTES[form]))
    rows = len(data)
    if form is Precision.Q8:
        return quantized_blocks(form, data[..., 2:].view(torch.int8), _halves(data[..., :2]))
    if form is Precision.Q4:
        levels = _fields(data[..., 2:], 4, 16).view(torch.int8) - 8
        return quantized_blocks(form, levels, _halves(data[..., :2]))
    if form is KQuant.Q6_K:
        low = _fields(data[..., :128], 4, 64)
        high = _fields(data[..., 128:192], 2, 32)
        levels = (low | high << 4).view(torch.int8) - 32
        return quantized_blocks(
            form, levels.view(rows, -1, GROUP), data[..., 192:208], _halves(data[..., 208:])
        )

    # Eight 6-bit scales and eight minimums in 12 bytes: the first four of each whole, the rest in pieces.
    first = data[..., 4:12].unflatten(2, (2, 4))
    pieces = _fields(data[..., 12:16], 4, 4).unflatten(2, (2, 4))
    scales = torch.cat([first & 63, pieces | first >> 6 << 4], dim=3).transpose(2, 3)
    levels = _fields(data[..., -128:], 4, 32)
    if form is KQuant.Q5_K:
        levels |= _fields(data[..., 16:48], 1, 32) << 4
    return quantized_blocks(
        form, levels.view(torch.int8).view(rows, -1, GROUP), scales, _halves(data[..., :4])
    )
