"""Gathers one answer's events."""

import math
from dataclasses import dataclass, field
from typing import Literal

from cluster.protocol.events import CallArguments, CallStart, Done, Echo, Event, Piece, Reasoning, Text

Kind = Literal["text", "reasoning", "call"]

LEAST_LOGPROB = -9999.0  # JSON has no infinity. OpenAI sends this.


@dataclass
class Part:
    """A run of text or of reasoning, or one call."""

    kind: Kind
    id: str = ""  # a call's
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Joins the fragments. A call's text is its arguments."""
        return "".join(self.fragments)


class Transcript:
    """All that one answer has said so far."""

    def __init__(self) -> None:
        self.echo = Echo("")
        self.parts: list[Part] = []  # in the model's order. A finished answer has at least one.
        self.calls: list[Part] = []
        self.pieces: list[Piece] = []
        self.done: Done | None = None

    def add(self, event: Event) -> None:
        # This runs for every token, and `match` takes several times as long as `isinstance`.
        if isinstance(event, Text):
            self._extend("text", event.text)
            if event.pieces:
                self._add_pieces(event.pieces)
        elif isinstance(event, Reasoning):
            self._extend("reasoning", event.text)
        elif isinstance(event, CallArguments):
            self.calls[event.index].fragments.append(event.text)
        elif isinstance(event, CallStart):
            call = Part("call", event.id, event.name)
            self.parts.append(call)
            self.calls.append(call)
        elif isinstance(event, Echo):
            self.echo = event
        else:
            self.done = event
            self.parts = self.parts or [Part("text")]

    def _extend(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind))
        self.parts[-1].fragments.append(text)

    def _add_pieces(self, pieces: tuple[Piece, ...]) -> None:
        self.pieces += pieces
        if self.parts and self.parts[-1].kind == "text":
            self.parts[-1].pieces += pieces

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def end(self) -> Done:
        assert self.done, "the answer is still running"
        return self.done


def logprob(piece: Piece) -> float:
    """Returns a logprob that JSON can hold. A prompt's first token is given, so it is certain."""
    value = piece.logprob or 0.0
    return max(value, LEAST_LOGPROB) if math.isfinite(value) else LEAST_LOGPROB


def spelling(piece: Piece) -> str:
    """Spells a token for dialects that key tokens by text. Parts of characters get OpenAI's notation."""
    try:
        return piece.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece.data)


def ranked(pieces: tuple[Piece, ...]) -> dict[str, float]:
    """Maps spellings to logprobs. Of two tokens with one spelling, the first stays."""
    found: dict[str, float] = {}
    for piece in pieces:
        found.setdefault(spelling(piece), logprob(piece))
    return found


def scored(piece: Piece) -> dict[str, object]:
    """Describes a token as OpenAI's chat, Responses and Ollama all report it."""

    def one(piece: Piece) -> dict[str, object]:
        return {"token": piece.text, "logprob": logprob(piece), "bytes": list(piece.data)}

    return {**one(piece), "top_logprobs": [one(other) for other in piece.alternatives]}
