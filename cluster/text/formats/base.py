"""What a format of tool calls must supply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from cluster.protocol.request import Call, Tool
from cluster.text.lark import Lark
from cluster.text.output import Output
from cluster.text.prose import Prose
from cluster.text.scanner import Scan, Scanner

TAG = re.compile(r"<[^<>\s]+>")


class Fit(IntEnum):
    NONE = 0
    BUT_FOR_SPACE = 1
    EXACT = 2


@dataclass(frozen=True)
class Demand:
    """The calls that a grammar allows."""

    tools: Sequence[Tool]
    many: bool
    marked: bool  # the answer may be JSON instead, so a call must not start as JSON does
    prose: Prose | None = None  # that may come before the first call

    def opening(self, lark: Lark, text: str) -> str:
        """Matches the text with which the first call starts."""
        return self.prose.through(text) if self.prose else lark.literal(text)


class Format(ABC):
    name: str
    sign: str  # a regular expression, found in what a template of this format makes of tools and calls
    openers: tuple[str, ...]  # each may start a call, anywhere in the answer
    markers: tuple[str, ...]  # all that may be special tokens
    unmarked: tuple[str, ...] = ()  # each may start a call too, but only as the answer's first text
    exact = False  # its models never spell out a marker that has a token, unless they are quoting it

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def fit(self, rendered: str, call: Call) -> Fit:
        """Says how well the format fits what a template made of a tool and of that call to it."""
        return Fit.EXACT if re.search(self.sign, rendered) else Fit.NONE

    @abstractmethod
    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        """Reads the calls at an opener. If it reports none, the caller backs up and takes it all as text."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Writes calls as the model would have, for a template that leaves earlier calls out."""

    @abstractmethod
    def expression(self, lark: Lark, demand: Demand) -> str:
        """Matches one call or, if the demand and the format allow, more."""

    def call_id(self, given: str, name: str, number: int) -> str:
        """Returns an id that the template accepts. `number` counts the chat's calls."""
        return given
