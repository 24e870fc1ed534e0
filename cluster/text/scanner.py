"""Reads text that is still arriving."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]  # it yields to wait for more text
Sink = Callable[[str], None]


class Scanner:
    """Scans a stream of text. A scan waits until no further text could change its result.

    So how the text is divided never matters. A reader backs up by setting `at`. Text that has been read is put
    aside until then, so that new text costs the same however much came before it.
    """

    def __init__(self) -> None:
        self.ended = False
        self.furthest = 0  # from which a reader has backed up
        self.backed_up = 0  # characters, in all
        self._aside: list[str] = []
        self._aside_length = 0
        self._text = ""  # all that follows the text put aside
        self._next = 0  # in `_text`

    @property
    def at(self) -> int:
        """How many characters have been read."""
        return self._aside_length + self._next

    @at.setter
    def at(self, position: int) -> None:
        self.furthest = max(self.furthest, self.at)
        self.backed_up += max(0, self.at - position)
        restored = [self._text]
        while position < self._aside_length:
            restored.append(self._aside.pop())
            self._aside_length -= len(restored[-1])
        self._text = "".join(reversed(restored))
        self._next = position - self._aside_length

    def add(self, text: str) -> None:
        if self._next:
            self._aside.append(self._text[: self._next])
            self._aside_length += self._next
        self._text = self._text[self._next :] + text
        self._next = 0

    def read_since(self, start: int) -> str:
        """Returns the text that has been read since `at` was `start`."""
        end = self.at
        self.at = start
        first = self._next
        self.at = end
        return self._text[first : self._next]

    def unread(self) -> str:
        return self._text[self._next :]

    def more(self) -> Scan[bool]:
        """Waits for a character. Returns False if the text ends first."""
        while self._next == len(self._text) and not self.ended:
            yield
        return self._next < len(self._text)

    def peek(self, *options: str) -> Scan[str]:
        """Returns the option that comes next, or "". None of them may be the start of another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._next):
                    return option
            if not self._may_become(options, self._next):
                return ""
            yield

    def take(self, *options: str) -> Scan[str]:
        """Reads and returns the option that comes next, or returns ""."""
        found = yield from self.peek(*options)
        self._next += len(found)
        return found

    def skip_space(self) -> Scan[None]:
        while (yield from self.more()) and self._text[self._next].isspace():
            self._next += 1

    def token(self, *options: str) -> Scan[str]:
        """Takes an option after any white space. If no option follows, the space stays unread."""
        start = self.at
        yield from self.skip_space()
        found = yield from self.take(*options)
        if not found:
            self.at = start
        return found

    def until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Scan[str]:
        """Passes text on up to the first marker, and returns that marker, or "" at the end.

        The marker stays unread, and with `trim` so does the white space before it.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        initials = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        space: list[str] = []  # read, but passed on only if more text follows it
        while True:
            end = len(self._text)
            marker = ""
            if initials.search(self._text, self._next):
                end, marker = self._find(pattern, markers)
            passed = self._text[self._next : end]
            self._next += len(passed)
            at_end = self.ended and not marker
            kept = passed.rstrip() if trim and not at_end else passed
            if kept or at_end:
                sink("".join(space) + kept)
                space.clear()
            if len(kept) < len(passed):
                space.append(passed[len(kept) :])
            if marker or at_end:
                self.at -= sum(map(len, space))
                return marker
            yield

    def json(self, sink: Sink, markers: Sequence[str]) -> Scan[bool]:
        """Passes on one JSON object, array or string, unchecked. Returns False if the end or a marker cuts it short."""
        initials = {marker[0] for marker in markers}
        depth = 0
        quoted = False
        escaped = False
        while (yield from self.more()):
            character = self._text[self._next]
            if not quoted and character in initials and (yield from self.peek(*markers)):
                break
            self._next += 1
            sink(character)
            if quoted:
                quoted = escaped or character != '"'
                escaped = not escaped and character == "\\"
            elif character == '"':
                quoted = True
            elif character in "{[":
                depth += 1
            elif character in "}]":
                depth -= 1
            if depth <= 0 and not quoted:
                return True
        return False

    def _find(self, pattern: re.Pattern[str], markers: Sequence[str]) -> tuple[int, str]:
        """Returns the first place where a marker starts or yet may, and the marker if that is certain."""
        match = pattern.search(self._text, self._next)
        end = match.start() if match else len(self._text)
        longest = max(map(len, markers))
        for at in range(max(self._next, len(self._text) - longest), end):
            if self._may_become(markers, at):
                return at, ""
        return end, match[0] if match else ""

    def _may_become(self, options: Sequence[str], at: int) -> bool:
        if self.ended:
            return False
        left = len(self._text) - at
        return any(left < len(option) and option.startswith(self._text[at:]) for option in options)
