"""Draws a token from logits, without sorting the vocabulary."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from cluster.pipeline.job import Sampling

GREEDY_BELOW = 1e-5
BINS_PER_NAT = 32
NEGLIGIBLE_NATS = 40  # below the likeliest token; no draw is fine enough to reach further


def uniform(seed: int, position: int) -> float:
    """In [0, 1). It depends on nothing else, so a resumed sequence draws what it would have drawn."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def sample(logits: NDArray[np.float32], settings: Sampling, position: int) -> int | None:
    """Temperature, then top-k, then top-p, as in transformers. None if the logits are not numbers."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[best]):
        return None
    if settings.temperature < GREEDY_BELOW or settings.top_k == 1:
        return best
    floor = logits[best] - np.float32(NEGLIGIBLE_NATS * settings.temperature)
    if 0 < settings.top_k < len(logits):
        floor = max(floor, np.partition(logits, -settings.top_k)[-settings.top_k])
    tokens = np.flatnonzero(logits >= floor)
    gaps = (logits[best] - logits[tokens]).astype(np.float64) / settings.temperature
    weights = np.exp(-gaps)
    if settings.top_p < 1:
        kept = _nucleus(gaps, weights, settings.top_p)
        tokens, weights = tokens[kept], weights[kept]
    cumulative = weights.cumsum()
    drawn = cumulative.searchsorted(uniform(settings.seed, position) * cumulative[-1], side="right")
    return int(tokens[min(drawn, len(tokens) - 1)])


def _nucleus(gaps: NDArray[np.float64], weights: NDArray[np.float64], top_p: float) -> NDArray[np.bool_]:
    """The fewest likeliest tokens that reach `top_p`. A histogram finds the bin in which that
    happens, and only that bin is sorted."""
    bins = (gaps * BINS_PER_NAT).astype(np.intp)
    masses = np.bincount(bins, weights).cumsum()
    target = top_p * masses[-1]
    last = int(masses.searchsorted(target))
    edge = np.flatnonzero(bins == last)
    edge = edge[gaps[edge].argsort(kind="stable")]
    count = weights[edge].cumsum().searchsorted(target - (masses[last - 1] if last else 0)) + 1
    kept: NDArray[np.bool_] = bins < last
    kept[edge[:count]] = True
    return kept
