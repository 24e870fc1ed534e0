"""Reads text that is still arriving."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]  # it yields to wait for more text
Sink = Callable[[str], None]


class Scanner:
    """A step waits until no further text could change its result, so how the text is divided never matters.

    A reader backs up by setting `at`.
    """

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def more(self) -> Step[bool]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at < len(self.text)

    def peek(self, *options: str) -> Step[str]:
        """The option that comes next, or "". None of them may be the start of another."""
        while True:
            for option in options:
                if self.text.startswith(option, self.at):
                    return option
            if not self._may_become(options, self.at):
                return ""
            yield

    def take(self, *options: str) -> Step[str]:
        found = yield from self.peek(*options)
        self.at += len(found)
        return found

    def skip_space(self) -> Step[None]:
        while (yield from self.more()) and self.text[self.at].isspace():
            self.at += 1

    def token(self, *options: str) -> Step[str]:
        """`take`, after any white space. If no option follows, the space stays unread."""
        start = self.at
        yield from self.skip_space()
        found = yield from self.take(*options)
        if not found:
            self.at = start
        return found

    def until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Step[str]:
        """Passes text on up to the first marker, and gives that marker, or "" at the end.

        The marker stays unread, and with `trim` so does the white space before it.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        longest = max(map(len, markers), default=0)
        while True:
            match = pattern.search(self.text, self.at)
            end = match.start() if match else len(self.text)
            tail = range(max(self.at, len(self.text) - longest), end)
            certain = next((at for at in tail if self._may_become(markers, at)), end)
            passed = self.text[self.at : certain]
            if trim and (match or not self.ended):
                passed = passed.rstrip()
            self.at += len(passed)
            sink(passed)
            if match and certain == end:
                return match[0]
            if self.ended:
                return ""
            yield

    def json(self, sink: Sink, markers: Sequence[str]) -> Step[bool]:
        """Passes on one JSON object, array or string, unchecked. False if the end or a marker cuts it short."""
        depth = 0
        quoted = False
        escaped = False
        while (yield from self.more()):
            if not quoted and (yield from self.peek(*markers)):
                break
            character = self.text[self.at]
            self.at += 1
            sink(character)
            if quoted:
                quoted = escaped or character != '"'
                escaped = not escaped and character == "\\"
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if depth <= 0 and not quoted:
                return True
        return False

    def _may_become(self, options: Sequence[str], at: int) -> bool:
        left = len(self.text) - at
        return not self.ended and any(left < len(o) and o.startswith(self.text[at:]) for o in options)
