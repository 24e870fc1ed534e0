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
        """For a call, its arguments."""
        return "".join(self.fragments)


class Transcript:
    def __init__(self) -> None:
        self.echo = Echo("")
        self.parts: list[Part] = []  # in the model's order. A finished answer has at least one.
        self.pieces: list[Piece] = []
        self.done: Done | None = None

    def add(self, event: Event) -> None:
        match event:
            case Echo():
                self.echo = event
            case Text(text, pieces):
                self.pieces += pieces
                if text:
                    self._extend("text", text)
                if self.parts and self.parts[-1].kind == "text":
                    self.parts[-1].pieces += pieces
            case Reasoning(text) if text:
                self._extend("reasoning", text)
            case CallStart(_, identifier, name):
                self.parts.append(Part("call", identifier, name))
            case CallArguments(index, text):
                self.calls[index].fragments.append(text)
            case Done():
                self.done = event
                self.parts = self.parts or [Part("text")]

    def _extend(self, kind: Kind, text: str) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(Part(kind))
        self.parts[-1].fragments.append(text)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def end(self) -> Done:
        assert self.done, "the answer is still running"
        return self.done


def logprob(piece: Piece) -> float:
    """A prompt's first token is given, so it is certain."""
    value = piece.logprob or 0.0
    return max(value, LEAST_LOGPROB) if math.isfinite(value) else LEAST_LOGPROB


def spelling(piece: Piece) -> str:
    """For dialects that key tokens by text. Parts of characters stay distinct, in OpenAI's notation."""
    try:
        return piece.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece.data)


def ranked(pieces: tuple[Piece, ...]) -> dict[str, float]:
    """Of two tokens with one spelling, the first stays."""
    found: dict[str, float] = {}
    for piece in pieces:
        found.setdefault(spelling(piece), logprob(piece))
    return found


def scored(piece: Piece) -> dict[str, object]:
    """A token as OpenAI's chat, Responses and Ollama all report it."""

    def one(piece: Piece) -> dict[str, object]:
        return {"token": piece.text, "logprob": logprob(piece), "bytes": list(piece.data)}

    return {**one(piece), "top_logprobs": [one(other) for other in piece.alternatives]}
