"""Draws a token from logits, without sorting the vocabulary."""

import math

import numpy as np
from numpy.typing import NDArray

from cluster.protocol.job import Sampling
from cluster.ring.head.race import clear_winner

GREEDY_BELOW = 1e-5
BINS_PER_NAT = 32
NEGLIGIBLE_NATS = 40  # below the likeliest token; no draw is fine enough to reach further
MAX_GAP = 1e38  # between logits, so that f32 holds it at any temperature
COLUMNS = 1024


def noise(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """An exponential variate for each of some ascending tokens. It depends on nothing but the seed, the
    position and the token, so a resumed sequence draws what it would have drawn."""
    bits = _stream(seed, position).random_raw(int(tokens[-1]) + 1)[tokens]
    return -np.log(((bits >> np.uint64(12)).view(np.int64) + 0.5) / (1 << 52))


def sample(logits: NDArray[np.float32], settings: Sampling, position: int) -> int | None:
    """Applies temperature, top-k, top-p and min-p, in transformers' order. None if the logits are not numbers.

    It is Gumbel-max sampling, with noise keyed by seed, position and token. So a draft model with similar
    logits draws the same token.
    """
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        return None
    if settings.temperature < GREEDY_BELOW or settings.top_k == 1:
        return best
    floor = logits[best] - np.float32(min(NEGLIGIBLE_NATS * settings.temperature, MAX_GAP))
    if 0 < settings.top_k < len(logits):
        floor = max(floor, kth_largest(logits, settings.top_k))
    winner = clear_winner(logits, best, floor, settings, _stream(settings.seed, position))
    if winner is not None:
        return winner
    return _exact_winner(logits, best, floor, settings, position)


def kth_largest(logits: NDArray[np.float32], k: int) -> np.float32:
    """The largest is the first. Laid out as a table, k columns reach the k-th largest of the columns' maxima, so
    only the few logits above that bound need a partition."""
    if k <= COLUMNS < len(logits):
        table = logits[: len(logits) // COLUMNS * COLUMNS].reshape(-1, COLUMNS)
        bound = kth_largest(table.max(axis=0), k)
        logits = logits[logits > bound]
        if len(logits) < k:
            return bound
    return np.float32(np.partition(logits, -k)[-k])


def log_sum_exp(logits: NDArray[np.float32]) -> float:
    """A token's logprob is its logit less this."""
    most = logits.max()
    weights = logits - most
    np.exp(weights, out=weights)
    return float(most) + float(np.log(weights.sum(dtype=np.float64)))


def _stream(seed: int, position: int) -> np.random.SFC64:
    return np.random.SFC64([position, seed])


def _exact_winner(
    logits: NDArray[np.float32], best: int, floor: np.float32, settings: Sampling, position: int
) -> int:
    """The definition of a draw, in f64, among the tokens whose logits reach `floor`."""
    tokens = np.flatnonzero(logits >= floor)
    gaps = (logits[best] - logits[tokens]).astype(np.float64) / settings.temperature
    weights = np.exp(-gaps)
    if settings.top_p < 1 or settings.min_p:
        kept = weights >= min(1, settings.min_p)
        if settings.top_p < 1:
            kept &= _nucleus(gaps, weights, settings.top_p)
        tokens = tokens[kept]
        weights = weights[kept]
    return int(tokens[(weights / noise(settings.seed, position, tokens)).argmax()])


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
