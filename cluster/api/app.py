"""The HTTP application: its routes, its guard and its errors."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.api.guard import Guard
from cluster.api.openai import OpenAI, error_body
from cluster.api.status import Json
from cluster.errors import Busy, NotFound, RequestError, Unauthorized, WrongMethod
from cluster.peers.roster import Roster
from cluster.pipeline.embedding import Embedder
from cluster.pipeline.entry import Entry
from cluster.pipeline.head import MAX_WAITING
from engines.traits import MAX_SLOTS

log = logging.getLogger(__name__)

MAX_POSTS = MAX_SLOTS + MAX_WAITING  # the head has its own limit, but only once a model is ready
ERROR_HEADERS = {Busy.status: {"Retry-After": "1"}, Unauthorized.status: {"WWW-Authenticate": "Bearer"}}


def build_app(
    entry: Entry,
    embedder: Embedder,
    roster: Roster,
    routes: Sequence[web.RouteDef],
    describe: Callable[[], Json],
    guard: Guard,
) -> web.Application:
    """`routes` are the node's own, beside the dialects'."""
    posts = asyncio.Semaphore(MAX_POSTS)

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in ("/health", "/") and not request.path.startswith(
                "/static/"
            ):  # they tell nothing
                guard.check(request.remote or "", request.headers)
            if request.method != "POST":
                return await handler(request)
            if posts.locked():
                raise Busy(f"{MAX_WAITING} requests are already waiting at this node; try again shortly")
            async with posts:
                return await handler(request)
        except RequestError as error:
            return _failure(error)
        except web.HTTPNotFound:
            return _failure(
                NotFound(f"there is no route {request.path!r}; OpenAI clients need a base URL ending in /v1")
            )
        except web.HTTPMethodNotAllowed as error:
            response = _failure(
                WrongMethod(f"{request.path} takes {error.headers['Allow']}, not {request.method}")
            )
            response.headers["Allow"] = error.headers["Allow"]
            return response
        except ConnectionError:  # the client has gone
            return web.Response(status=400)
        except Exception as error:
            log.exception("%s %s failed", request.method, request.path)
            return _failure(RequestError(f"internal error ({type(error).__name__}); the node's log has more"))

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def status(request: web.Request) -> web.Response:
        return web.json_response(describe())

    app = web.Application(middlewares=[guarded])
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/cluster/status", status),
            *OpenAI(entry, roster).routes(),
            *routes,
        ]
    )
    return app


def _failure(error: RequestError) -> web.Response:
    return web.json_response(error_body(error), status=error.status, headers=ERROR_HEADERS.get(error.status))
