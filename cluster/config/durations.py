"""Lengths of time: a number of seconds, or a duration as Go writes one."""

import math
import re

from cluster.protocol.errors import SetupError

LEAST_SECONDS = 1.0  # so that a model isn't loaded again between two requests of one burst
MOST_SECONDS = 1e9  # a longer time means never, as Go's largest duration does

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_LONGEST = 100


def seconds_in(duration: str) -> float | None:
    """Returns None for a text that is no duration."""
    sign = -1 if duration.startswith("-") else 1
    text = duration[1:] if duration.startswith(("+", "-")) else duration
    if len(text) <= _LONGEST:
        if re.fullmatch(_NUMBER, text):
            return sign * float(text)
        if text and not _TERM.sub("", text):
            return sign * math.fsum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text))
    return None


def parse_idle_unload(text: str) -> float:
    """Returns the seconds, or 0 for never."""
    compact = text.lower().replace(" ", "")
    if compact == "never":
        return 0
    seconds = seconds_in(compact)
    if seconds is None or not LEAST_SECONDS <= seconds <= MOST_SECONDS:
        raise SetupError(
            f"--idle-unload {text!r} is not a time of a second or more; write it like 90s, 15m, 1h30m or never"
        )
    return seconds
