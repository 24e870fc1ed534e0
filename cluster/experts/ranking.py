"""From how well each expert suits a prompt to the chosen ones' weights. It has no I/O."""

import math
from collections.abc import Collection, Mapping

TEMPERATURE = 0.1  # an expert whose similarity is lower by this gets 1/e of the weight
# Weights are whole numbers of these parts. So they sum to exactly 1, at any precision, and the last bits of an
# embedding seldom change the mix, which would cost a hit in the prefix cache.
PARTS = 1024


def weigh(matched: Collection[str], similarity: Mapping[str, float], top: int) -> dict[str, float]:
    """The best first. A matching pattern counts as a similarity of 1, and comes before any other."""
    order = sorted({*matched, *similarity}, key=lambda n: (n not in matched, -similarity.get(n, -1), n))
    odds = {
        n: math.exp((1 if n in matched else similarity[n]) / TEMPERATURE) for n in order[: min(top, PARTS)]
    }
    total, spare = sum(odds.values()), PARTS - len(odds)
    parts = {name: 1 + int(spare * odd / total) for name, odd in odds.items()}
    for name in order[: PARTS - sum(parts.values())]:
        parts[name] += 1
    return {name: count / PARTS for name, count in parts.items()}
