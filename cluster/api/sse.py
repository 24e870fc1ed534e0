"""Server-sent events."""

import json
from typing import Any

from aiohttp import web

KEEP_ALIVE_SECONDS = 5


class EventStream:
    """The headers go out with the first write, so that an error before it keeps its own status."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )

    @property
    def begun(self) -> bool:
        return self.response.prepared

    async def send(self, data: dict[str, Any] | str) -> None:
        # ASCII only: some clients split lines at Unicode's separators too.
        await self._write(
            f"data: {data if isinstance(data, str) else json.dumps(data, separators=(',', ':'))}\n\n"
        )

    async def keep_alive(self) -> None:
        await self._write(": working\n\n")

    async def _write(self, text: str) -> None:
        if not self.begun:
            await self.response.prepare(self._request)
        await self.response.write(text.encode())
