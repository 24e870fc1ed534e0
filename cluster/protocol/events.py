"""The one event stream that every API dialect translates from."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, TypeGuard


@dataclass(frozen=True, slots=True)
class Piece:
    """One token, as a client sees it."""

    id: int
    data: bytes  # which may be part of a character
    logprob: float | None  # None only for a prompt's first token
    alternatives: tuple["Piece", ...] = ()  # the likeliest first

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Echo:
    """The whole prompt. It is the first event, if the request asked for it."""

    text: str
    pieces: tuple[Piece, ...] = ()  # one for each token, if the request asked for logprobs


@dataclass(frozen=True, slots=True)
class Text:
    """More of the answer. An answer's first token always makes an event, if only an empty one of these."""

    text: str
    pieces: tuple[Piece, ...] = ()  # the tokens since the last, if the request asked for logprobs


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # calls count from 0, and each one's arguments end before the next starts
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    index: int
    text: str  # more of a JSON object


@dataclass(frozen=True, slots=True)
class Done:
    reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # among the completion's
    stop_string: str | None = None  # the one that ended it, if one did
    prompt_cut: bool = False  # to fit the context


Event = Echo | Text | Reasoning | CallStart | CallArguments | Done


def is_bare_text(event: Event) -> TypeGuard[Text | Reasoning]:
    """Says whether the event is some text or reasoning with no logprobs, as nearly every event is."""
    if isinstance(event, Text):
        return event.text != "" and not event.pieces
    return isinstance(event, Reasoning) and event.text != ""


@dataclass(frozen=True)
class Routing:
    experts: tuple[tuple[str, float], ...]  # each one's name and weight
    seconds: float


@dataclass(frozen=True)
class Answers:
    model: str  # as the reply should name it
    prompts: tuple[tuple[int, ...], ...]
    streams: list[AsyncGenerator[Event, None]]  # each prompt's samples in turn; none has started
    routing: Routing | None = None
