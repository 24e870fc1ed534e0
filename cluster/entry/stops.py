"""Cuts a stream of text at the first stop string."""

from collections.abc import Sequence


class StopFilter:
    """Holds back text that may be the start of a stop string, so that none of one is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.found: str | None = None
        self.dropped = ""  # the stop string, and what came with it

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self.held + text
        # The match that completes first, so the result doesn't depend on how the text was divided.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            self.dropped = text[start:]
            self.held = ""
            return text[:start]
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        keep = next(undecided, len(text))
        self.held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held
