"""A tensor that is made as it is stored, because it may not fit in memory: a stack of experts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.kernels.memory import zeros


@dataclass(frozen=True)
class Pieces:
    """Its bytes are those of its pieces, end to end. They can be gone through once."""

    shape: tuple[int, ...]
    pieces: Iterable[Tensor]  # uint8

    dtype = torch.uint8
    itemsize = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)


def whole(tensor: Tensor | Pieces) -> Tensor:
    if isinstance(tensor, Tensor):
        return tensor
    out, at = zeros((tensor.nbytes,), torch.uint8), 0
    for piece in tensor.pieces:
        out[at : (at := at + piece.numel())] = piece.flatten()
    return out.view(tensor.shape)
