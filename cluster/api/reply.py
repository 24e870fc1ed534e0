"""Runs a request's answers and sends them, whole or as a stream. A dialect supplies only the words."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from cluster.api.chunk_writer import ChunkWriter
from cluster.api.dialect import EVENTS, TEXT
from cluster.api.encoding import COMMENT, HOLE, Template, dumps, large_json, template
from cluster.api.exchange import CURRENT
from cluster.api.fields import Json
from cluster.api.transcript import Transcript
from cluster.protocol.errors import RequestError
from cluster.protocol.events import Answers, Echo, Event
from cluster.tasks import before_each_wait, run_all

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 5.0
INLINE_BYTES = 100_000  # a larger reply is built off the event loop
SCORED_TOKEN_BYTES = 100


@dataclass(frozen=True, kw_only=True)
class TokenUsage:
    prompt: int
    cached: int  # of the prompt's
    completion: int
    reasoning: int  # of the completion's


def _echo_size(echo: Echo) -> int:
    return len(echo.text) + SCORED_TOKEN_BYTES * len(echo.pieces)


class Reply(ABC):
    """Gathers a request's answers into transcripts, and sends them as one JSON object."""

    def __init__(self, answers: Answers) -> None:
        self.answers = answers
        self.exchange = CURRENT.get()
        self.transcripts = [Transcript() for _ in answers.streams]
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    def record(self, index: int, event: Event) -> None:
        self.transcripts[index].add(event)

    def usage(self) -> TokenUsage:
        ends = [transcript.end for transcript in self.transcripts]
        firsts = ends[:: len(ends) // len(self.answers.prompts)]  # a prompt counts once
        return TokenUsage(
            prompt=sum(end.prompt_tokens for end in firsts),
            cached=sum(end.cached_tokens for end in firsts),
            completion=sum(end.completion_tokens for end in ends),
            reasoning=sum(end.reasoning_tokens for end in ends),
        )

    def routed(self) -> Json:
        """Returns the fields that a routed reply adds."""
        routing = self.answers.routing
        if not routing:
            return {}
        return {
            "expert": routing.experts,
            "routing_duration": routing.seconds,
            "duration": self.exchange.seconds,
        }

    async def send_whole(self) -> web.Response:
        await self._run(self._record_answer)
        return await self._word(self._size(), self.response)

    def response(self) -> web.Response:
        if self._size() >= INLINE_BYTES:
            return large_json(self.whole())
        return web.json_response(self.whole(), dumps=dumps)

    def _size(self) -> int:
        """Estimates the bytes of the parts of a reply that can be large: echoed prompts and logprobs."""
        return sum(_echo_size(each.echo) + SCORED_TOKEN_BYTES * len(each.pieces) for each in self.transcripts)

    async def _word(self, size: int, work: Callable[[], T]) -> T:
        """Builds a piece of the reply: off the event loop, if it is large."""
        if size < INLINE_BYTES:
            return work()
        return await self.exchange.budget.in_thread(size, work)

    async def _record_answer(self, index: int) -> None:
        async for event in self.answers.streams[index]:
            self.record(index, event)

    async def _run(
        self,
        consume: Callable[[int], Coroutine[Any, Any, None]],
        tick: Callable[[], Awaitable[float]] | None = None,
    ) -> None:
        """Consumes each answer in a task of its own. However that ends, every answer is closed."""
        self.exchange.summary = self.answers.model
        try:
            await run_all(map(consume, range(len(self.answers.streams))), tick)
        finally:
            for stream in self.answers.streams:
                await stream.aclose()
        usage = self.usage()
        self.exchange.summary += f" {usage.prompt}+{usage.completion} tokens"


class StreamedReply(Reply):
    """A reply that can also be streamed. The methods that word a stream return framed text, which may be empty."""

    media_type = EVENTS

    def opening(self) -> str:
        return ""

    @abstractmethod
    def chunk(self, index: int, event: Event) -> str:
        """Words one event of one answer. `transcripts[index]` already has the event."""

    def closing(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return COMMENT

    @abstractmethod
    def failure(self, error: RequestError) -> str:
        """Ends a stream that has begun, in place of `closing`."""

    def headers(self) -> dict[str, str]:
        return {}

    def chunk_template(self, frame: Callable[[Json], str], data: Json) -> Template:
        """Makes a template of a chunk that ends in the `routed` fields, and keeps their duration current."""
        if not self.answers.routing:
            return template(frame(data))
        fill = template(frame(data | {"duration": HOLE}))
        return lambda *values: fill(*values, self.exchange.seconds)

    async def send(self, request: web.Request, stream: bool) -> web.StreamResponse:
        return await (self._send_stream(request) if stream else self.send_whole())

    async def _send_stream(self, request: web.Request) -> web.StreamResponse:
        """Streams the answers. The headers wait for an event or a keep-alive, so an early error keeps its status."""
        writer = ChunkWriter(request, self.media_type, self.headers())
        try:
            await self._run(
                functools.partial(self._stream_answer, writer), functools.partial(self._keep_open, writer)
            )
            writer.add(await self._word(self._size(), self.closing))
            writer.check()
        except ConnectionError:
            raise
        except Exception as error:
            if not writer.started:
                raise
            writer.add(self.failure(self.exchange.fail(error)))
            writer.check()
            if self.media_type == TEXT and request.transport:  # there, the error could pass for the answer
                request.transport.close()
        return writer.response

    async def _stream_answer(self, writer: ChunkWriter, index: int) -> None:
        """Streams one answer. Its chunks go out when it has to wait for a token, so queued tokens share a write."""

        async def add_chunks() -> None:
            async for event in self.answers.streams[index]:
                self.record(index, event)
                if not writer.started:
                    await self._start(writer)
                if isinstance(event, Echo):
                    writer.add(
                        await self._word(_echo_size(event), functools.partial(self.chunk, index, event))
                    )
                else:
                    writer.add(self.chunk(index, event))
                if writer.must_drain:
                    await writer.drain()

        await before_each_wait(add_chunks(), writer.flush)
        writer.check()

    async def _keep_open(self, writer: ChunkWriter) -> float:
        """Sends a keep-alive if the client has had nothing for a while. Returns the seconds until one may be due."""
        seconds_left = writer.sent_at + KEEP_ALIVE_SECONDS - time.monotonic()
        if seconds_left > 0:
            return seconds_left
        if not writer.started:
            await self._start(writer)
        if not writer.backed_up:
            writer.add(self.keep_alive())
        writer.check()
        return KEEP_ALIVE_SECONDS

    async def _start(self, writer: ChunkWriter) -> None:
        await writer.start()
        writer.add(self.opening())
