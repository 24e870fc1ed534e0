"""One quantized matrix of a checkpoint, whichever tool made it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.layouts import GROUP

UNPACKED = "unpacked"  # in place of a type of GGUF's: none holds the matrix exactly, so it is converted
# The bits of a level, and what is added to store it.
_LEVELS = {"Q4_0": (4, 8), "Q4_1": (4, 0), "Q5_0": (5, 16), "Q5_1": (5, 0), "Q8_0": (8, 128)}


@dataclass(frozen=True)
class Rows:
    """Some rows of a matrix, as level * scale + offset."""

    levels: Tensor  # [rows, inputs]
    scales: Tensor  # f32 [rows, groups]
    groups: Tensor  # the group of each input
    offsets: Tensor | None = None  # like `scales`

    def values(self) -> Tensor:
        values = self.levels * self.scales[:, self.groups]
        return values if self.offsets is None else values + self.offsets[:, self.groups]

    def as_ggml(self, kind: str, name: str) -> Tensor:
        """Returns them as that type of GGUF's: uint8 [rows, bytes of a row]."""
        bits, bias = _LEVELS[kind]
        groups = self.groups.view(-1, GROUP)
        levels = self.levels.view(len(self.levels), -1, GROUP) + bias
        if (groups != groups[:, :1]).any() or levels.min() < 0 or levels.max() >> bits:
            raise ModelError(
                f"{name} has other groups or zero points than config.json says; load it with :q8"
            )
        numbers = [self.scales] if self.offsets is None else [self.scales, self.offsets]
        fields = [torch.stack(numbers, dim=2)[:, groups[:, 0]].half().view(torch.uint8)]
        stored = levels.to(torch.uint8)
        if bits == 5:
            upper = (stored >> 4).view(*stored.shape[:2], -1, 8) << torch.arange(8, dtype=torch.uint8)
            fields.append(upper.sum(dim=3, dtype=torch.uint8))
        fields.append(stored ^ bias if bits == 8 else stored[..., :16] & 15 | stored[..., 16:] << 4)
        return torch.cat(fields, dim=2).flatten(1)


@dataclass(frozen=True)
class QuantizedMatrix:
    stored_name: str  # of the tensor with its levels
    outputs: int
    inputs: int
    kind: str  # the type of GGUF's that holds it exactly, or UNPACKED
    read: Callable[[int, int], Rows]  # from a first row, up to an end


def groups_allow(inputs: int, group_size: int, scale_dtype: str) -> bool:
    """Says whether our blocks, with an f16 scale for each 32 inputs, can have a matrix's own scales."""
    return inputs % GROUP == 0 and group_size % GROUP == 0 and scale_dtype in ("F16", "BF16")


def zero_point_kind(bits: int, symmetric: bool) -> str:
    """Returns the smallest type that holds every difference between a level and a zero point."""
    if bits > 4:
        return "Q8_0" if symmetric else UNPACKED
    return "Q4_0" if symmetric or bits < 4 else "Q5_0"


def consecutive_groups(inputs: int, group_size: int) -> Tensor:
    return torch.arange(inputs) // group_size


def bit_fields(words: Tensor, bits: int) -> Tensor:
    """Reads each row of [rows, words] as a run of integers of that many bits, the lowest first."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1).short()
    starts = torch.arange(0, 8 * data.shape[1] - bits + 1, bits)
    fields = data[:, starts // 8]
    if 8 % bits:  # a field may go on in the next byte
        fields |= data[:, (starts + bits - 1) // 8] << 8
    return fields >> (starts % 8).short() & (1 << bits) - 1
