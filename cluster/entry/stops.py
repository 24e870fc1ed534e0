"""Cuts a stream of text at the first stop string."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

# A special token has no text. One that a stop string names passes through the answer's text as a mark, which is
# a lone surrogate, since no decoded text holds one.
MARKS = range(0xDC00, 0xE000)
NO_MARKS = dict.fromkeys(MARKS)


@dataclass(frozen=True)
class Stops:
    """A request's stop strings, each as it is spelled and with marks for its special tokens."""

    strings: tuple[str, ...] = ()
    marks: Mapping[int, str] = field(default_factory=dict)  # by token
    spellings: Mapping[int, str] = field(default_factory=dict)  # by a mark's code point

    @classmethod
    def of(cls, stops: Sequence[str], special_tokens: Mapping[str, int]) -> Self:
        spelled = [stop for stop in stops if stop]
        marked = spelled
        marks = {}
        spellings = {}
        named = [text for text in special_tokens if any(text in stop for stop in spelled)]
        for code, text in zip(MARKS, sorted(named, key=len, reverse=True), strict=False):
            marks[special_tokens[text]] = chr(code)
            spellings[code] = text
            marked = [stop.replace(text, chr(code)) for stop in marked]
        return cls(tuple(dict.fromkeys(spelled + marked)), marks, spellings)

    def spelled(self, text: str) -> str:
        return text.translate(self.spellings) if self.marks else text

    def unmarked(self, text: str) -> str:
        return text.translate(NO_MARKS) if self.marks else text


class _Matcher:
    """Knuth-Morris-Pratt for one stop string. Its table grows only as far as the text has matched."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0  # characters of the stop string, with which the text ends
        self._borders = [0, 0]  # for each start of the stop string, the longest shorter start that ends it

    def find_end(self, text: str) -> int | None:
        """Reads more text, and returns where in it the stop string is completed, if it is."""
        if not self.matched and self.stop[0] not in text:
            return None
        for at, character in enumerate(text):
            self.matched = self._step(self.matched, character)
            if self.matched == len(self.stop):
                return at + 1
            if self.matched == len(self._borders):
                self._borders.append(self._step(self._borders[-1], self.stop[self.matched - 1]))
        return None

    def _step(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._borders[matched]
        return matched + 1 if self.stop[matched] == character else 0


class StopFilter:
    """Holds back text that may be the start of a stop string, so that none of one is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._matchers = [_Matcher(stop) for stop in stops if stop]
        self._initials = {matcher.stop[0] for matcher in self._matchers}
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
        whole = self.held + text
        matches = []
        for matcher in self._matchers:
            end = matcher.find_end(text)
            if end is not None:
                end += len(self.held)
                matches.append((end, end - len(matcher.stop)))
        if matches:
            # The match that completes first, so the result doesn't depend on how the text was divided.
            end, start = min(matches)
            self.found = whole[start:end]
            self.dropped = whole[start:]
            self.held = ""
            return whole[:start]
        undecided = len(whole) - max((matcher.matched for matcher in self._matchers), default=0)
        self.held = whole[undecided:]
        return whole[:undecided]

    def flush(self) -> str:
        held = self.held
        if held:
            self.held = ""
            for matcher in self._matchers:
                matcher.matched = 0
        return held
