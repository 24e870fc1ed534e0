"""Shares the ring's time between prompts and decoding sequences. The head gives it the time.

A prompt's row may cost a hundredth of a decode's lap or a third of it, by the device, the links and the length
of the context. So it times laps with and without prompts, and sizes the chunks to slow a lap by `SLOWDOWN`.
"""

from collections import deque
from dataclasses import dataclass

from cluster.ring.head.scheduler import Step

SLOWDOWN = 2.3  # of a decode's lap, beside prompts
LEAST_ROWS = 4  # so that no timing can starve a prompt
LAPS_BETWEEN_PROBES = 48  # after so many, prompts pause for a lap, which is timed
GAIN = 0.5  # a lap shows the chunks of a lap ago, so a full correction would overshoot


@dataclass(slots=True)
class _Lap:
    began: float
    decodes: int
    is_plain: bool  # it has no draft tokens
    met_prefill: bool


class PrefillShare:
    def __init__(self, frame_tokens: int) -> None:
        self._most_rows = frame_tokens
        self._rows = max(1.0, frame_tokens / 4)
        self._laps = deque[_Lap]()  # one for each frame in flight
        self._prefills_in_flight = deque[bool]()
        self._undisturbed_seconds = 0.0
        self._undisturbed_decodes = 0
        self._laps_until_probe = 0

    @property
    def rows(self) -> int:
        """The most rows of prompts in a frame, while any sequence decodes."""
        return round(self._rows) if self._laps_until_probe > 0 else 0

    def sent(self, step: Step, began: float) -> None:
        if step.prefill_rows:
            for lap in self._laps:
                lap.met_prefill = True
        self._prefills_in_flight.append(step.prefill_rows > 0)
        is_plain = len(step.tokens) == step.decodes + step.prefill_rows
        self._laps.append(_Lap(began, step.decodes, is_plain, met_prefill=any(self._prefills_in_flight)))

    def returned(self, now: float) -> None:
        self._prefills_in_flight.popleft()
        lap = self._laps.popleft()
        seconds = now - lap.began
        if not (lap.decodes and lap.is_plain and seconds > 0):
            return
        if not lap.met_prefill:
            self._undisturbed_seconds = seconds
            self._undisturbed_decodes = lap.decodes
            self._laps_until_probe = LAPS_BETWEEN_PROBES
        elif not _are_alike(lap.decodes, self._undisturbed_decodes):
            self._laps_until_probe = 0  # the lap that was timed says little of this group's
        else:
            self._laps_until_probe -= 1
            correction = min(2.0, max(0.25, SLOWDOWN * self._undisturbed_seconds / seconds))
            self._rows = min(self._most_rows, max(LEAST_ROWS, self._rows * correction**GAIN))


def _are_alike(decodes: int, other: int) -> bool:
    """Says whether two decode groups take about as long. The first few rows mostly wait for the weights."""
    return max(decodes, other) <= 2 * min(decodes, other) + 2
