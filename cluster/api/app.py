"""The HTTP application: every dialect's routes and the node's own, behind one gate."""

import contextlib
import functools
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from cluster.api.anthropic import errors as anthropic_errors
from cluster.api.anthropic.routes import Anthropic, is_anthropic
from cluster.api.auth import Auth
from cluster.api.dialect import ErrorShape, Route, get
from cluster.api.helm import Helm
from cluster.api.middleware import Middleware, server_log
from cluster.api.ollama import errors as ollama_errors
from cluster.api.ollama.routes import Ollama
from cluster.api.openai import errors as openai_errors
from cluster.api.openai.routes import OpenAI
from cluster.api.openapi import document
from cluster.api.openllm import OpenLLM
from cluster.api.responses.routes import Responses
from cluster.entry.embedding import Embedder
from cluster.entry.entry_node import EntryNode
from cluster.peers.roster import Roster


def build_app(
    entry: EntryNode, embedder: Embedder, roster: Roster, routes: Sequence[Route], guard: Auth
) -> web.Application:
    """`routes` are the node's own, beside the dialects'."""

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def openapi(request: web.Request) -> web.Response:
        return web.json_response(described())

    dialects = {
        "OpenAI": OpenAI(entry, embedder, roster.catalog).routes() + Responses(entry).routes(),
        "Anthropic": Anthropic(entry, roster.catalog).routes(),
        "Ollama": Ollama(entry, embedder, roster).routes(),
        "HELM": Helm(entry, roster.catalog).routes(),
        "OpenLLM": OpenLLM(entry).routes(),
        "Node": [
            get("/health", health, "200 once the daemon serves"),
            get("/openapi.json", openapi, "This document"),
            *routes,
        ],
    }
    described = functools.cache(lambda: document(dialects))

    gate = Middleware(guard, _error_shape)
    app = web.Application(middlewares=[gate.serve], handler_args={"logger": server_log()})
    app.on_response_prepare.append(gate.add_headers)
    app.add_routes(web.route(r.method, r.path, r.handler) for group in dialects.values() for r in group)
    return app


@contextlib.asynccontextmanager
async def running(app: web.Application) -> AsyncIterator[web.AppRunner]:
    # With `handler_cancellation`, a client that hangs up cancels its handler, and so its sequences.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()


def _error_shape(request: web.Request) -> ErrorShape:
    """Told from the request alone, since it may match no route. HELM and OpenLLM define none of their own."""
    if request.path.startswith("/api/"):
        return ollama_errors.error_body
    return anthropic_errors.error_body if is_anthropic(request) else openai_errors.error_body
