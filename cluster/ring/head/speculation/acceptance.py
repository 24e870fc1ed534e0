"""How often draft tokens have been accepted."""

import math

from cluster.ring.head.sequence import DraftToken

PRIOR_WEIGHT = 6


class AcceptanceRate:
    """Starts from a prior, and then follows about the last `memory` outcomes."""

    def __init__(self, prior: float, memory: int) -> None:
        self.value = prior
        self._weight = PRIOR_WEIGHT
        self._memory = memory

    def add(self, accepted: bool) -> None:
        outcome = 1.0 if accepted else 0.0
        self._weight = min(self._weight + 1, self._memory)
        self.value += (outcome - self.value) / self._weight


class AcceptanceRates:
    """Calibrates each source's estimates by what became of its earlier tokens with a like estimate."""

    def __init__(self) -> None:
        self._rates: dict[tuple[str, int], AcceptanceRate] = {}

    def chance(self, draft: DraftToken) -> float:
        return self._rate(draft).value

    def add(self, draft: DraftToken, accepted: bool) -> None:
        self._rate(draft).add(accepted)

    def _rate(self, draft: DraftToken) -> AcceptanceRate:
        estimate = min(max(draft.estimate, 0.02), 0.98)
        bucket = draft.source, round(1.5 * math.log(estimate / (1 - estimate)))
        if bucket not in self._rates:
            self._rates[bucket] = AcceptanceRate(estimate, memory=128)
        return self._rates[bucket]
