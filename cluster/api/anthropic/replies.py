"""Anthropic's message, whole or as events."""

import secrets

from pydantic_core import from_json

from cluster.api.anthropic.bodies import MessagesBody
from cluster.api.anthropic.errors import error_body
from cluster.api.encoding import HOLE, Template, named_sse, template
from cluster.api.fields import Json
from cluster.api.reply import StreamedReply
from cluster.api.transcript import Part
from cluster.protocol.errors import RequestError
from cluster.protocol.events import Answers, CallArguments, Event, Reasoning, Text

SIGNATURE = "unsigned"  # clients drop a thinking block that has none
# For each kind of part, the type of its deltas and the field that holds their text.
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(StreamedReply):
    def __init__(self, answers: Answers, body: MessagesBody) -> None:
        super().__init__(answers)
        self._body = body
        self._id = f"msg_{secrets.token_hex(12)}"
        self._shows_thinking = body.shows_thinking
        self._opened = 0  # blocks
        self._block_delta: Template = template("")  # words more text of the open block

    def record(self, index: int, event: Event) -> None:
        # Some models reason whatever they are told, and a client that didn't ask takes block 0 for the text.
        if self._shows_thinking or not isinstance(event, Reasoning):
            super().record(index, event)

    def whole(self) -> Json:
        content = [_block(part, part.text) for part in self.transcripts[0].parts]
        return self._message(content, self._usage()) | self._stop()

    def opening(self) -> str:
        return named_sse(
            "message_start", message=self._message([], _usage(len(self.answers.prompts[0]), 0, 0))
        )

    def chunk(self, index: int, event: Event) -> str:
        parts = self.transcripts[0].parts
        text = ""
        if len(parts) > self._opened:
            text = self._close_block() + self._open_block(parts[-1])
        if isinstance(event, Text) or (isinstance(event, Reasoning) and self._shows_thinking):
            if event.text:
                text += self._block_delta(event.text)
        elif isinstance(event, CallArguments):
            text += self._block_delta(event.text)
        return text

    def closing(self) -> str:
        last = named_sse("message_delta", delta=self._stop(), usage=self._usage(), **self.routed())
        return self._close_block() + last + named_sse("message_stop")

    def keep_alive(self) -> str:
        return named_sse("ping")

    def failure(self, error: RequestError) -> str:
        return named_sse("error", **error_body(error))

    def _delta(self, kind: str, **fields: str) -> str:
        return named_sse("content_block_delta", index=self._opened - 1, delta={"type": kind, **fields})

    def _open_block(self, part: Part) -> str:
        start = named_sse("content_block_start", index=self._opened, content_block=_block(part, ""))
        self._opened += 1
        kind, field = DELTAS[part.kind]
        self._block_delta = template(self._delta(kind, **{field: HOLE}))
        return start

    def _close_block(self) -> str:
        if not self._opened:
            return ""
        thought = self.transcripts[0].parts[self._opened - 1].kind == "reasoning"
        signature = self._delta("signature_delta", signature=SIGNATURE) if thought else ""
        return signature + named_sse("content_block_stop", index=self._opened - 1)

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.answers.model,
            "content": content,
            **_stop(None, None),
            "usage": usage,
            **self.routed(),
        }

    def _stop(self) -> Json:
        end = self.transcripts[0].end
        if end.reason == "length":
            asked = end.completion_tokens >= (self._body.token_limit(self._body.max_tokens) or 0)
            return _stop("max_tokens" if asked else "model_context_window_exceeded", None)
        if end.reason == "tool_calls":
            return _stop("tool_use", None)
        return _stop("end_turn" if end.stop_string is None else "stop_sequence", end.stop_string)

    def _usage(self) -> Json:
        usage = self.usage()
        return _usage(usage.prompt, usage.cached, usage.completion)


def _stop(reason: str | None, sequence: str | None) -> Json:
    return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": None, "container": None}


def _usage(prompt: int, cached: int, completion: int) -> Json:
    """Describes the usage. Unlike OpenAI's count, `input_tokens` leaves out the cached ones."""
    unused = ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion,
        **dict.fromkeys(unused),
    }


def _block(part: Part, text: str) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": text, "citations": None}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    call = {"type": "tool_use", "id": part.id, "name": part.name, "caller": {"type": "direct"}}
    return {**call, "input": _input(text)}


def _input(arguments: str) -> Json:
    """Parses a call's arguments. If they were cut short, it keeps as much as the official client would."""
    try:
        value = from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
