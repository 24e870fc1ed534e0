"""Guesses that the text goes on as it did at the earlier place that is most like its end."""

import numpy as np

from cluster.ring.head.sequence import Guess, Sequence

WINDOW = 24  # tokens that are compared. They need not all match, so a changed word doesn't lose the place.
_BACK = np.arange(WINDOW)
_WEIGHTS = 0.85**_BACK
SHARPNESS = 2  # how much more a better match's vote counts
MAX_PLACES = 512


class Lookup:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._line = np.full(WINDOW + sequence.limit, -1, np.int32)  # what precedes the start matches nothing
        self._copied = 0  # of the sequence's tokens

    def guess(self) -> Guess | None:
        """The token after the sequence's last guess."""
        new = self._sequence.line(self._copied)
        end = WINDOW + self._copied + len(new)
        self._line[end - len(new) : end], self._copied = new, len(self._sequence.tokens)
        line = self._line[:end]
        tail = self._line[end - 1 - _BACK]
        last = line[WINDOW:-1] == tail[0]
        before = line[WINDOW - 1 : -2] == tail[1]
        places = np.flatnonzero(last | before)
        if len(places) > MAX_PLACES and (both := last & before).any():
            places = np.flatnonzero(both)
        if not len(places):
            return None
        places = places[-MAX_PLACES:] + WINDOW
        scores = (line[places[:, None] - _BACK] == tail) @ _WEIGHTS
        best = len(places) - 1 - int(scores[::-1].argmax())  # the latest of equals
        votes = np.exp(SHARPNESS * scores)
        nexts = line[places + 1]
        share = float(votes[nexts == nexts[best]].sum() / votes.sum())
        strength = float(scores[best]) ** 2.5
        source = "lookup" if line[places[best]] == tail[0] else "lookup past a change"
        return Guess(int(nexts[best]), source, share * strength / (strength + 6))
