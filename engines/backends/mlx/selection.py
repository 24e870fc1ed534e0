"""Picks rows or columns, with no copy where they are consecutive."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Selection = slice | mx.array


def selection(indices: Sequence[int] | NDArray[np.integer]) -> Selection:
    """Returns what to index an array with for those places along one axis."""
    flat = np.asarray(indices, np.int32).ravel()
    if not len(flat):
        return slice(0, 0)
    if (np.diff(flat) == 1).all():
        return slice(int(flat[0]), int(flat[-1]) + 1)
    return mx.array(flat)
