"""Describes a flag of `serve`: what it takes, how `--help` shows it and how it becomes a setting."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any

from cluster.protocol.limits import Limits


class Takes(Enum):
    """The kinds of value that a flag takes."""

    TEXT = "text"
    TEXT_OR_PATH = "text or path"  # text, for which a program may give a Path
    PATH = "path"
    NUMBER = "number"
    NOTHING = "nothing"  # a switch


@dataclass(frozen=True)
class Flag:
    name: str  # the keyword of `ringlet.Node`. The flag and its RINGLET_* variable are spelled from it.
    help: str
    _: KW_ONLY
    takes: Takes = Takes.TEXT
    metavar: str | None = None
    shown_default: str | None = None  # for `--help`, where the default is not a plain value
    repeatable: bool = False
    splits_variable: bool = True  # at white space, if it is repeatable. Otherwise its variable is one value.
    choices: tuple[str, ...] = ()
    limits: Limits | None = None
    keeps_empty: bool = False  # an empty text is a value. Otherwise it leaves the default.
    needs: str = ""  # the flag that it belongs to
    parse: Callable[[Any], Any] | None = None  # turns one value into its setting, or raises SetupError

    @property
    def dashed(self) -> str:
        return self.name.replace("_", "-")
