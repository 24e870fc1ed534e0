"""What an answer can be held to, beside a dialect's own JSON format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Choice:
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Gbnf:
    source: str


@dataclass(frozen=True)
class Constraint:
    form: Regex | Choice | Gbnf | Mapping[str, Any]  # the last is a JSON Schema
    param: str  # the request's field, for errors


@dataclass(frozen=True)
class LineLimits:
    """Where a completion of code ends early. A limit of 0 is none."""

    indent: int = 0  # at a later line that starts with fewer spaces and tabs
    seconds: float = 0  # at the first line break this long after the first token
