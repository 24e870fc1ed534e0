"""Ends a completion of code where its block does, or at a line's end once its time is up."""

import time
from collections.abc import Callable, Sequence

from cluster.entry.stops import StopFilter
from cluster.protocol.constraint import LineLimits

AT_LIMIT = ""  # what is `found` when a limit ends the text. No stop string is empty.


class LineStops(StopFilter):
    """A stop filter with llama-server's `n_indent` and `t_max_predict_ms`. As there, an empty line has no indent."""

    def __init__(
        self, stops: Sequence[str], limits: LineLimits, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(stops)
        self._limits = limits
        self._clock = clock
        self._began: float | None = None
        self._indent: int | None = None  # so far, while a later line has nothing else

    def passes(self, text: str) -> bool:
        return False

    def add(self, text: str) -> str:
        end = self._end_in(text)
        shown = super().add(text[:end])
        if end is not None and not self.stopped:
            shown += self.flush()
            self.found = AT_LIMIT
        return shown

    def _end_in(self, text: str) -> int | None:
        now = self._clock()
        if self._began is None:
            self._began = now
        overdue = 0 < self._limits.seconds < now - self._began
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._limits.indent:
                return at
            elif character == "\n" and overdue:
                return at + 1
            else:
                self._indent = 0 if character == "\n" else None
        return None
