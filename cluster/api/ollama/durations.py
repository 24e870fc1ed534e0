"""Ollama's `keep_alive`: a number of seconds, or a duration as Go writes one."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

LEAST_SECONDS = 1.0  # so that a model isn't loaded again between two requests of one burst
MOST_SECONDS = 1e9  # a longer time means never, as Go's largest duration does

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_LONGEST = 100


def parse_duration(value: Any) -> Any:
    """Turns a text into seconds. One that is no duration is ignored, as in release 70dc826."""
    if not isinstance(value, str):
        return value
    sign = -1 if value.startswith("-") else 1
    text = value[1:] if value.startswith(("+", "-")) else value
    if len(text) <= _LONGEST:
        if re.fullmatch(_NUMBER, text):
            return sign * float(text)
        if text and not _TERM.sub("", text):
            return sign * math.fsum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text))
    return None


def idle_limit(keep_alive: float) -> float:
    """Returns the value for `Model.keep_alive`."""
    return max(keep_alive, LEAST_SECONDS) if 0 <= keep_alive <= MOST_SECONDS else 0


KeepAlive = Annotated[
    float | None,
    BeforeValidator(parse_duration, json_schema_input_type=float | str | None),
    Field(description="The idle time after which the model is unloaded. A negative one means never."),
]
