"""One layer's recurrent states."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from engines.backends.delta_net import CONV_TAPS, DeltaHeads

TAIL_ROWS = CONV_TAPS - 1
TAG = b"mlx"  # follows a cell's values, so that no other backend's cell passes for one of these


class Cell(NamedTuple):
    state: mx.array  # [1, value heads, value_dim, key_dim]
    tail: mx.array  # [TAIL_ROWS, channels]: the rows before the next, which the convolution reads


class Cells:
    """Each cell has arrays of its own. MLX would copy all of one pool that a frame first reads and then writes."""

    def __init__(self, heads: DeltaHeads, count: int) -> None:
        state = mx.zeros((1, heads.values, heads.value_dim, heads.key_dim))
        self.zeros = Cell(state, mx.zeros((TAIL_ROWS, heads.channels)))
        mx.eval(self.zeros)
        self.held = [self.zeros] * count

    def take(self, parts: Sequence[int]) -> list[mx.array]:
        """The parts are cells."""
        return [array for cell in parts for array in self.held[cell]]

    def put(self, parts: Sequence[int], arrays: Sequence[mx.array]) -> None:
        for cell, state, tail in zip(parts, arrays[::2], arrays[1::2], strict=True):
            self.held[cell] = Cell(state, tail)

    def read_page(self, index: int) -> bytes:
        return b"".join(np.array(array, copy=False).tobytes() for array in self.held[index]) + TAG

    def write_page(self, index: int, data: memoryview) -> None:
        state, tail = self.zeros
        floats = state.size + tail.size
        if data[4 * floats :] != TAG:
            raise ValueError(f"the data is not a cell of {floats} values")
        values = np.frombuffer(data, np.float32, floats)
        self.held[index] = Cell(
            mx.array(values[: state.size].reshape(state.shape)),
            mx.array(values[state.size :].reshape(tail.shape)),
        )
