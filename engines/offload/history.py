"""What the routers have chosen so far, and what that says about their next choices."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

Choices = NDArray[np.integer]  # [rows, chosen]: experts of one layer

# An expert's chance of being chosen is a blend of its share of the last few tokens and of the last
# few dozen. Each pair is a weight in the blend, and what a token leaves of the share before it.
MEMORIES = ((0.3, 0.6), (0.7, 0.97))
LEAST_CHANCE = 1e-3
SUCCESSOR_DECAY = 0.98
LIKELY = 0.4  # an expert that is less likely isn't worth the disk's time


class ExpertUsage:
    """How often each expert has been chosen lately. They are numbered across layers, as those were added."""

    def __init__(self) -> None:
        self._weights, self._decays = np.array(MEMORIES).T
        self._starts = [0]
        self._shares = np.zeros((len(MEMORIES), 0))
        self._chances = np.zeros(0)
        self._seen = np.zeros(0)  # when each expert's layer last ran
        self._clock = 0
        self._lap = 1.0  # layers that run between two turns of the same one
        self._pending: list[tuple[int, Choices]] = []

    def add_layer(self, experts: int) -> int:
        """Adds a layer, and returns its first expert's number."""
        self._starts.append(self._starts[-1] + experts)
        self._shares = np.pad(self._shares, ((0, 0), (0, experts)))
        self._chances = np.pad(self._chances, (0, experts), constant_values=LEAST_CHANCE)
        self._seen = np.pad(self._seen, (0, experts), constant_values=-np.inf)
        return self._starts[-2]

    def observe(self, layer: int, choices: Choices) -> None:
        """Records a turn.

        Turns are worked in several at a time, since each layer's weights flush numpy from the CPU's cache.
        """
        self._pending.append((layer, choices))
        if len(self._pending) >= len(self._starts):
            self._catch_up()

    def _catch_up(self) -> None:
        for layer, choices in self._pending:
            self._learn(layer, choices)
        self._pending.clear()

    def _learn(self, layer: int, choices: Choices) -> None:
        own = slice(self._starts[layer], self._starts[layer + 1])
        counts = np.bincount(choices.ravel(), minlength=own.stop - own.start)
        rows = max(1, len(choices))
        shares = self._shares[:, own]
        shares += (1 - self._decays**rows)[:, None] * (counts / rows - shares)
        self._chances[own] = self._weights @ shares + LEAST_CHANCE
        self._clock += 1
        self._lap = min(len(self._starts) - 1, self._clock - self._seen[own.start])
        self._seen[own] = self._clock

    def furthest_first(self, experts: Collection[int]) -> list[int]:
        """Sorts experts by the laps that are likely to pass before each is chosen.

        Layers take turns, so the one that ran longest ago is the next. That is the very one which LRU
        would empty. A layer that has missed its turn, such as an encoder's, counts as ever further off.
        """
        self._catch_up()
        numbers = np.fromiter(experts, np.intp, len(experts))
        ago = np.minimum(self._clock - self._seen[numbers], self._clock) / self._lap
        waits = np.abs(1 - ago) + np.maximum(1, ago) * (1 / self._chances[numbers] - 1)
        order: list[int] = numbers[np.argsort(-waits)].tolist()
        return order


class Successors:
    """Predicts a layer's choices from those of the layer before it, by what has followed them lately."""

    def __init__(self, before: int, after: int) -> None:
        self._chances = np.zeros((before, after), np.float32)
        self._evidence = np.zeros(before, np.float32)

    def observe(self, before: Choices, after: Choices) -> None:
        for earlier, later in zip(before, after, strict=True):
            self._chances[earlier] *= SUCCESSOR_DECAY
            self._chances[earlier[:, None], later] += 1
            self._evidence[earlier] = self._evidence[earlier] * SUCCESSOR_DECAY + 1

    def predict(self, before: Choices) -> list[int]:
        """Returns the experts that are likely to follow, the likeliest first."""
        chances = (self._chances[before] / (self._evidence[before, None] + 1)).mean(axis=1).max(axis=0)
        order = np.argsort(-chances, kind="stable")
        likely: list[int] = order[chances[order] >= LIKELY].tolist()
        return likely
