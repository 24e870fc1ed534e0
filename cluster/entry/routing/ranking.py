"""From a prompt's vector to each adapter's score, and from scores to weights. It has no I/O."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float64]

RIDGE = 1.0
TEMPERATURE = 0.1  # an adapter whose score is lower by this gets 1/e of the weight
# Weights are whole numbers of these parts. So they sum to exactly 1, at any precision, and the last bits of an
# embedding seldom change the mix, which would cost a hit in the prefix cache.
PARTS = 1024


class Classifier:
    """Ridge regression from the examples' vectors to their adapters.

    A score is a weighted sum of the prompt's similarities to all the examples. The single nearest example is a
    worse guide: it often shares only a phrasing ("How do I...") that the fit learns to discount.
    """

    def __init__(self, examples: Mapping[str, Vectors]) -> None:
        self._names = list(examples)
        x = np.concatenate(list(examples.values()))  # [examples, dimensions]
        y = np.eye(len(examples)).repeat([len(vectors) for vectors in examples.values()], axis=0)
        # No intercept: an adapter is not likelier for having more examples.
        self._mean = x.mean(axis=0)
        x -= self._mean
        self._weights = np.linalg.solve(x.T @ x + RIDGE * np.eye(x.shape[1]), x.T @ y)

    def scores(self, vector: Vectors) -> dict[str, float]:
        """Returns each adapter's score, from -1 to 1."""
        values = ((vector - self._mean) @ self._weights).clip(-1, 1)
        return dict(zip(self._names, values.tolist(), strict=True))


def weigh(matched: Collection[str], scores: Mapping[str, float], top: int) -> dict[str, float]:
    """Returns the softmax weights of the `top` best adapters, the best first.

    An adapter with a matching pattern counts as having a score of 1, and comes before any other.
    """
    ranked = sorted({*matched, *scores}, key=lambda name: (name not in matched, -scores.get(name, -1), name))
    chosen = ranked[: min(top, PARTS)]
    odds = {name: math.exp((1 if name in matched else scores[name]) / TEMPERATURE) for name in chosen}
    total = sum(odds.values())
    spare = PARTS - len(odds)  # each gets at least one part
    parts = {name: 1 + int(spare * odd / total) for name, odd in odds.items()}
    for name in ranked[: PARTS - sum(parts.values())]:
        parts[name] += 1
    return {name: count / PARTS for name, count in parts.items()}
