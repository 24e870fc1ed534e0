"""Calls the C core's gated delta net."""

import functools
import itertools
from array import array
from collections.abc import Callable

import numpy as np

from engines.backends.delta_net import DeltaHeads, Recur, segments_of
from engines.backends.ops import Floats
from engines.batch import Batch


def delta_net(kernel: Callable[..., None], heads: DeltaHeads, batch: Batch) -> Recur[Floats]:
    rows = batch.rows

    @functools.cache
    def kernel_for(cell_count: int) -> Callable[..., None]:
        batch.check_cells(cell_count)
        by_span = segments_of(batch)
        starts = array("i", itertools.accumulate(map(len, by_span), initial=0))
        segments = array("i", (number for span in by_span for segment in span for number in segment))
        shape = (heads.keys, heads.values, heads.key_dim, heads.value_dim, heads.tiled, heads.epsilon)
        return functools.partial(kernel, rows, starts[-1], len(by_span), *shape, starts, segments)

    def recur(
        qkvz: Floats, strengths: Floats, cells: Floats, taps: Floats, decay: Floats, norm: Floats
    ) -> Floats:
        out = np.empty((rows, heads.value_width), np.float32)
        kernel_for(len(cells))(taps, decay, norm, len(cells), cells, qkvz, strengths, out)
        return out

    return recur
