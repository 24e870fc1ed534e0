"""Knows which of its clients' requests a node is still working on."""

import asyncio
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.protocol.errors import Unavailable

UNCOUNTED = ("/cluster/drain", "/cluster/resume")


class OpenRequests:
    """Counts each POST until the last byte of its reply is written."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._refusal = ""

    def count(self) -> int:
        return len(self._tasks)

    def refuse_new(self, reason: str) -> None:
        self._refusal = reason

    async def wait(self) -> None:
        """Waits for the requests that are open now, and not for later ones."""
        if self._tasks:
            await asyncio.wait(set(self._tasks))

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        task = asyncio.current_task()  # aiohttp serves each request in a task of its own
        if task and request.method == "POST":
            if self._refusal:
                raise Unavailable(self._refusal)
            if request.path not in UNCOUNTED:
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        return await handler(request)
