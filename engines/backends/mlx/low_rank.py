"""LoRA, computed only for the rows that use each adapter."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from engines.backends.low_rank import LowRank, RowShares, Term, Update, check_shares
from engines.backends.mlx.frame import Frame


def load_updates(updates: Sequence[Update], exact: bool) -> list[LowRank[mx.array]]:
    """An update's arrays are its scales, its patches' stacked `a`, and each one's `b`."""

    def loaded(weights: Tensor) -> mx.array:
        return mx.array(weights.float().numpy()).astype(mx.float32 if exact else mx.bfloat16)

    low_ranks = []
    for update in updates:
        down = loaded(torch.cat([patch.a.float() for patch in update.patches]))
        ups = [loaded(patch.b) for patch in update.patches]
        mx.eval(down, ups)
        low_ranks.append(update.loaded_as(mx.array(update.scales, mx.float32), down, *ups))
    return low_ranks


def load_shares(shares: Mapping[int, float], total: int, frame: Frame) -> RowShares[mx.array]:
    """The arrays are the rows, in order, and a column of their shares."""
    check_shares(shares, total)
    rows = sorted(shares)
    weights = np.array([[shares[row]] for row in rows], np.float32)
    return RowShares(total, (frame.input(np.array(rows, np.int32)), frame.input(weights)))


def add_updates(x: mx.array, y: mx.array, terms: Sequence[Term[mx.array]], half: bool) -> mx.array:
    for update, shares in terms:
        scales, down, *ups = update.arrays
        indexes, weights = shares.arrays
        rows = slice(None) if len(indexes) == shares.total else indexes
        dtype = down.dtype if half else mx.float32
        low = ((x[rows].astype(dtype) @ down.T) * scales * weights).astype(dtype)
        start = 0
        for first, up in zip(update.firsts, ups, strict=True):
            outputs, rank = up.shape
            patch = low[:, start : start + rank] @ up.T
            y = y.at[rows, first : first + outputs].add(patch.astype(mx.float32))
            start += rank
    return y
