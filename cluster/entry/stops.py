"""Cuts a stream of text at the first stop string."""

from collections.abc import Sequence


class StopFilter:
    """Holds back text that may be the start of a stop string, so that none of one is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self.held = ""
        self.found: str | None = None
        self.dropped = ""  # the stop string, and what came with it

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def passes(self, text: str) -> bool:
        """Says quickly whether `add` is sure to return the text as it is, and to change nothing."""
        return not self.held and self.found is None and self._initials.isdisjoint(text)

    def add(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if self.stopped:
            return ""
        text = self.held + text
        places = ((text.find(stop), stop) for stop in self._stops)
        matches = [(start + len(stop), start) for start, stop in places if start >= 0]
        if matches:
            # The match that completes first, so the result doesn't depend on how the text was divided.
            end, start = min(matches)
            self.found = text[start:end]
            self.dropped = text[start:]
            self.held = ""
            return text[:start]
        undecided = self._first_undecided(text)
        self.held = text[undecided:]
        return text[:undecided]

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held

    def _first_undecided(self, text: str) -> int:
        for at, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
