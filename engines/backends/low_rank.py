"""A low-rank update to a linear layer, as an adapter gives it and as a backend holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

V = TypeVar("V")

STRIP = 16  # outputs that the C core stores, and computes, together


@dataclass(frozen=True, eq=False)
class Patch:
    """Adds scale * b @ a to the outputs from `first` on. A fused projection has one for each piece."""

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
        for patch in self.patches:
            shaped = patch.a.shape == (patch.b.shape[1], self.inputs)
            empty = patch.a.numel() == 0 or patch.b.numel() == 0
            inside = 0 <= patch.first <= self.outputs - len(patch.b)
            if empty or not shaped or not inside:
                raise ValueError(f"the patches don't make an update to {self.outputs} outputs")

    @property
    def inputs(self) -> int:
        return self.patches[0].a.shape[1]

    @property
    def scales(self) -> list[float]:
        """The scale for each row of the patches' stacked `a`."""
        return [patch.scale for patch in self.patches for _ in range(len(patch.a))]

    def loaded_as(self, *arrays: V) -> "LowRank[V]":
        return LowRank(self.inputs, self.outputs, tuple(patch.first for patch in self.patches), arrays)


@dataclass(frozen=True, eq=False, slots=True)
class LowRank(Generic[V]):
    """An update, on a device."""

    inputs: int
    outputs: int
    firsts: tuple[int, ...]  # each patch's first output
    arrays: tuple[V, ...]  # in the layout of the backend that loaded it


@dataclass(frozen=True, eq=False, slots=True)
class RowShares(Generic[V]):
    """The rows of a batch that use one adapter, and its share in each, on a device."""

    total: int  # rows in the batch
    arrays: tuple[V, ...]  # in the layout of the backend that uploaded them


Term = tuple[LowRank[V], RowShares[V]]


def check_shares(shares: Mapping[int, float], total: int) -> None:
    """Raises ValueError unless the shares are of some of the rows. The kernels trust them."""
    if not shares or min(shares) < 0 or max(shares) >= total:
        raise ValueError(f"expected some of {total} rows, not {list(shares)}")


def lora_dtype(exact: bool) -> torch.dtype:
    """Returns the dtype in which adapters are held. Every token reads all of one, so f32 doubles its cost."""
    return torch.float32 if exact else torch.bfloat16


def strip_weights(outputs: int, inputs: int) -> int:
    """Counts a matrix's weights, with the padding of its last strip."""
    return (outputs + -outputs % STRIP) * inputs
