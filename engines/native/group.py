"""Joins the values that the members of a group have computed. It only copies, so no bit changes.

Members run on the C core, whose values are arrays of f32.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from engines.backends.ops import Floats
from engines.groups import Exchange

F32 = np.dtype(np.float32)
VALUE_BYTES = F32.itemsize

CoreValue = Any  # `Floats` here, and an opaque `Value` in the decoder


class Group:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def gather_columns(self, own: CoreValue, widths: Sequence[int]) -> CoreValue:
        """Returns every member's columns, side by side."""
        rows = len(own)
        joined = self._exchange.gather(own.tobytes(), [VALUE_BYTES * rows * width for width in widths])
        return _side_by_side(joined, rows, widths)

    def collect_columns(self, own: CoreValue, widths: Sequence[int]) -> CoreValue:
        """Returns every member's columns on the leader, and `own` elsewhere."""
        rows = len(own)
        joined = self._exchange.collect(own.tobytes(), [VALUE_BYTES * rows * width for width in widths])
        return _side_by_side(joined, rows, widths) if joined else own

    def gather_rows(self, own: CoreValue | None, counts: Sequence[int], width: int) -> CoreValue:
        """Returns every member's rows, one member after another. `own` is None if this one has none."""
        data = b"" if own is None else own.tobytes()
        joined = self._exchange.gather(data, [VALUE_BYTES * count * width for count in counts])
        return np.ndarray((sum(counts), width), F32, joined)


def take_columns(value: CoreValue, run: range) -> CoreValue:
    return np.ascontiguousarray(value[:, run.start : run.stop])


def _side_by_side(joined: bytearray, rows: int, widths: Sequence[int]) -> Floats:
    if rows == 1:
        return np.ndarray((1, sum(widths)), F32, joined)
    starts = itertools.accumulate((VALUE_BYTES * rows * width for width in widths), initial=0)
    pieces: list[Floats] = [
        np.ndarray((rows, width), F32, joined, start) for width, start in zip(widths, starts, strict=False)
    ]
    return np.concatenate(pieces, axis=1)
