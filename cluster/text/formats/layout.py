"""A format that is described by what its calls look like. Its reader, writer and grammar follow from that."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from cluster.protocol.request import Call, Tool
from cluster.text.formats.base import TAG, Demand, Fit, Format
from cluster.text.lark import Lark, either
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner

NUMBER = "$number"
_WORD = re.compile(rf"\{NUMBER}|{TAG.pattern}|<?[^<$\s{{}}\[\]:,]+|\S")


def words(text: str) -> list[str]:
    """Splits a layout's text into what a reader looks for. Models vary the white space between these."""
    return _WORD.findall(text)


def expect(scanner: Scanner, expected: Sequence[str]) -> Scan[bool]:
    """Reads the words in order, and returns False at the first that doesn't come."""
    for word in expected:
        if word == NUMBER:
            while (yield from scanner.take(*"0123456789")):
                pass
        elif not (yield from scanner.token(word)):
            return False
    return True


def _skip(scanner: Scanner, expected: Sequence[str]) -> Scan[None]:
    """Reads those of the words that come."""
    for word in expected:
        yield from scanner.token(word)


class Notation(ABC):
    """How a call's arguments are written."""

    opener: str  # what the arguments start with
    optional = False  # no arguments are written as nothing at all
    markers: tuple[str, ...] = ()  # all that may be special tokens

    @abstractmethod
    def read(self, scanner: Scanner, output: Output, tool: Tool, markers: Sequence[str]) -> Scan[bool]:
        """Passes the arguments on as JSON. Returns False if the end, or one of the markers, cuts them short."""

    @abstractmethod
    def write(self, arguments: str) -> str:
        """Writes arguments that are given as JSON."""

    @abstractmethod
    def expression(self, lark: Lark, tool: Tool) -> str:
        """Matches arguments that follow the tool's schema."""


class Json(Notation):
    opener = "{"

    def read(self, scanner: Scanner, output: Output, tool: Tool, markers: Sequence[str]) -> Scan[bool]:
        return (yield from scanner.json(output.arguments, markers))

    def write(self, arguments: str) -> str:
        return arguments

    def expression(self, lark: Lark, tool: Tool) -> str:
        return lark.arguments(tool)


class Layout(Format):
    def __init__(
        self,
        name: str,
        *,
        call: str,
        arguments: Notation | None = None,
        start: str = "",
        between: str | None = "",
        end: str = "",
        ids: str = "",
        tokens: tuple[str, ...] = (),
        sign: str = "",
        optional_opener: bool = False,
    ) -> None:
        """A reply's calls are `start`, each `call` with `between` between them, and `end`.

        `call` holds `$name`, then `$arguments`, and perhaps the call's `$number`. Arguments are JSON by default.
        `between` is None if a reply has one call at most.
        `ids` is the form that the template wants ids in, with `$name` and `$number`.
        `tokens` are special tokens that aren't whole tags.
        `sign` finds a template that doesn't write its calls just so.
        With `optional_opener`, models often leave out the first tag of a call.
        """
        self.name = name
        self.sign = sign
        self._notation = arguments or Json()
        self._start = start
        self._head, self._tail = call.split("$arguments")
        self._between = between
        self._end = end
        self._ids = ids
        self._optional_opener = optional_opener
        before, after = self._head.split("$name")
        self._before_name = words(before)
        self._after_name = words(after)
        self._name_ends = (
            "\n",
            " ",
            *(self._after_name[:1] or [self._notation.opener, *words(self._tail)[:1]]),
        )
        self.openers = tuple(words(start + before)[: 2 if optional_opener else 1])
        tags = TAG.findall(" ".join([start, before, after, self._tail, end]))
        self.markers = tuple(dict.fromkeys([*tags, *tokens, *self._notation.markers]))

    def fit(self, rendered: str, call: Call) -> Fit:
        written = self.write([call])
        if written in rendered or (self.sign and re.search(self.sign, rendered)):
            return Fit.EXACT
        return Fit.BUT_FOR_SPACE if "".join(written.split()) in "".join(rendered.split()) else Fit.NONE

    def call_id(self, given: str, name: str, number: int) -> str:
        return _filled(self._ids, name, number) if self._ids else given

    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        if not (yield from expect(scanner, words(self._start))):
            return
        whole = True
        end = scanner.at
        while whole:
            tool = yield from self._read_head(scanner, output)
            if tool is None:
                break
            output.call(tool.name)
            whole = yield from self._notation.read(scanner, output, tool, self.markers)
            yield from _skip(scanner, words(self._tail))
            end = scanner.at
            yield from _skip(scanner, words(self._between or ""))
        scanner.at = end
        yield from _skip(scanner, words(self._end))

    def _read_head(self, scanner: Scanner, output: Output) -> Scan[Tool | None]:
        """Reads a call up to its arguments, and returns its tool, or None if this is no call to one of ours."""
        before = self._before_name
        if self._optional_opener:
            yield from scanner.token(before[0])
            before = before[1:]
        if not (yield from expect(scanner, before)):
            return None
        names = {name + end: name for name in output.tools for end in self._name_ends}
        found = yield from scanner.token(*names)
        if not found:
            return None
        scanner.at -= len(found) - len(names[found])
        if not (yield from expect(scanner, self._after_name)):
            return None
        if not self._notation.optional:
            yield from scanner.skip_space()
            if not (yield from scanner.peek(self._notation.opener)):
                return None
        return output.tools[names[found]]

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            _filled(self._head, call.name, number) + self._notation.write(call.arguments) + self._tail
            for number, call in enumerate(calls)
        )
        between = self._end + self._start if self._between is None else self._between
        return self._start + between.join(written) + self._end

    def expression(self, lark: Lark, demand: Demand) -> str:
        before, after = self._head.split("$name")
        calls = []
        for tool in demand.tools:
            first, *others = after.split(NUMBER)
            head = _numbered(lark, lark.literal(tool.name + first), others)
            calls.append(f"{head} {self._notation.expression(lark, tool)}")
        rest = lark.rule(f"{either(calls)} {lark.literal(self._tail)}")  # of a call, from its name on
        first, *others = before.split(NUMBER)
        opening = _numbered(lark, demand.opening(lark, self._start + first), others)
        more = ""
        if demand.many and self._between is not None:
            # Some models end their last line too, which must not commit them to another call.
            last = ' "\\n"?' if self._between == "\n" and not self._end else ""
            again = _numbered(lark, lark.literal(first), others)
            more = f"({lark.literal(self._between)} {again} {rest})*{last}"
        return f"{opening} {rest} {more} {lark.literal(self._end)}"


def _numbered(lark: Lark, first: str, others: Sequence[str]) -> str:
    """Matches an expression, and then each of the texts after a call's number."""
    return " /[0-9]{1,4}/ ".join([first, *map(lark.literal, others)])


def _filled(text: str, name: str, number: int) -> str:
    return text.replace(NUMBER, str(number)).replace("$name", name)
