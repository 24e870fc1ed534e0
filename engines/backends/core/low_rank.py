"""Lays out low-rank updates, and the rows that use them, for the C core (see docs/kernels.md)."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engines.backends.low_rank import STRIP, Update, lora_dtype, strip_weights
from engines.formats.memory import zeros
from engines.precision import FORMATS, Precision

CACHE_LINE = 64


def pack_shares(shares: Mapping[int, float]) -> NDArray[np.uint8]:
    """Returns a `Users` of core.h."""
    count = len(shares)
    return np.frombuffer(struct.pack(f"{1 + count}i{count}f", count, *shares, *shares.values()), np.uint8)


def pack_updates(updates: Sequence[Update], exact: bool) -> list[NDArray[np.uint8]]:
    """Returns a `LowRank` of core.h for each update.

    They share one mapping, because huge pages read faster and it is freed whole.
    """
    if not updates:
        return []
    dtype = lora_dtype(exact)
    headers = [_header(update, exact) for update in updates]
    sizes = []
    for update, header in zip(updates, headers, strict=True):
        weights = strip_weights(len(update.scales), update.inputs)
        weights += sum(strip_weights(*patch.b.shape) for patch in update.patches)
        sizes.append(_whole_lines(len(header) + weights * dtype.itemsize))
    blocks = zeros((sum(sizes),), torch.uint8).split(sizes)
    for update, header, block in zip(updates, headers, blocks, strict=True):
        down = torch.cat([patch.a.to(dtype) for patch in update.patches])
        data = torch.cat([header, _strips(down), *(_strips(patch.b.to(dtype)) for patch in update.patches)])
        block[: len(data)] = data
    return [block.numpy() for block in blocks]


def _whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE


def _header(update: Update, exact: bool) -> Tensor:
    scales = update.scales
    form = FORMATS.index(Precision.F32 if exact else Precision.BF16)
    table = [number for patch in update.patches for number in (patch.first, *patch.b.shape)]
    layout = struct.Struct(f"{6 + len(table)}i{len(scales)}f")
    header = bytearray(_whole_lines(layout.size))
    fields = form, update.inputs, update.outputs, len(scales), len(header), len(update.patches)
    layout.pack_into(header, 0, *fields, *table, *scales)
    return torch.frombuffer(header, dtype=torch.uint8)


def _strips(matrix: Tensor) -> Tensor:
    """Turns [outputs, inputs] into the bytes of [strips, inputs, STRIP], padded with zeros."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % STRIP))
    return padded.reshape(-1, STRIP, matrix.shape[1]).transpose(1, 2).flatten().view(torch.uint8)
