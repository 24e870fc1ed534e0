"""A chat's history, and its answers as they reach the terminal."""

import contextlib
import sys
import time
from dataclasses import dataclass, field

from rich.console import Console

from cluster.cli.client import Client, Json
from cluster.cli.terminal import plain


@dataclass
class PrintedAnswer:
    text: str = ""
    tokens: int = 0  # chunks, until the usage says better
    first: float = 0
    last: float = 0
    ending: str = ""  # "stopped", or the API's finish reason

    def summary(self) -> str:
        parts = ["1 token" if self.tokens == 1 else f"{self.tokens} tokens"]
        if self.last > self.first:
            parts.append(f"{(self.tokens - 1) / (self.last - self.first):.1f} a second")
        ending = {"stopped": "stopped", "length": "reached the limit"}.get(self.ending)
        if ending:
            parts.append(ending)
        return ", ".join(parts)


@dataclass
class Conversation:
    client: Client
    fields: Json  # sent with every request
    system: str = ""
    turns: list[Json] = field(default_factory=list)
    images: list[Json] = field(default_factory=list)  # parts for the next message

    def ask(self, question: str) -> PrintedAnswer:
        """Prints the answer as it comes. Ctrl-C stops it, and what had come stays in the history."""
        content = [*self.images, {"type": "text", "text": question}] if self.images else question
        turn = {"role": "user", "content": content}
        self.images = []  # now, so that one which is refused doesn't spoil the next message
        reply = PrintedAnswer()
        system = [{"role": "system", "content": self.system}] if self.system else []
        chunks = self.client.stream(
            "/v1/chat/completions", {**self.fields, "messages": [*system, *self.turns, turn]}
        )
        try:
            with contextlib.closing(chunks), contextlib.closing(_Printer()) as printer:
                for chunk in chunks:
                    _take(chunk, reply, printer)
        except KeyboardInterrupt:
            reply.ending = "stopped"
        finally:
            if reply.text:  # many templates insist that turns alternate
                self.turns += [turn, {"role": "assistant", "content": reply.text}]
        return reply


class _Printer:
    """Prints an answer. Reasoning goes to stderr, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._aside = Console(stderr=True, highlight=False)
        self._reasoning = False
        self._open_line = False

    def reasoning(self, text: str) -> None:
        self._reasoning = True
        self._aside.out(plain(text, keep="\n\t"), style="dim", end="")

    def answer(self, text: str) -> None:
        if self._reasoning:
            self._reasoning = False
            print("\n", file=sys.stderr, flush=True)
        self._open_line = not text.endswith("\n")
        print(plain(text, keep="\n\t"), end="", flush=True)

    def close(self) -> None:
        if self._reasoning or self._open_line:
            print(file=sys.stderr if self._reasoning else sys.stdout, flush=True)


def _take(chunk: Json, reply: PrintedAnswer, printer: _Printer) -> None:
    for choice in chunk["choices"]:
        text = choice["delta"].get("content")
        reasoning = choice["delta"].get("reasoning_content")
        if text or reasoning:
            reply.tokens += 1
            reply.last = time.perf_counter()
            reply.first = reply.first or reply.last
        if reasoning:
            printer.reasoning(reasoning)
        if text:
            reply.text += text
            printer.answer(text)
        reply.ending = choice["finish_reason"] or reply.ending
    usage = chunk.get("usage")
    if usage:
        reply.tokens = usage["completion_tokens"]
