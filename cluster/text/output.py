"""Collects what a reader finds in a reply, as events."""

import secrets
from collections.abc import Sequence

from cluster.protocol.events import CallArguments, CallStart, Event, Reasoning, Text
from cluster.protocol.request import Tool

DISARMED = "\ud800"  # stands for a "<" that starts no marker. No decoded text holds a lone surrogate.

_Kind = type[Text] | type[Reasoning] | type[CallArguments]


class Output:
    """Joins each run of text, of reasoning or of arguments into one event."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}  # a call to any other is only text
        self.calls = 0
        self.has_text = False
        self.thinking = False
        self._events: list[Event] = []
        self._kind: _Kind = Text
        self._run: list[str] = []  # of that kind, and not yet in an event

    def text(self, text: str) -> None:
        if text:
            self.has_text = True
        self._add(Text, text)

    def reasoning(self, text: str) -> None:
        self._add(Reasoning, text)

    def call(self, name: str) -> None:
        self._end_run()
        self._events.append(CallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._add(CallArguments, text)

    def drain(self) -> list[Event]:
        self._end_run()
        events = self._events
        self._events = []
        return events

    def _add(self, kind: _Kind, text: str) -> None:
        if not text:
            return
        if kind is not self._kind:
            self._end_run()
            self._kind = kind
        self._run.append(text)

    def _end_run(self) -> None:
        if not self._run:
            return
        text = "".join(self._run).replace(DISARMED, "<")
        self._run.clear()
        if self._kind is Text:
            self._events.append(Text(text))
        elif self._kind is Reasoning:
            self._events.append(Reasoning(text))
        else:
            self._events.append(CallArguments(self.calls - 1, text))
