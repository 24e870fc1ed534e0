"""Packs nibbles for torch's 4-bit matmul, and unpacks them again.

The packed order is private, and differs by device. But on each it only moves nibbles about within a band of
rows. So it is found by packing the digits of each nibble's own number.
"""

import functools

import torch
from torch import Tensor

INNER_K_TILES = 2  # the kernel then takes inputs in multiples of 32
BAND = 64  # rows. A matrix may end with half a band, which has an order of its own.


def pack(nibbles: Tensor, device: torch.device) -> Tensor:
    """Packs uint8 [outputs, inputs], which are multiples of 32."""
    if device.type == "cpu":
        return torch._convert_weight_to_int4pack_for_cpu(nibbles.int(), INNER_K_TILES)
    return torch._convert_weight_to_int4pack(
        (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(device), INNER_K_TILES
    )


def unpack(packed: Tensor, rows: range, inputs: int) -> Tensor:
    """Returns uint8 [rows, inputs] on the device. The rows are whole bands, or else the last half of one."""
    band = min(BAND, len(rows))
    own = _bytes(packed).view(-1, inputs // 2)[rows.start : rows.stop]
    nibbles = _split(own.view(len(rows) // band, -1))
    return nibbles.index_select(1, _places(band, inputs, packed.device)).view(len(rows), inputs)


def _bytes(packed: Tensor) -> Tensor:
    return packed.flatten().view(torch.uint8)


def _split(pairs: Tensor) -> Tensor:
    return torch.cat([pairs & 15, pairs >> 4], dim=-1)


@functools.lru_cache(maxsize=32)
def _places(rows: int, inputs: int, device: torch.device) -> Tensor:
    """Says where each nibble of a band is, once its packed bytes are split."""
    numbers = torch.arange(rows * inputs)
    found = torch.zeros_like(numbers)
    for shift in range(0, (len(numbers) - 1).bit_length(), 4):
        digits = (numbers >> shift & 15).to(torch.uint8).view(rows, inputs)
        found |= _split(_bytes(pack(digits, device)).cpu()).long() << shift
    places = torch.zeros_like(numbers).scatter_(0, found, numbers)
    return places.to(device, torch.int32)
