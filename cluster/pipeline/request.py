"""The one request type and event stream that every API dialect translates to and from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cluster.pipeline.job import Sampling


@dataclass(frozen=True)
class Chat:
    messages: tuple[Mapping[str, Any], ...]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


Prompt = Chat | str | tuple[int, ...]


@dataclass(frozen=True)
class Request:
    prompts: tuple[Prompt, ...]
    sampling: Sampling
    model: str = ""  # empty for the cluster's default
    samples: int = 1  # answers to each prompt
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Done:
    reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


Event = Text | Done
