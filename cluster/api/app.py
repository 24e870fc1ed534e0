"""The HTTP application: every dialect's routes and the node's own, behind one middleware."""

import functools
from collections.abc import Sequence

from aiohttp import web

from cluster.api import rerank
from cluster.api.anthropic import errors as anthropic_errors
from cluster.api.anthropic.routes import Anthropic, is_anthropic
from cluster.api.auth import Auth
from cluster.api.dialect import ErrorShape, Route, get
from cluster.api.helm import Helm
from cluster.api.llama_server.routes import LlamaServer
from cluster.api.middleware import Middleware
from cluster.api.ollama import errors as ollama_errors
from cluster.api.ollama.routes import Ollama
from cluster.api.openai import errors as openai_errors
from cluster.api.openai.routes import OpenAI
from cluster.api.openapi import document
from cluster.api.openllm import OpenLLM
from cluster.api.responses.routes import Responses
from cluster.api.tokens import TokenRoutes
from cluster.budget.work import RequestBudget
from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.entry.embedding import Embedder
from cluster.entry.entry_node import EntryNode


def build_app(
    entry: EntryNode,
    embedder: Embedder,
    catalog: Catalog,
    snapshot: Snapshot,
    node_routes: Sequence[Route],
    auth: Auth,
    budget: RequestBudget,
    ollama_routes: Sequence[Route] = (),
) -> web.Application:
    """Builds the application from the dialects' routes and `node_routes`."""

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def openapi(request: web.Request) -> web.Response:
        return web.json_response(described())

    dialects = {
        "OpenAI": OpenAI(entry, embedder, catalog).routes() + Responses(entry, budget.memory.bound).routes(),
        "Anthropic": Anthropic(entry, catalog).routes(),
        "Ollama": [*Ollama(entry, embedder, catalog, snapshot).routes(), *ollama_routes],
        "llama-server": LlamaServer(entry, catalog).routes() + TokenRoutes(entry, catalog).routes(),
        "Rerank": rerank.Rerank(embedder).routes(),
        "HELM": Helm(entry, catalog).routes(),
        "OpenLLM": OpenLLM(entry).routes(),
        "Node": [
            get("/health", health, "200 once the daemon serves"),
            get("/openapi.json", openapi, "This document"),
            *node_routes,
        ],
    }
    described = functools.cache(lambda: document(dialects))

    middleware = Middleware(auth, budget, _error_shape)
    app = web.Application(middlewares=[middleware.serve])
    app.on_response_prepare.append(middleware.add_headers)
    app.add_routes(web.route(r.method, r.path, r.handler) for group in dialects.values() for r in group)
    return app


def _error_shape(request: web.Request) -> ErrorShape:
    """Chooses the dialect of an error from the request alone, since it may match no route.

    HELM and OpenLLM define no errors of their own, and get OpenAI's. llama-server's have that shape too.
    """
    if request.path.startswith("/api/"):
        return ollama_errors.error_body
    if request.path in rerank.PATHS:
        return rerank.error_body
    return anthropic_errors.error_body if is_anthropic(request) else openai_errors.error_body
