"""A tensor that is made as it is stored, because it may not fit in memory: a stack of experts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.memory import zeros


@dataclass(frozen=True)
class Pieces:
    """A uint8 tensor whose bytes are those of its pieces, end to end. They can be gone through once."""

    shape: tuple[int, ...]
    pieces: Iterable[Tensor]  # uint8

    dtype = torch.uint8
    itemsize = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def checked(self) -> Iterator[Tensor]:
        """Yields the pieces. It raises ModelError unless they fill the shape exactly."""
        left = self.nbytes
        for piece in self.pieces:
            left -= piece.nbytes
            if left < 0:
                break
            yield piece
        if left:
            raise ModelError(f"a weight's pieces don't add up to the {self.nbytes} bytes of its shape")


Converted = dict[str, Tensor | Pieces]  # a part that is yet to be stored


def whole(tensor: Tensor | Pieces) -> Tensor:
    """Joins the pieces in memory."""
    if isinstance(tensor, Tensor):
        return tensor
    out = zeros((tensor.nbytes,), torch.uint8)
    start = 0
    for piece in tensor.checked():
        end = start + piece.numel()
        out[start:end] = piece.flatten()
        start = end
    return out.view(tensor.shape)
