"""Collects what a reader finds in a reply, as events."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from cluster.protocol.events import CallArguments, CallStart, Event, Reasoning, Text
from cluster.protocol.request import Tool

DISARMED = "\ud800"  # stands for a "<" that starts no marker. No decoded text holds a lone surrogate.


class Output:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}  # a call to any other is only text
        self.calls = 0
        self.has_text = False
        self.thinking = False
        self._events: list[Event] = []

    def text(self, text: str) -> None:
        self.has_text |= bool(text)
        self._add(Text(text))

    def reasoning(self, text: str) -> None:
        self._add(Reasoning(text))

    def call(self, name: str) -> None:
        self._events.append(CallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._add(CallArguments(self.calls - 1, text))

    def drain(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def _add(self, event: Text | Reasoning | CallArguments) -> None:
        event = replace(event, text=event.text.replace(DISARMED, "<"))
        if self._events and isinstance(last := self._events[-1], type(event)):
            self._events[-1] = replace(last, text=last.text + event.text)
        elif event.text:
            self._events.append(event)
