"""A tensor that is made as it is stored, because it may not fit in memory: a stack of experts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.memory import zeros

READ_WEIGHTS = 1 << 22  # at a time, which bounds the memory that loading takes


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

    def checked(self) -> Iterator[Tensor]:
        """The pieces. Raises ModelError unless they fill the shape exactly."""
        left = self.nbytes
        for piece in self.pieces:
            left = left - piece.nbytes
            if left < 0:
                break
            yield piece
        if left:
            raise ModelError(f"a weight's pieces don't add up to the {self.nbytes} bytes of its shape")


def whole(tensor: Tensor | Pieces) -> Tensor:
    if isinstance(tensor, Tensor):
        return tensor
    out = zeros((tensor.nbytes,), torch.uint8)
    at = 0
    for piece in tensor.checked():
        out[at : (at := at + piece.numel())] = piece.flatten()
    return out.view(tensor.shape)
