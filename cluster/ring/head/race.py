"""A short cut to the token that draw.py defines, in a few passes of f32.

Gumbel-max is a race: each token arrives at its noise over its weight, and the first that passes the filters wins.
So only the earliest arrivals matter. One of them is in the nucleus if the heavier tokens fall short of `top_p`, which
takes a sum and no sort. Every comparison allows for rounding, and one that is too close to call gives no winner.
"""

import importlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.protocol.job import Sampling

try:
    _passes: Any = importlib.import_module("cluster.ring.head._race")
except ImportError:  # it was installed without a compiler
    _passes = None

MARGIN = 1 + 1e-4  # a sum of weights has a relative error under 3e-5
EXPECTED_ARRIVALS = 12  # that pass the filters, by the deadline. There is none in one race of e^12.
MAX_ARRIVALS = 4096


class _Field(NamedTuple):
    """The tokens in a race, as _race.c takes them. A token's gap is the top logit less its own, in f32."""

    logits: NDArray[np.float32]
    top: np.float32
    floor: np.float32  # the least logit
    temperature: float
    max_gap: np.float32

    def within(self, gap: np.float32) -> "_Field":
        return self._replace(max_gap=gap)

    def mass(self) -> float:
        """The sum of the weights, of which the top one is 1."""
        return float(_passes.mass(*self))

    def arrivals(self, stream: np.random.SFC64, deadline: float) -> list[tuple[float, int]]:
        """Times and tokens, earliest first, to the deadline at least. It is empty if there are too many."""
        found = np.empty((MAX_ARRIVALS, 2))
        count = _passes.arrivals(*self, *stream.state["state"]["state"].tolist(), deadline, found)
        if count < 0:
            return []
        return sorted((time, int(token)) for time, token in found[:count].tolist())


def clear_winner(
    logits: NDArray[np.float32], best: int, floor: np.float32, settings: Sampling, stream: np.random.SFC64
) -> int | None:
    """Races the tokens whose logits reach `floor`. None if only exact arithmetic can name the winner."""
    if _passes is None:
        return None
    top = logits[best]
    field = _Field(np.ascontiguousarray(logits, np.float32), top, floor, settings.temperature, top - floor)
    nucleus_mass = settings.top_p * field.mass()
    if nucleus_mass * MARGIN < 1:
        return best
    kept_mass = nucleus_mass
    if settings.min_p > 0:
        min_p_gap = -settings.temperature * math.log(min(1, settings.min_p) / MARGIN)
        field = field.within(np.float32(min(min_p_gap, float(field.max_gap))))
        kept_mass = min(nucleus_mass, field.mass())

    deadline = EXPECTED_ARRIVALS / kept_mass
    arrivals = field.arrivals(stream, deadline)
    outside_from = np.float32(np.inf)  # no token with this gap or more is in the nucleus
    for place, (time, token) in enumerate(arrivals):
        gap = top - logits[token]
        if gap >= outside_from:
            continue
        weight = math.exp(-float(gap) / settings.temperature)
        if token != best and weight < settings.min_p * MARGIN:
            return None
        if token != best and settings.top_p < 1:
            # Tokens with its own gap may be ranked on either side of it.
            most_ahead = field.within(gap).mass() * MARGIN - weight
            if most_ahead >= nucleus_mass:
                least_ahead = field.within(np.nextafter(gap, np.float32(-1))).mass() / MARGIN
                if least_ahead < nucleus_mass:
                    return None
                outside_from = gap
                continue
        next_time = arrivals[place + 1][0] if place + 1 < len(arrivals) else deadline
        return token if time * MARGIN < min(next_time, deadline) else None
    return None
