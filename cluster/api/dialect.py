"""What a dialect, or the node itself, gives the application: its routes, and the shape of its errors."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.api.body import read_body
from cluster.api.fields import Fields, Json
from cluster.protocol.errors import RequestError

B = TypeVar("B", bound=Fields)
ErrorShape = Callable[[RequestError], Json]

EVENTS = "text/event-stream"
LINES = "application/x-ndjson"
TEXT = "text/plain"


@dataclass(frozen=True)
class Route:
    """One HTTP route. The router and the OpenAPI document both read it, so they can't differ."""

    method: str
    path: str
    handler: Handler
    summary: str
    body: type[Fields] | None = None
    media: str = ""  # the type of a GET's reply if it isn't JSON, or of a POST's when it streams


def get(path: str, handler: Handler, summary: str, media: str = "") -> Route:
    return Route("GET", path, handler, summary, media=media)


def post(
    path: str,
    body: type[B],
    handler: Callable[[web.Request, B], Awaitable[web.StreamResponse]],
    summary: str,
    streams: str = "",
) -> Route:
    async def checked(request: web.Request) -> web.StreamResponse:
        return await handler(request, await read_body(body))

    return Route("POST", path, checked, summary, body, streams)
