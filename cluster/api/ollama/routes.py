"""Ollama's routes."""

import hashlib
from typing import TypeVar

from aiohttp import web

from cluster import __version__
from cluster.api.body import work_on_body
from cluster.api.dialect import LINES, Route, get, post
from cluster.api.encoding import dumps, large_json
from cluster.api.exchange import CURRENT
from cluster.api.fields import Json
from cluster.api.listing import Listed, listing, look_up
from cluster.api.ollama.bodies import (
    AnswerBody,
    EmbedBody,
    GenerateBody,
    NameBody,
    OldEmbedBody,
    OllamaChatBody,
)
from cluster.api.ollama.replies import GenerateReply, OllamaChatReply, OllamaReply, nanoseconds, now
from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.entry.embedding import Embedder, Embeddings
from cluster.entry.entry_node import EntryNode
from cluster.protocol.request import Request
from topology.gguf_precisions import shown_precision
from topology.reconcile import deployments

B = TypeVar("B", bound=AnswerBody)

API_VERSION = "0.12.11"  # clients choose features by Ollama's version
NEVER = "2200-01-01T00:00:00Z"
FAMILY = "ringlet"  # clients read `model_info` under the name that it gives as the architecture


class Ollama:
    def __init__(self, entry: EntryNode, embedder: Embedder, catalog: Catalog, snapshot: Snapshot) -> None:
        self._entry = entry
        self._embedder = embedder
        self._catalog = catalog
        self._snapshot = snapshot
        self._started = now()

    def routes(self) -> list[Route]:
        return [
            post("/api/chat", OllamaChatBody, self._chat, "Answer a chat", LINES),
            post("/api/generate", GenerateBody, self._generate, "Answer one prompt", LINES),
            post("/api/embed", EmbedBody, self._embed, "Embed texts with a sentence model"),
            post("/api/embeddings", OldEmbedBody, self._embed_one, "Embed one text"),
            post("/api/show", NameBody, self._show, "Describe a model"),
            post("/api/pull", NameBody, self._pull, "Succeed if the cluster has the model; download nothing"),
            get("/api/tags", self._tags, "List the models, adapters and aliases"),
            get("/api/ps", self._running, "List the models that are in memory"),
            get("/api/version", self._version, "The version of Ollama's API, and Ringlet's own"),
        ]

    async def _chat(self, request: web.Request, body: OllamaChatBody) -> web.StreamResponse:
        body = self._untagged(body)
        return await self._answer(request, body, await work_on_body(body.request), OllamaChatReply)

    async def _generate(self, request: web.Request, body: GenerateBody) -> web.StreamResponse:
        body = self._untagged(body)
        templated = body.prompt and not body.raw and await self._template(self._look_up(body.target))
        asked = await work_on_body(lambda: body.request(bool(templated)))
        return await self._answer(request, body, asked, GenerateReply)

    async def _answer(
        self, request: web.Request, body: AnswerBody, asked: Request | None, reply: type[OllamaReply]
    ) -> web.StreamResponse:
        if asked:
            return await reply(await self._entry.answer(asked)).send(request, body.stream)
        listed = self._look_up(body.target)
        if body.unloads:
            self._catalog.unload(listed.model)
        else:
            self._catalog.wake(listed.model)
        done = {"done": True, "done_reason": "unload" if body.unloads else "load"}
        return _one_line({"model": listed.name, "created_at": now(), **reply.content(), **done})

    async def _embed(self, request: web.Request, body: EmbedBody) -> web.Response:
        if not body.input:
            return web.json_response({"model": self._look_up(body.target).name, "embeddings": []})
        found = await self._vectors(body.target, body.input, body.truncate, body.dimensions)
        cost = {"prompt_eval_count": found.tokens, "total_duration": nanoseconds(CURRENT.get().seconds)}
        reply = {"model": found.model, "embeddings": found.vectors, **cost}
        return await CURRENT.get().budget.in_thread(found.size, lambda: large_json(reply))

    async def _embed_one(self, request: web.Request, body: OldEmbedBody) -> web.Response:
        if not body.prompt:
            return web.json_response({"embedding": []})
        found = await self._vectors(body.target, [body.prompt], truncate=True, dimensions=0)
        return web.json_response({"embedding": found.vectors[0]})

    async def _vectors(self, model: str, texts: list[str], truncate: bool, dimensions: int) -> Embeddings:
        found = await self._embedder.embed(self._name(model), texts, truncate, dimensions or None)
        CURRENT.get().summary = f"{found.model} {found.tokens} tokens"
        return found

    async def _show(self, request: web.Request, body: NameBody) -> web.Response:
        listed = self._look_up(body.target)
        model = listed.model
        template = await self._template(listed)
        capabilities = ["embedding"] if model.embeds else ["completion", "tools"]
        if "think" in template or "reasoning" in template:
            capabilities.append("thinking")
        if not model.embeds and await self._entry.sees(model.name):
            capabilities.append("vision")
        info = {
            "general.architecture": FAMILY,
            "general.basename": listed.name,
            f"{FAMILY}.block_count": model.layers,
            f"{FAMILY}.context_length": model.context or model.max_context,
        }
        return web.json_response(
            {
                "modified_at": self._started,
                "template": template,
                "details": _details(listed),
                "model_info": info,
                "capabilities": capabilities,
            }
        )

    async def _pull(self, request: web.Request, body: NameBody) -> web.Response:
        self._look_up(body.target)
        return _one_line({"status": "success"})

    async def _tags(self, request: web.Request) -> web.Response:
        cards = [_card(each) | {"modified_at": self._started} for each in listing(self._catalog)]
        return web.json_response({"models": cards})

    async def _running(self, request: web.Request) -> web.Response:
        cards = []
        for plan in (deployment.plan for deployment in deployments(self._snapshot()) if deployment.ready):
            memory = {
                "size": sum(stage.memory for stage in plan.stages),
                "size_vram": sum(stage.memory for stage in plan.stages if stage.device != "cpu"),
            }
            card = _card(Listed(plan.model.name, plan.model))
            cards.append({**card, **memory, "expires_at": NEVER, "context_length": plan.model.context})
        return web.json_response({"models": cards})

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": API_VERSION, "ringlet": __version__})

    async def _template(self, listed: Listed) -> str:
        return "" if listed.model.embeds else await self._entry.template(listed.model.name)

    def _name(self, name: str) -> str:
        """Drops the `:latest` that Ollama's clients add to a name without a tag, unless an alias has it."""
        if self._catalog.is_alias(name):
            return name
        return name.removesuffix(":latest")

    def _untagged(self, body: B) -> B:
        return body.model_copy(update={"model": self._name(body.model)})

    def _look_up(self, name: str) -> Listed:
        return look_up(self._catalog, self._name(name))


def _one_line(data: Json) -> web.Response:
    """Returns one line of JSON, which serves both as a whole reply and as a stream."""
    return web.json_response(text=dumps(data) + "\n")


def _card(listed: Listed) -> Json:
    return {
        "name": listed.name,
        "model": listed.name,
        "size": sum(file.size for file in listed.model.files),
        "digest": hashlib.sha256(f"{listed.name} {listed.model.weights}".encode()).hexdigest(),
        "details": _details(listed),
    }


def _details(listed: Listed) -> Json:
    model = listed.model
    return {
        "parent_model": listed.parent,
        "format": "gguf" if any(file.name.endswith(".gguf") for file in model.files) else "safetensors",
        "family": FAMILY,
        "families": [FAMILY],
        "parameter_size": "",
        "quantization_level": shown_precision(model.precision or model.ask.precision).upper(),
    }
