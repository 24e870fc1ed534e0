"""Ollama's `keep_alive`: a number of seconds, or a duration as Go writes one."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from cluster.config.durations import LEAST_SECONDS, MOST_SECONDS, seconds_in
from topology.idling import FOREVER


def parse_duration(value: Any) -> Any:
    """Turns a text into seconds. One that is no duration is ignored, as in release 70dc826."""
    return seconds_in(value) if isinstance(value, str) else value


def idle_limit(keep_alive: float) -> float:
    """Returns the value for `Model.keep_alive`."""
    return max(keep_alive, LEAST_SECONDS) if 0 <= keep_alive <= MOST_SECONDS else FOREVER


KeepAlive = Annotated[
    float | None,
    BeforeValidator(parse_duration, json_schema_input_type=float | str | None),
    Field(description="The idle time after which the model is unloaded. A negative one means never."),
]
