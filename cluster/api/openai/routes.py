"""OpenAI's routes, apart from Responses."""

import base64
import struct
import time

from aiohttp import web

from cluster.api.anthropic.routes import is_anthropic, model_card, model_page
from cluster.api.body import work_on_body
from cluster.api.dialect import EVENTS, Route, get, post
from cluster.api.encoding import large_json
from cluster.api.exchange import CURRENT
from cluster.api.fields import Json
from cluster.api.listing import Listed, listing, look_up
from cluster.api.openai.bodies import ChatBody, CompletionBody, EmbeddingsBody
from cluster.api.openai.replies import ChatReply, CompletionReply
from cluster.control.catalog import Catalog
from cluster.entry.embedding import Embedder, Embeddings
from cluster.entry.entry_node import EntryNode
from topology.gguf_precisions import shown_precision


class OpenAI:
    def __init__(self, entry: EntryNode, embedder: Embedder, catalog: Catalog) -> None:
        self._entry = entry
        self._embedder = embedder
        self._catalog = catalog
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            post("/v1/chat/completions", ChatBody, self._chat, "Answer a chat", EVENTS),
            post("/v1/completions", CompletionBody, self._completion, "Continue or score prompts", EVENTS),
            post("/v1/embeddings", EmbeddingsBody, self._embeddings, "Embed texts with a sentence model"),
            get("/v1/models", self._models, "List the models, adapters and aliases"),
            get("/v1/models/{name:.+}", self._model, "Describe one of them"),
        ]

    async def _chat(self, request: web.Request, body: ChatBody) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(body.request))
        return await ChatReply(answers, body).send(request, body.stream)

    async def _completion(self, request: web.Request, body: CompletionBody) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(body.request))
        return await CompletionReply(answers, body).send(request, body.stream)

    async def _embeddings(self, request: web.Request, body: EmbeddingsBody) -> web.Response:
        limit = body.truncate_prompt_tokens
        found = await self._embedder.embed(
            body.model,
            body.input,
            truncate=limit is not None,
            dimensions=body.dimensions,
            max_tokens=None if limit == -1 else limit,
            prompt_name=body.prompt_name,
        )
        CURRENT.get().summary = f"{found.model} {found.tokens} tokens"
        packed = body.encoding_format == "base64"
        return await CURRENT.get().budget.in_thread(found.size, lambda: _vectors(found, packed))

    async def _models(self, request: web.Request) -> web.Response:
        """Lists the models in OpenAI's shape or in Anthropic's, whose clients call the same path."""
        names = listing(self._catalog)
        if is_anthropic(request):
            return web.json_response(model_page(names, self._created))
        return web.json_response({"object": "list", "data": list(map(self._card, names))})

    async def _model(self, request: web.Request) -> web.Response:
        listed = look_up(self._catalog, request.match_info["name"])
        return web.json_response(
            model_card(listed, self._created) if is_anthropic(request) else self._card(listed)
        )

    def _card(self, listed: Listed) -> Json:
        return {
            "id": listed.name,
            "object": "model",
            "created": self._created,
            "owned_by": "ringlet",
            "parent": listed.parent or None,
            "precision": shown_precision(listed.model.precision) or None,
            "max_model_len": listed.model.context or None,
        }


def _vectors(found: Embeddings, packed: bool) -> web.Response:
    def pack(vector: tuple[float, ...]) -> str:
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

    data = [
        {"object": "embedding", "index": index, "embedding": pack(vector) if packed else vector}
        for index, vector in enumerate(found.vectors)
    ]
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    return large_json({"object": "list", "model": found.model, "data": data, "usage": usage})
