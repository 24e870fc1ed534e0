"""A low-rank update to a linear layer, and its layout for the C core (see docs/kernels.md)."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engines.formats.memory import zeros
from engines.precision import FORMATS, Precision

CACHE_LINE = 64
STRIP = 16  # outputs that are stored, and computed, together


@dataclass(frozen=True, eq=False)
class Patch:
    """scale * b @ a, for the outputs from `first` on. A fused projection has one for each of its pieces."""

    first: int
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Update:
    """What one adapter adds to one linear layer."""

    outputs: int
    patches: Sequence[Patch]

    def __post_init__(self) -> None:
        for p in self.patches:
            shaped = p.a.shape == (p.b.shape[1], self.inputs) and p.a.numel() and p.b.numel()
            if not (shaped and 0 <= p.first <= self.outputs - len(p.b)):
                raise ValueError(f"the patches don't make an update to {self.outputs} outputs")

    @property
    def inputs(self) -> int:
        return self.patches[0].a.shape[1]

    @property
    def scales(self) -> list[float]:
        """One for each row of the patches' stacked `a`."""
        return [patch.scale for patch in self.patches for _ in range(len(patch.a))]

    def held_as(self, *tensors: Tensor) -> "LowRank":
        return LowRank(self.inputs, self.outputs, tuple(patch.first for patch in self.patches), tensors)


@dataclass(frozen=True, eq=False, slots=True)
class LowRank:
    """An update, on a device."""

    inputs: int
    outputs: int
    firsts: tuple[int, ...]  # each patch's
    tensors: tuple[Tensor, ...]  # in the layout of the `Ops` that made it


@dataclass(frozen=True, eq=False, slots=True)
class Users:
    """The rows of a batch that use one adapter, and its share in each."""

    total: int  # rows in the batch
    packed: Tensor  # as in core.h. The next two are views of it.
    rows: Tensor  # int32, each once
    shares: Tensor  # f32

    @classmethod
    def of(cls, shares: dict[int, float], total: int, device: torch.device) -> "Users":
        """The C core trusts the rows, so they are checked here."""
        if not shares or min(shares) < 0 or max(shares) >= total:
            raise ValueError(f"expected some of {total} rows, not {list(shares)}")
        count = len(shares)
        data = bytearray(struct.pack(f"{1 + count}i{count}f", count, *shares, *shares.values()))
        packed = torch.frombuffer(data, dtype=torch.int32).to(device)
        return cls(total, packed, packed[1 : 1 + count], packed[1 + count :].view(torch.float32))


Term = tuple[LowRank, Users]


def held_dtype(exact: bool) -> torch.dtype:
    """Every token reads all of an adapter, so f32 would double its cost."""
    return torch.float32 if exact else torch.bfloat16


def core_blocks(updates: Sequence[Update], exact: bool) -> list[Tensor]:
    """Each as a `LowRank` of core.h. They share one mapping: huge pages read faster, and it is freed whole."""
    dtype = held_dtype(exact)
    headers = [_header(update, exact) for update in updates]
    sizes = []
    for update, header in zip(updates, headers, strict=True):
        weights = strip_weights(len(update.scales), update.inputs)
        weights += sum(strip_weights(*patch.b.shape) for patch in update.patches)
        sizes.append(_whole_lines(len(header) + weights * dtype.itemsize))
    blocks = list(zeros((sum(sizes),), torch.uint8).split(sizes)) if updates else []
    for update, header, block in zip(updates, headers, blocks, strict=True):
        down = torch.cat([patch.a.to(dtype) for patch in update.patches])
        data = torch.cat([header, _strips(down), *(_strips(patch.b.to(dtype)) for patch in update.patches)])
        block[: len(data)] = data
    return blocks


def strip_weights(outputs: int, inputs: int) -> int:
    return (outputs + -outputs % STRIP) * inputs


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
    """[outputs, inputs] -> the bytes of [strips, inputs, STRIP], padded with zeros."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % STRIP))
    return padded.reshape(-1, STRIP, matrix.shape[1]).transpose(1, 2).flatten().view(torch.uint8)
