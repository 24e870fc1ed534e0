"""What a format of tool calls must supply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from cluster.protocol.request import Call, Tool
from cluster.text.lark import Lark
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner


@dataclass(frozen=True)
class Demand:
    """The calls that a grammar allows."""

    tools: Sequence[Tool]
    many: bool
    marked: bool  # the answer may be JSON instead, so a call must not start as JSON does


@dataclass(frozen=True)
class Format(ABC):
    name: ClassVar[str]
    sign: ClassVar[
        str
    ]  # a regular expression, found in what a template of this format makes of tools and calls
    openers: ClassVar[tuple[str, ...]]  # each may start a call, anywhere in the answer
    markers: ClassVar[tuple[str, ...]]  # all that may be special tokens
    unmarked: ClassVar[tuple[str, ...]] = ()  # each may start a call too, but only as the answer's first text
    exact = False  # its models never spell out a marker that has a token, unless they are quoting it

    @abstractmethod
    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        """Reads the calls at an opener. If it reports none, the caller backs up and takes it all as text."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Writes calls as the model would have, for a template that leaves earlier calls out."""

    @abstractmethod
    def expression(self, lark: Lark, demand: Demand) -> str:
        """Matches one call or, if the demand and the format allow, more."""

    def call_id(self, given: str) -> str:
        """Returns an id that the template accepts."""
        return given
