"""A response's output items. Each words one part of the transcript, and the events that build it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from cluster.api.fields import Json
from cluster.api.responses.built_in import BuiltInTool
from cluster.api.responses.tools import CustomTool, Offered, custom_input
from cluster.api.transcript import Part, scored
from cluster.protocol.events import Piece

Events = Iterator[tuple[str, Json]]  # each one's type, less "response.", and its own fields


class OutputItem(ABC):
    prefix: str
    held = False  # its type is known only at its end, so it is announced then

    def __init__(self, part: Part) -> None:
        self.part = part
        self.id = f"{self.prefix}_{secrets.token_hex(12)}"

    def json(self, status: str) -> Json:
        """Describes the item. One in progress is empty, since its text follows in deltas."""
        return {"id": self.id, "status": status, **self._fields(status != "in_progress")}

    @abstractmethod
    def _fields(self, filled: bool) -> Json: ...

    def opening(self) -> Events:
        yield from ()

    @abstractmethod
    def delta(self, text: str, pieces: Sequence[Piece]) -> Events: ...

    @abstractmethod
    def closing(self) -> Events: ...


class MessageOutput(OutputItem):
    prefix = "msg"

    def _fields(self, filled: bool) -> Json:
        content = [_output_text(self.part.text, self.part.pieces)] if filled else []
        return {"type": "message", "role": "assistant", "content": content}

    def opening(self) -> Events:
        yield "content_part.added", {"content_index": 0, "part": _output_text("", ())}

    def delta(self, text: str, pieces: Sequence[Piece]) -> Events:
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": list(map(scored, pieces))}

    def closing(self) -> Events:
        part = _output_text(self.part.text, self.part.pieces)
        yield "output_text.done", {"content_index": 0, "text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", {"content_index": 0, "part": part}


def _output_text(text: str, pieces: Sequence[Piece]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(map(scored, pieces))}


class ReasoningOutput(OutputItem):
    prefix = "rs"
    field = "content"
    kind = "reasoning_text"
    part_event = "content_part"
    text_event = "reasoning_text"

    def _fields(self, filled: bool) -> Json:
        return {
            "type": "reasoning",
            "summary": [],
            self.field: [self._part(self.part.text)] if filled else [],
        }

    def opening(self) -> Events:
        yield self._event(f"{self.part_event}.added", part=self._part(""))

    def delta(self, text: str, pieces: Sequence[Piece]) -> Events:
        yield self._event(f"{self.text_event}.delta", delta=text)

    def closing(self) -> Events:
        yield self._event(f"{self.text_event}.done", text=self.part.text)
        yield self._event(f"{self.part_event}.done", part=self._part(self.part.text))

    def _part(self, text: str) -> Json:
        return {"type": self.kind, "text": text}

    def _event(self, kind: str, **fields: object) -> tuple[str, Json]:
        return kind, {f"{self.field}_index": 0, **fields}


class SummaryOutput(ReasoningOutput):
    """The whole reasoning, as a summary. A client that asks for one looks nowhere else."""

    field = "summary"
    kind = "summary_text"
    part_event = "reasoning_summary_part"
    text_event = "reasoning_summary_text"


class FunctionOutput(OutputItem):
    prefix = "fc"

    def __init__(self, part: Part, offered: Offered | None) -> None:
        super().__init__(part)
        self._call = {"call_id": part.id, "name": offered.tool.name if offered else part.name}
        if offered and offered.namespace:
            self._call["namespace"] = offered.namespace

    def _fields(self, filled: bool) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.part.text if filled else ""}

    def delta(self, text: str, pieces: Sequence[Piece]) -> Events:
        yield "function_call_arguments.delta", {"delta": text}

    def closing(self) -> Events:
        yield "function_call_arguments.done", {"name": self._call["name"], "arguments": self.part.text}


class CustomOutput(FunctionOutput):
    """A call of a custom tool. Its input is inside a JSON string until the call ends, so it comes whole."""

    prefix = "ctc"

    def _fields(self, filled: bool) -> Json:
        return {
            "type": "custom_tool_call",
            **self._call,
            "input": custom_input(self.part.text) if filled else "",
        }

    def delta(self, text: str, pieces: Sequence[Piece]) -> Events:
        yield from ()

    def closing(self) -> Events:
        text = custom_input(self.part.text)
        yield "custom_tool_call_input.delta", {"delta": text}
        yield "custom_tool_call_input.done", {"input": text}


class BuiltInOutput(FunctionOutput):
    """A call of a built-in tool. If its arguments don't fit that tool's item, it stays a function's call."""

    held = True

    def __init__(self, part: Part, tool: BuiltInTool) -> None:
        super().__init__(part, None)
        self._tool = tool

    def json(self, status: str) -> Json:
        fields = self._tool.call_fields(self.part.text)
        if fields is None:
            return super().json(status)
        status = (
            "in_progress" if status == "in_progress" else "completed"
        )  # even if the answer was cut after it
        return {"id": self.id, "status": status, "call_id": self.part.id, **fields}

    def delta(self, text: str, pieces: Sequence[Piece]) -> Events:
        yield from ()

    def closing(self) -> Events:
        if self._tool.call_fields(self.part.text) is None:
            yield from super().delta(self.part.text, ())
            yield from super().closing()


def item_for(part: Part, tools: dict[str, Offered], summarise: bool) -> OutputItem:
    if part.kind == "text":
        return MessageOutput(part)
    if part.kind == "reasoning":
        return SummaryOutput(part) if summarise else ReasoningOutput(part)
    offered = tools.get(part.name)
    if offered and isinstance(offered.tool, CustomTool):
        return CustomOutput(part, offered)
    if offered and isinstance(offered.tool, BuiltInTool):
        return BuiltInOutput(part, offered.tool)
    return FunctionOutput(part, offered)
