"""What every request passes through: its id, authorization, its memory, the limit on waiting, errors and the log."""

import asyncio
import logging
from collections.abc import Callable
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.api import cors
from cluster.api.auth import Auth
from cluster.api.dialect import ErrorShape
from cluster.api.exchange import CURRENT, Exchange
from cluster.api.guests import is_managing
from cluster.api.server import Connection
from cluster.api.upload import receive
from cluster.budget.work import RequestBudget
from cluster.protocol.caller import current_caller, require_admin, set_caller
from cluster.protocol.errors import Busy, InvalidRequest, NotFound, RequestError, Unauthorized, WrongMethod
from cluster.protocol.job import MAX_WAITING
from engines.capabilities import MAX_SLOTS

log = logging.getLogger(__name__)

MAX_POSTS = MAX_SLOTS + MAX_WAITING  # the head has its own limit, but only once a model is ready
ERROR_HEADERS = {Busy.status: {"Retry-After": "1"}, Unauthorized.status: {"WWW-Authenticate": "Bearer"}}
HUNG_UP = 499  # as nginx logs it
# These are served however many requests wait, since they may be the remedy.
REMEDY_PATHS = ("/cluster/unload", "/cluster/tokens/revoke", "/cluster/drain", "/cluster/resume")
LOADING_PATHS = ("/cluster/load", "/cluster/adapters/load", "/api/pull")  # their requests hold no prompt
RENDER_PATH = "/cluster/render"  # a dashboard posts to it several times a second, for one answer


class Middleware:
    def __init__(
        self, auth: Auth, budget: RequestBudget, error_shape: Callable[[web.Request], ErrorShape]
    ) -> None:
        self._auth = auth
        self._budget = budget
        self._error_shape = error_shape
        self._posts = asyncio.Semaphore(MAX_POSTS)

    @web.middleware
    async def serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        exchange = Exchange.begin(request.headers.get("x-request-id", ""), self._budget)
        status = HUNG_UP
        try:
            with _connection(request).handling(request), self._budget.memory.reservation():
                response = await self._answer(request, handler, exchange)
                status = response.status
                # aiohttp would send it later, when its memory no longer counts.
                await response.prepare(request)
                await response.write_eof()
            return response
        except ConnectionError:
            return web.Response(status=HUNG_UP)
        except web.HTTPException as redirect:
            status = redirect.status
            raise
        finally:
            _log(request, exchange, status)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Adds the request's id and CORS to every reply, just before its headers go out."""
        exchange = CURRENT.get(None)
        if exchange:
            response.headers["x-request-id"] = exchange.id
            response.headers["request-id"] = exchange.id  # Anthropic's name
        cors.share(request, response, self._auth)
        if _connection(request).crowded:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _answer(self, request: web.Request, handler: Handler, exchange: Exchange) -> web.StreamResponse:
        try:
            return await self._admit(request, handler, exchange)
        except web.HTTPError as refusal:
            response = self._failure(request, exchange.fail(_explain(request, refusal)))
            if "Allow" in refusal.headers:
                response.headers["Allow"] = refusal.headers["Allow"]
            return response
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            return self._failure(request, exchange.fail(error))

    async def _admit(self, request: web.Request, handler: Handler, exchange: Exchange) -> web.StreamResponse:
        if cors.is_preflight(request):
            return cors.preflight(request, self._auth)
        if _is_public(request.path):
            return await self._handle(request, handler, exchange)
        caller = self._auth.check(request.remote or "", request.headers)
        set_caller(caller)
        if is_managing(request):
            require_admin(f"call {request.method} {request.path[:200]}")
        with self._auth.tokens.watching(caller, lambda: _cut_off(request, exchange)):
            return await self._handle(request, handler, exchange)

    async def _handle(self, request: web.Request, handler: Handler, exchange: Exchange) -> web.StreamResponse:
        if request.method not in ("POST", "DELETE") or request.match_info.http_exception:
            return await handler(request)
        exchange.body = await receive(request)  # first, so that an unfinished upload takes no one's place
        exchange.has_arrived = True
        if request.path != RENDER_PATH:
            current_caller().usage.requests += 1
        if request.path in REMEDY_PATHS:
            return await handler(request)
        if self._posts.locked():
            raise Busy(f"{MAX_WAITING} requests are already waiting at this node; try again shortly")
        async with self._posts:
            return await handler(request)

    def _failure(self, request: web.Request, error: RequestError) -> web.Response:
        body = self._error_shape(request)(error)
        return web.json_response(body, status=error.status, headers=ERROR_HEADERS.get(error.status))


def _connection(request: web.Request) -> Connection:
    return cast(Connection, request.protocol)


def _cut_off(request: web.Request, exchange: Exchange) -> None:
    """Ends a request whose token is revoked. Managing that has begun goes on: it may be that very revocation."""
    if not (exchange.has_arrived and is_managing(request)):
        _connection(request).abort()


def _is_public(path: str) -> bool:
    """Says whether a path needs no token. Those that don't tell nothing about the cluster."""
    return path in ("/health", "/") or path.startswith("/static/")


def _explain(request: web.Request, refusal: web.HTTPError) -> RequestError:
    path = request.path[:200]
    if isinstance(refusal, web.HTTPMethodNotAllowed):
        return WrongMethod(f"{path} takes {refusal.headers['Allow']}, not {request.method}")
    if isinstance(refusal, web.HTTPNotFound | web.HTTPForbidden):
        return NotFound(
            f"there is no route {path!r}; /openapi.json lists them. The base URL ends in /v1 for OpenAI's "
            "clients, and not for Anthropic's or Ollama's."
        )
    return InvalidRequest(refusal.reason)


def _log(request: web.Request, exchange: Exchange, status: int) -> None:
    """Logs one line. It leaves out the query, which can hold a key, and messages, which can quote a prompt."""
    only_reads = request.method != "POST" or request.path == RENDER_PATH
    polled = only_reads and status in (*range(200, 400), HUNG_UP)
    details = "".join(f" {text}" for text in (exchange.summary, exchange.error) if text)
    level = logging.DEBUG if polled and not request.path.startswith(("/v1/", "/api/")) else logging.INFO
    line = f"{exchange.id} {request.method} {request.path[:80]} {status} {exchange.seconds:.2f}s{details}"
    log.log(level, "%s", line)
    if exchange.reason and request.path in LOADING_PATHS:
        log.warning("%s failed to load: %s", exchange.id, exchange.reason[:1000])
