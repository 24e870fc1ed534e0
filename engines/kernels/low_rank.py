"""A low-rank update to a linear layer, and its layout for the C core (see docs/kernels.md)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

STRIP = 16  # outputs that are stored, and computed, together


@dataclass(frozen=True, eq=False)
class Patch:
    """scale * b @ a, for the outputs from `first` on. A fused projection has one for each of its pieces."""

    first: int
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a batch that use one adapter, and its share in each."""

    total: int  # in the batch
    count: int
    indices: Tensor  # int32, each once
    shares: Tensor  # f32

    @classmethod
    def of(cls, shares: dict[int, float], total: int, device: torch.device) -> "Rows":
        """The C core trusts the indices, so they are checked here."""
        if not shares or min(shares) < 0 or max(shares) >= total:
            raise ValueError(f"expected some of {total} rows, not {list(shares)}")
        return cls(
            total,
            len(shares),
            torch.tensor(list(shares), dtype=torch.int32, device=device),
            torch.tensor(list(shares.values()), dtype=torch.float32, device=device),
        )


# (x, y, rows): y[row] += share * update @ x[row], in place.
LowRank = Callable[[Tensor, Tensor, Rows], None]


def held_dtype(exact: bool) -> torch.dtype:
    """Every token reads all of an adapter, so f32 would double its cost."""
    return torch.float32 if exact else torch.bfloat16


def rank_scales(patches: Sequence[Patch]) -> Tensor:
    """One for each row of the patches' stacked `a`."""
    return torch.tensor([patch.scale for patch in patches for _ in range(len(patch.a))], dtype=torch.float32)


def strips(matrix: Tensor) -> Tensor:
    """[outputs, inputs] -> [strips, inputs, STRIP], padded with zeros and flattened."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % STRIP))
    return padded.view(-1, STRIP, matrix.shape[1]).transpose(1, 2).flatten()


def strip_weights(outputs: int, inputs: int) -> int:
    return (outputs + -outputs % STRIP) * inputs
