"""A response, whole or as events."""

import itertools
import secrets
import time

from cluster.api.encoding import COMMENT, HOLE, Template, named_sse, template
from cluster.api.fields import Json
from cluster.api.openai.errors import error_body
from cluster.api.reply import StreamedReply
from cluster.api.responses.bodies import ResponsesBody
from cluster.api.responses.history import Conversation, ResponseHistory
from cluster.api.responses.items import Events, MessageOutput, OutputItem, item_for
from cluster.api.responses.tools import described, offered
from cluster.protocol.errors import Busy, InvalidRequest, RequestError
from cluster.protocol.events import Answers, CallArguments, Done, Event, Reasoning, Text
from cluster.protocol.request import NO_LIMIT, Call, Message

MAX_REPEATED_BYTES = 1 << 20  # of a request. A keep-alive event repeats its instructions and tools.
FAILURE_CODES = {InvalidRequest.status: "invalid_prompt", Busy.status: "rate_limit_exceeded"}


class ResponseReply(StreamedReply):
    def __init__(
        self,
        answers: Answers,
        body: ResponsesBody,
        history: ResponseHistory,
        conversation: Conversation | None,
    ) -> None:
        """`conversation` is what to keep in `history`, with the answer. It is None if nothing is to be kept."""
        super().__init__(answers)
        self._history = history
        self._conversation = conversation if conversation and history.fits(conversation) else None
        self._body = body
        self._tools = {each.name: each for each in offered(body.tools)}
        self._described_tools = described(body.tools)
        self._id = f"resp_{secrets.token_hex(12)}"
        self._items: list[OutputItem] = []
        self._opened = 0
        self._item_deltas: list[Template] = []  # they word more text of the open item
        self._numbers = itertools.count()

    def record(self, index: int, event: Event) -> None:
        super().record(index, event)
        for part in self.transcripts[0].parts[len(self._items) :]:
            self._items.append(item_for(part, self._tools, self._body.reasoning.summary is not None))
        if isinstance(event, Done):
            self._keep()

    def whole(self) -> Json:
        usage = self.usage()
        status = self._status()
        return self._response(status, self._output(status)) | {
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def opening(self) -> str:
        response = self._response("in_progress", [])
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def chunk(self, index: int, event: Event) -> str:
        text = ""
        if len(self._items) > self._opened:
            text = self._close_item("completed") + self._open_item()
        if isinstance(event, Text) and event.pieces:
            if self._items and isinstance(self._items[-1], MessageOutput):
                text += self._item_events(self._items[-1].delta(event.text, event.pieces))
        elif isinstance(event, (Text, Reasoning, CallArguments)) and event.text:
            for fill in self._item_deltas:
                text += fill(next(self._numbers), event.text)
        return text

    def closing(self) -> str:
        return self._close_item(self._status()) + self._event(self._status(), response=self.whole())

    def keep_alive(self) -> str:
        """Sends an event until the answer begins, because some agents' timeouts count no comment."""
        if self._items or self.exchange.body_bytes > MAX_REPEATED_BYTES:
            return COMMENT
        return self._event("in_progress", response=self._response("in_progress", []))

    def failure(self, error: RequestError) -> str:
        """Reports the error twice: OpenAI's SDK raises at the first event, and agents read only the second."""
        details = error_body(error)["error"]
        fields = {"code": error.code, "message": str(error), "param": error.param, "error": details}
        first = named_sse("error", sequence_number=next(self._numbers), **fields)
        cause = {"code": FAILURE_CODES.get(error.status, "server_error"), "message": str(error)}
        response = self._response("failed", self._output("incomplete")) | {"error": cause}
        return first + self._event("failed", response=response)

    def _keep(self) -> None:
        if self._conversation is None:
            return
        transcript = self.transcripts[0]
        calls = tuple(Call(call.id, call.name, call.text) for call in transcript.calls)
        answer = Message("assistant", transcript.text, reasoning=transcript.reasoning, calls=calls)
        self._history.keep(self._id, self._conversation.then([answer]))

    def _status(self) -> str:
        return "incomplete" if self.transcripts[0].end.reason == "length" else "completed"

    def _output(self, last_status: str) -> list[Json]:
        return [item.json(last_status if item is self._items[-1] else "completed") for item in self._items]

    def _event(self, kind: str, **fields: object) -> str:
        return named_sse(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _item_place(self) -> Json:
        return {"item_id": self._items[self._opened - 1].id, "output_index": self._opened - 1}

    def _item_events(self, events: Events) -> str:
        return "".join(self._event(kind, **self._item_place(), **fields) for kind, fields in events)

    def _open_item(self) -> str:
        item = self._items[self._opened]
        self._opened += 1
        self._item_deltas = [
            template(named_sse(f"response.{kind}", sequence_number=HOLE, **self._item_place(), **fields))
            for kind, fields in item.delta(HOLE, ())
        ]
        return "" if item.held else self._announce(item)

    def _announce(self, item: OutputItem) -> str:
        added = self._event("output_item.added", output_index=self._opened - 1, item=item.json("in_progress"))
        return added + self._item_events(item.opening())

    def _close_item(self, status: str) -> str:
        if not self._opened:
            return ""
        item = self._items[self._opened - 1]
        text = self._announce(item) if item.held else ""
        text += self._item_events(item.closing())
        return text + self._event("output_item.done", output_index=self._opened - 1, item=item.json(status))

    def _response(self, status: str, output: list[Json]) -> Json:
        body = self._body
        sampling = body.sampling(body.max_output_tokens)
        unused = ("max_tool_calls", "safety_identifier", "prompt_cache_key")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.answers.model,
            "output": output,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage", *unused)),
            "previous_response_id": body.previous_response_id or None,
            "instructions": body.instructions,
            "tools": self._described_tools,
            "tool_choice": body.tool_choice.described(),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": body.text.format.described()},
            "reasoning": body.reasoning.model_dump(),
            "temperature": 1 if sampling.temperature is None else sampling.temperature,
            "top_p": 1 if sampling.top_p is None else sampling.top_p,
            "presence_penalty": sampling.presence_penalty or 0,
            "frequency_penalty": sampling.frequency_penalty or 0,
            "top_logprobs": body.top_logprobs,
            "max_output_tokens": None if sampling.max_tokens == NO_LIMIT else sampling.max_tokens,
            "metadata": body.metadata,
            "truncation": "disabled",
            "store": self._conversation is not None,
            "background": False,
            "service_tier": "default",
            **self.routed(),
        }
