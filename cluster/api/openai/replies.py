"""OpenAI's chat and text completions, whole or in chunks."""

import codecs
import secrets
from abc import abstractmethod
from collections.abc import Sequence

from cluster.api.encoding import HOLE, Template, sse
from cluster.api.fields import Json
from cluster.api.openai.bodies import Body, ChatBody, CompletionBody
from cluster.api.openai.errors import END, error_event
from cluster.api.reply import StreamedReply
from cluster.api.transcript import Transcript, logprob, ranked, scored, spelling
from cluster.protocol.errors import RequestError
from cluster.protocol.events import (
    Answers,
    CallArguments,
    CallStart,
    Done,
    Echo,
    Event,
    Piece,
    Reasoning,
    Text,
    is_bare_text,
)


class _Choices(StreamedReply):
    """What chat and text completions share: an object with one choice for each answer."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, answers: Answers, body: Body) -> None:
        super().__init__(answers)
        self._id = f"{self.prefix}-{secrets.token_hex(12)}"
        self._with_usage = body.stream_options.include_usage
        self._templates: dict[tuple[int, type[Event]], Template] = {}

    @abstractmethod
    def _choice(self, index: int, transcript: Transcript) -> Json: ...

    @abstractmethod
    def _delta(self, index: int, event: Event) -> Json | None: ...

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._choice(index, each)} for index, each in enumerate(self.transcripts)
        ]
        return self._object(self.whole_kind, choices) | {"usage": self._usage()}

    def chunk(self, index: int, event: Event) -> str:
        delta = self._delta(index, event)
        return "" if delta is None else sse(self._chunk_object(index, delta))

    def closing(self) -> str:
        if not self._with_usage:
            return END
        return sse(self._object(self.chunk_kind, []) | {"usage": self._usage()}) + END

    def failure(self, error: RequestError) -> str:
        return error_event(error)

    def _text_chunk(self, index: int, event: Text | Reasoning) -> str:
        """Words an event whose chunk differs from the others of its kind in nothing but its text."""
        key = (index, type(event))
        fill = self._templates.get(key)
        if fill is None:
            delta = self._delta(index, type(event)(HOLE))
            assert delta is not None
            fill = self.chunk_template(sse, self._chunk_object(index, delta))
            self._templates[key] = fill
        return fill(event.text)

    def _chunk_object(self, index: int, delta: Json) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **delta}
        chunk = self._object(self.chunk_kind, [choice])
        if self._with_usage:
            chunk["usage"] = None
        return chunk

    def _object(self, kind: str, choices: list[Json]) -> Json:
        common = {"id": self._id, "object": kind, "created": self.created, "model": self.answers.model}
        return {**common, "choices": choices, **self.routed()}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class ChatReply(_Choices):
    prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, answers: Answers, body: ChatBody) -> None:
        super().__init__(answers, body)
        self._body = body
        self._begun = set[int]()  # the answers whose role has been sent

    def chunk(self, index: int, event: Event) -> str:
        if not self._body.include_reasoning and isinstance(event, Reasoning):
            return ""
        if index in self._begun and is_bare_text(event):
            return self._text_chunk(index, event)
        return super().chunk(index, event)

    def _choice(self, index: int, transcript: Transcript) -> Json:
        calls = [(call.id, {"name": call.name, "arguments": call.text}) for call in transcript.calls]
        content = transcript.text or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
        if self._body.include_reasoning and transcript.reasoning:
            message["reasoning_content"] = transcript.reasoning
        if calls and self._body.legacy:
            message["function_call"] = calls[0][1]
        elif calls:
            message["tool_calls"] = [
                {"id": name, "type": "function", "function": call} for name, call in calls
            ]
        logprobs = self._logprobs(transcript.pieces)
        return {"message": message, "logprobs": logprobs, "finish_reason": self._reason(transcript.end)}

    def _delta(self, index: int, event: Event) -> Json | None:
        first = index not in self._begun
        self._begun.add(index)
        role = {"role": "assistant"} if first else {}
        match event:
            case Text(text, pieces) if text or pieces or first:
                return {"delta": {**role, "content": text}, "logprobs": self._logprobs(pieces)}
            case Reasoning(text):
                return {"delta": {**role, "reasoning_content": text}}
            case CallStart(number, identifier, name):
                call = self._call(
                    {"name": name, "arguments": ""}, index=number, id=identifier, type="function"
                )
                return {"delta": role | call}
            case CallArguments(number, text):
                return {"delta": self._call({"arguments": text}, index=number)}
            case Done():
                return {"delta": role, "finish_reason": self._reason(event)}
        return None

    def _call(self, function: Json, **fields: object) -> Json:
        if self._body.legacy:
            return {"function_call": function}
        return {"tool_calls": [{**fields, "function": function}]}

    def _reason(self, done: Done) -> str:
        return "function_call" if done.reason == "tool_calls" and self._body.legacy else done.reason

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        return {"content": list(map(scored, pieces)), "refusal": None} if self._body.logprobs else None


class _Offsets:
    """Counts the characters in an answer's tokens so far."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = 0

    def place(self, piece: Piece) -> int:
        start = self._count
        self._count += len(self._decoder.decode(piece.data))
        return start


class CompletionReply(_Choices):
    prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, answers: Answers, body: CompletionBody) -> None:
        super().__init__(answers, body)
        self._scored = body.logprobs is not None
        self._offsets = [_Offsets() for _ in answers.streams]

    def chunk(self, index: int, event: Event) -> str:
        if isinstance(event, Text) and not event.pieces:
            return self._text_chunk(index, event)
        return super().chunk(index, event)

    def _choice(self, index: int, transcript: Transcript) -> Json:
        return {
            "text": transcript.echo.text + transcript.text,
            "logprobs": self._logprobs(index, [*transcript.echo.pieces, *transcript.pieces]),
            "finish_reason": transcript.end.reason,
        }

    def _delta(self, index: int, event: Event) -> Json | None:
        match event:
            case Echo(text, pieces) | Text(text, pieces):
                return {"text": text, "logprobs": self._logprobs(index, pieces)}
            case Done(reason):
                return {"text": "", "finish_reason": reason}
        return None

    def _logprobs(self, index: int, pieces: Sequence[Piece]) -> Json | None:
        if not self._scored:
            return None
        return {
            "tokens": list(map(spelling, pieces)),
            "token_logprobs": [None if p.logprob is None else logprob(p) for p in pieces],
            "top_logprobs": [None if p.logprob is None else ranked((*p.alternatives, p)) for p in pieces],
            "text_offset": list(map(self._offsets[index].place, pieces)),
        }
