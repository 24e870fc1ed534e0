"""Runs a request's answers and sends them, whole or as a stream. A dialect supplies only the words."""

import asyncio
import contextlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from aiohttp import web

from cluster.api.dialect import EVENTS, TEXT
from cluster.api.exchange import CURRENT
from cluster.api.fields import Json
from cluster.api.transcript import Transcript
from cluster.protocol.errors import RequestError
from cluster.protocol.events import Answers, Event
from cluster.tasks import merged

KEEP_ALIVE_SECONDS = 5.0
INLINE_TOKENS = 1000  # a reply with the logprobs of more is built off the event loop
COMMENT = ": working\n\n"


def dumps(data: object) -> str:
    """ASCII only: some clients split lines at Unicode's separators too."""
    return json.dumps(data, separators=(",", ":"))


def sse(data: Json) -> str:
    return f"data: {dumps(data)}\n\n"


def named_sse(kind: str, **fields: object) -> str:
    return f"event: {kind}\n{sse({'type': kind, **fields})}"


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int  # of the prompt's
    completion: int
    reasoning: int  # of the completion's


class Reply(ABC):
    def __init__(self, answers: Answers) -> None:
        self.answers = answers
        self.exchange = CURRENT.get()
        self.transcripts = [Transcript() for _ in answers.streams]
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    def note(self, index: int, event: Event) -> None:
        self.transcripts[index].add(event)

    def usage(self) -> Usage:
        ends = [transcript.end for transcript in self.transcripts]
        firsts = ends[:: len(ends) // len(self.answers.prompts)]  # a prompt counts once
        return Usage(
            sum(end.prompt_tokens for end in firsts),
            sum(end.cached_tokens for end in firsts),
            sum(end.completion_tokens for end in ends),
            sum(end.reasoning_tokens for end in ends),
        )

    def routed(self) -> Json:
        """The fields that a routed reply adds."""
        routing = self.answers.routing
        if not routing:
            return {}
        return {
            "expert": routing.experts,
            "routing_duration": routing.seconds,
            "duration": self.exchange.seconds,
        }

    async def send_whole(self) -> web.Response:
        async with contextlib.aclosing(self._events()) as events:
            async for _ in events:
                pass
        if sum(len(each.echo.pieces) + len(each.pieces) for each in self.transcripts) < INLINE_TOKENS:
            return self.response()
        return await asyncio.to_thread(self.response)

    def response(self) -> web.Response:
        return web.json_response(self.whole(), dumps=dumps)

    async def _events(self) -> AsyncGenerator[tuple[int, Event] | None, None]:
        self.exchange.summary = self.answers.model
        async with contextlib.aclosing(merged(self.answers.streams, KEEP_ALIVE_SECONDS)) as events:
            async for item in events:
                if item:
                    self.note(*item)
                yield item
        usage = self.usage()
        self.exchange.summary += f" {usage.prompt}+{usage.completion} tokens"


class StreamedReply(Reply):
    """The methods that word a stream return framed text, which may be empty."""

    media_type = EVENTS

    def opening(self) -> str:
        return ""

    @abstractmethod
    def chunk(self, index: int, event: Event) -> str:
        """`transcripts[index]` already has the event."""

    def closing(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return COMMENT

    @abstractmethod
    def failure(self, error: RequestError) -> str:
        """Ends a stream that has begun, in place of `closing`."""

    def headers(self) -> dict[str, str]:
        return {}

    async def send(self, request: web.Request, stream: bool) -> web.StreamResponse:
        return await (self._stream(request) if stream else self.send_whole())

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        """The headers wait for the first event or keep-alive, so that an early error keeps its status."""
        response = web.StreamResponse(
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **self.headers()}
        )
        response.content_type = self.media_type
        response.charset = "utf-8"
        written = time.monotonic()
        try:
            async with contextlib.aclosing(self._events()) as events:
                async for item in events:
                    if not response.prepared:
                        await response.prepare(request)
                        await _write(response, self.opening())
                    text = self.chunk(*item) if item else ""
                    # Events that a dialect holds back are silence too.
                    if not text and (not item or time.monotonic() - written > KEEP_ALIVE_SECONDS):
                        text = self.keep_alive()
                    if text:
                        await _write(response, text)
                        written = time.monotonic()
            await _write(response, self.closing())
        except ConnectionError:
            raise
        except Exception as error:
            if not response.prepared:
                raise
            await _write(response, self.failure(self.exchange.fail(error)))
            if self.media_type == TEXT and request.transport:  # there, the error could pass for the answer
                request.transport.close()
        return response


async def _write(response: web.StreamResponse, text: str) -> None:
    if text:
        await response.write(text.encode())
