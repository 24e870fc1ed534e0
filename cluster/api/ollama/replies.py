"""Ollama's answers, whole or as lines of JSON."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

from aiohttp import web
from pydantic_core import from_json

from cluster.api.dialect import LINES
from cluster.api.encoding import HOLE, Template, json_line
from cluster.api.fields import Json
from cluster.api.ollama.context import encode_context
from cluster.api.ollama.errors import error_body
from cluster.api.reply import StreamedReply
from cluster.api.transcript import Part, scored
from cluster.protocol.errors import RequestError
from cluster.protocol.events import Answers, Done, Event, Piece, Reasoning, Text, is_bare_text
from cluster.protocol.request import Message

DROPPED_HEADER = "X-Ringlet-Dropped-Messages"


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by these


class OllamaReply(StreamedReply):
    media_type = LINES

    def __init__(self, answers: Answers) -> None:
        super().__init__(answers)
        self.dropped = 0  # messages, for which the context had no room
        self._ready = self.exchange.seconds
        self._first: float | None = None
        self._templates: dict[type[Event], Template] = {}

    @staticmethod
    @abstractmethod
    def content(text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json: ...

    def record(self, index: int, event: Event) -> None:
        super().record(index, event)
        self._first = self._first or self.exchange.seconds

    def headers(self) -> dict[str, str]:
        return {DROPPED_HEADER: str(self.dropped)} if self.dropped else {}

    def response(self) -> web.Response:
        response = super().response()
        response.headers.update(self.headers())
        return response

    def whole(self) -> Json:
        transcript = self.transcripts[0]
        calls, rest = _calls(transcript.calls)
        content = self.content(transcript.text + rest, transcript.reasoning, calls)
        return self._object(content, transcript.pieces) | self._end()

    def chunk(self, index: int, event: Event) -> str:
        if is_bare_text(event):
            return self._text_line(event)
        if isinstance(event, Text) and event.pieces:
            return self._line(self.content(event.text), event.pieces)
        if isinstance(event, Done) and self.transcripts[0].calls:
            # Arguments are an object here, so they come whole.
            calls, rest = _calls(self.transcripts[0].calls)
            return self._line(self.content(rest, calls=calls))
        return ""

    def closing(self) -> str:
        return json_line(self._object(self.content()) | self._end())

    def keep_alive(self) -> str:
        return self._line(self.content())

    def failure(self, error: RequestError) -> str:
        return json_line(error_body(error))

    def _line(self, content: Json, pieces: Sequence[Piece] = ()) -> str:
        return json_line(self._object(content, pieces))

    def _text_line(self, event: Text | Reasoning) -> str:
        fill = self._templates.get(type(event))
        if fill is None:
            content = self.content(HOLE) if isinstance(event, Text) else self.content(thinking=HOLE)
            fill = self.chunk_template(json_line, self._object(content) | {"created_at": HOLE})
            self._templates[type(event)] = fill
        return fill(now(), event.text)

    def _object(self, content: Json, pieces: Sequence[Piece] = ()) -> Json:
        logprobs = {"logprobs": list(map(scored, pieces))} if pieces else {}
        common = {"model": self.answers.model, "created_at": now()}
        return {**common, **content, **logprobs, "done": False, **self.routed()}

    def _end(self) -> Json:
        end = self.transcripts[0].end
        seconds = self.exchange.seconds
        first = self._first or seconds
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(self._ready),
            "prompt_eval_count": end.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first - self._ready),
            "eval_count": end.completion_tokens,
            "eval_duration": nanoseconds(seconds - first),
        }


class OllamaChatReply(OllamaReply):
    @staticmethod
    def content(text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        extra = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **extra}}


class GenerateReply(OllamaReply):
    conversation: Sequence[Message] = ()  # up to this answer, if the reply should have a `context`

    @staticmethod
    def content(text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _size(self) -> int:
        return super()._size() + 3 * sum(len(message.content) for message in self.conversation)

    def _end(self) -> Json:
        if not self.conversation:
            return super()._end()
        answer = Message("assistant", self.transcripts[0].text)
        return super()._end() | {"context": encode_context([*self.conversation, answer])}


def _calls(parts: Sequence[Part]) -> tuple[list[Json], str]:
    """Returns the whole calls, and as text any that was cut short, which a client would otherwise run."""
    calls: list[Json] = []
    rest = ""
    for part in parts:
        try:
            arguments = from_json(part.text, allow_inf_nan=False)
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            calls.append(
                {"id": part.id, "function": {"index": len(calls), "name": part.name, "arguments": arguments}}
            )
        else:
            rest += f"{part.name}({part.text}"
    return calls, rest
