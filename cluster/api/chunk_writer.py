"""Writes a streamed response, with one write to the socket for all the chunks that are ready together."""

import asyncio
import time
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter

from cluster.tasks import run_now

DRAIN_CHARACTERS = 1 << 16


class ChunkWriter:
    """Collects chunks with `add`, and sends them with `flush`. Neither of them waits."""

    def __init__(self, request: web.Request, media_type: str, headers: dict[str, str]) -> None:
        self.response = web.StreamResponse(
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **headers}
        )
        self.response.content_type = media_type
        self.response.charset = "utf-8"
        self.started = False
        self.must_drain = False  # the caller should await `drain` before it adds more
        self.sent_at = time.monotonic()
        self._request = request
        self._writer = cast(StreamWriter, request.writer)
        self._chunks: list[str] = []
        self._undrained = 0  # characters
        self._error: Exception | None = None

    @property
    def backed_up(self) -> bool:
        """Says whether the client has yet to take some of what it was sent."""
        transport = self._request.transport
        return transport is not None and transport.get_write_buffer_size() > 0

    async def start(self) -> None:
        """Sends the headers, after which the status can't change."""
        self.started = True
        await self.response.prepare(self._request)

    def add(self, chunk: str) -> None:
        if chunk:
            self._chunks.append(chunk)
            self._undrained += len(chunk)
            if self._undrained > DRAIN_CHARACTERS:
                self.must_drain = True

    def flush(self) -> None:
        """Hands the chunks to the socket. It never raises: the next `check` or `drain` does."""
        if not self._chunks:
            return
        text = "".join(self._chunks)
        self._chunks.clear()
        self.sent_at = time.monotonic()
        try:
            run_now(self._writer.write(text.encode(), drain=False))
        except Exception as error:
            self._error = error
            self.must_drain = True

    def check(self) -> None:
        """Flushes, and raises the error of any write that has failed."""
        self.flush()
        error = self._error
        self._error = None
        if error:
            raise error

    async def drain(self) -> None:
        """Flushes, waits for a slow client to catch up, and gives other requests a turn."""
        self.check()
        self._undrained = 0
        self.must_drain = False
        # All who drain wait on one future of aiohttp's, which the cancellation of one answer must not spoil.
        draining = asyncio.ensure_future(self._writer.drain())
        # Its caller may have left.
        draining.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(draining)
