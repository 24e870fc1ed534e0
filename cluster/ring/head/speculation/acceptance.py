"""How often guesses have held."""

import math

from cluster.ring.head.sequence import Guess

PRIOR_WEIGHT = 6


class Rate:
    """Starts from a belief, and then follows about the last `memory` outcomes."""

    def __init__(self, belief: float, memory: int) -> None:
        self.value = belief
        self._weight = PRIOR_WEIGHT
        self._memory = memory

    def add(self, held: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (held - self.value) / self._weight


class Odds:
    """Corrects each source's estimates by the record of its like ones."""

    def __init__(self) -> None:
        self._rates: dict[tuple[str, int], Rate] = {}

    def chance(self, guess: Guess) -> float:
        return self._rate(guess).value

    def add(self, guess: Guess, held: bool) -> None:
        self._rate(guess).add(held)

    def _rate(self, guess: Guess) -> Rate:
        estimate = min(max(guess.estimate, 0.02), 0.98)
        kind = guess.source, round(1.5 * math.log(estimate / (1 - estimate)))
        return self._rates.get(kind) or self._rates.setdefault(kind, Rate(estimate, memory=128))
