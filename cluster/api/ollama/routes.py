"""Ollama's routes."""

import hashlib
from datetime import UTC, datetime, timedelta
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
from cluster.api.ollama.durations import idle_limit
from cluster.api.ollama.names import ollama_name
from cluster.api.ollama.replies import GenerateReply, OllamaChatReply, OllamaReply, nanoseconds, now
from cluster.api.ollama.truncation import Fitted, answer_truncated
from cluster.config.durations import LEAST_SECONDS
from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.entry.embedding import Embedder, Embeddings
from cluster.entry.entry_node import EntryNode
from cluster.protocol.caller import current_caller, require_admin
from cluster.protocol.preset import system_of
from cluster.protocol.request import Chat, Request
from topology.gguf_precisions import shown_precision
from topology.idling import idle_seconds_allowed
from topology.reconcile import deployments
from topology.state import Model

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
            get("/api/tags", self._tags, "List the models, adapters and aliases"),
            get("/api/ps", self._running, "List the models that are in memory"),
            get("/api/version", self._version, "The version of Ollama's API, and Ringlet's own"),
        ]

    async def _chat(self, request: web.Request, body: OllamaChatBody) -> web.StreamResponse:
        _check_keep_alive(body.keep_alive)
        body = self._untagged(body)
        asked = await work_on_body(body.request)
        if not asked:
            return self._load_or_unload(body, OllamaChatReply)
        fitted = await self._answer(body, asked)
        reply = OllamaChatReply(fitted.answers)
        reply.dropped = fitted.dropped
        return await reply.send(request, body.stream)

    async def _generate(self, request: web.Request, body: GenerateBody) -> web.StreamResponse:
        _check_keep_alive(body.keep_alive)
        body = self._untagged(body)
        templated = body.prompt and not body.raw and await self._template(self._look_up(body.target))
        asked = await work_on_body(lambda: body.request(bool(templated)))
        if not asked:
            return self._load_or_unload(body, GenerateReply)
        fitted = await self._answer(body, asked)
        reply = GenerateReply(fitted.answers)
        reply.dropped = fitted.dropped
        if isinstance(fitted.prompt, Chat):
            reply.conversation = fitted.prompt.messages
        elif isinstance(fitted.prompt, str) and not body.raw:
            reply.conversation = await work_on_body(body.conversation)
        return await reply.send(request, body.stream)

    async def _answer(self, body: AnswerBody, asked: Request) -> Fitted:
        if body.truncate:
            fitted = await answer_truncated(self._entry.answer, asked)
        else:
            fitted = Fitted(await self._entry.answer(asked), asked.prompts[0])
        self._keep_alive(fitted.answers.model, body.keep_alive)
        return fitted

    def _load_or_unload(self, body: AnswerBody, reply: type[OllamaReply]) -> web.Response:
        listed = self._look_up(body.target)
        model = listed.model
        unloads = body.keep_alive == 0
        if unloads:
            self._catalog.unload(model)
        elif not current_caller().admin:
            self._catalog.wake(model)
        else:
            seconds = model.keep_alive if body.keep_alive is None else idle_limit(body.keep_alive)
            self._catalog.keep_alive(model, seconds)
        done = {"done": True, "done_reason": "unload" if unloads else "load"}
        return _one_line({"model": listed.name, "created_at": now(), **reply.content(), **done})

    def _keep_alive(self, name: str, asked: float | None) -> None:
        """Records a request's `keep_alive`. Without one, the model keeps the last that it was given."""
        if asked is not None and current_caller().admin:
            model = look_up(self._catalog, name).model
            if idle_limit(asked) != model.keep_alive:
                self._catalog.keep_alive(model, idle_limit(asked))

    async def _embed(self, request: web.Request, body: EmbedBody) -> web.Response:
        _check_keep_alive(body.keep_alive)
        if not body.input:
            return web.json_response({"model": self._look_up(body.target).name, "embeddings": []})
        found = await self._vectors(body.target, body.input, body.truncate, body.dimensions)
        self._keep_alive(found.model, body.keep_alive)
        cost = {"prompt_eval_count": found.tokens, "total_duration": nanoseconds(CURRENT.get().seconds)}
        reply = {"model": found.model, "embeddings": found.vectors, **cost}
        return await CURRENT.get().budget.in_thread(found.size, lambda: large_json(reply))

    async def _embed_one(self, request: web.Request, body: OldEmbedBody) -> web.Response:
        _check_keep_alive(body.keep_alive)
        if not body.prompt:
            return web.json_response({"embedding": []})
        found = await self._vectors(body.target, [body.prompt], truncate=True, dimensions=0)
        self._keep_alive(found.model, body.keep_alive)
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
        if model.reranks:  # Ollama has no word or route for that
            capabilities = []
        language = None if model.embeds else await self._entry.language(model.name)
        if language and language.tokenizer.fim:
            capabilities.append("insert")
        if "think" in template or "reasoning" in template:
            capabilities.append("thinking")
        if language and language.image_layout:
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
                "system": system_of(model.preset),
                "details": _details(listed),
                "model_info": info,
                "capabilities": capabilities,
            }
        )

    async def _tags(self, request: web.Request) -> web.Response:
        shown = (each for each in listing(self._catalog) if each.parent or not each.model.unlisted)
        return web.json_response({"models": [_card(each) | {"modified_at": self._started} for each in shown]})

    async def _running(self, request: web.Request) -> web.Response:
        cards = []
        nodes = self._snapshot()
        ready = [each for each in deployments(nodes) if each.ready]
        for model in dict.fromkeys(each.plan.model.name for each in ready):
            replicas = [each for each in ready if each.plan.model.name == model]
            stages = [stage for each in replicas for stage in each.plan.holders]
            plan = replicas[0].plan
            record = self._catalog.model_list.get(plan.model.name) or plan.model
            name = record.copies[0] if record.unlisted else record.name
            state = {
                "size": sum(stage.memory for stage in stages),
                "size_vram": sum(stage.memory for stage in stages if stage.device != "cpu"),
                "expires_at": _expiry(
                    record,
                    idle_seconds_allowed(nodes, record, [each.plan for each in replicas]),
                    min(each.idle_seconds for each in replicas),
                ),
                "context_length": plan.model.context,
            }
            cards.append(_card(Listed(name, plan.model)) | state)
        return web.json_response({"models": cards})

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": API_VERSION, "ringlet": __version__})

    async def _template(self, listed: Listed) -> str:
        return "" if listed.model.embeds else await self._entry.template(listed.model.name)

    def _name(self, name: str) -> str:
        return ollama_name(self._catalog, name)

    def _untagged(self, body: B) -> B:
        return body.model_copy(update={"model": self._name(body.model)})

    def _look_up(self, name: str) -> Listed:
        return look_up(self._catalog, self._name(name))


def _check_keep_alive(asked: float | None) -> None:
    """Refuses a guest's request to unload. Its other times are ignored, since many clients always send one."""
    if asked == 0:
        require_admin("unload a model, as `keep_alive: 0` does")


def _one_line(data: Json) -> web.Response:
    """Returns one line of JSON, which serves both as a whole reply and as a stream."""
    return web.json_response(text=dumps(data) + "\n")


def _expiry(model: Model, allowed_seconds: float, idle_seconds: float) -> str:
    if model.unloaded:  # Ollama's CLI shows a time in the past as "Stopping..."
        return now()
    if not allowed_seconds:
        return NEVER
    left = timedelta(seconds=max(LEAST_SECONDS, allowed_seconds - idle_seconds))
    return (datetime.now(UTC) + left).isoformat().replace("+00:00", "Z")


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
