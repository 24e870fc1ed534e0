"""OpenAI's routes."""

import contextlib
import logging
import secrets
import time
from typing import Any

from aiohttp import web

from cluster.api.body import read_body
from cluster.api.openai_requests import ChatBody, CompletionBody
from cluster.api.sse import KEEP_ALIVE_SECONDS, EventStream
from cluster.errors import RequestError
from cluster.peers.roster import Roster
from cluster.pipeline.entry import Entry
from cluster.pipeline.events import Answers, Done, Text
from cluster.tasks import merged
from topology.state import Model

log = logging.getLogger(__name__)

Json = dict[str, Any]
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class _Reply:
    """The JSON of one chat or text completion, whole or in chunks."""

    def __init__(self, chat: bool, model: str, samples: int) -> None:
        self._chat, self._samples = chat, samples
        identifier = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._common = {"id": identifier, "created": int(time.time()), "model": model}
        self.done: dict[int, Done] = {}

    def whole(self, texts: list[str]) -> Json:
        choices = [
            self._choice(index, text, "message", {"role": "assistant", "content": text, "refusal": None})
            for index, text in enumerate(texts)
        ]
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._common, "object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, text: str, first: bool) -> Json:
        delta = ({"role": "assistant"} if first else {}) | ({"content": text} if text or first else {})
        return self._chunk([self._choice(index, text, "delta", delta)])

    def usage_chunk(self) -> Json:
        return {**self._chunk([]), "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return {**self._common, "object": kind, "choices": choices}

    def _choice(self, index: int, text: str, chat_field: str, chat_value: Json) -> Json:
        reason = self.done[index].reason if index in self.done else None
        content = {chat_field: chat_value} if self._chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json:
        firsts = [
            done for index, done in self.done.items() if index % self._samples == 0
        ]  # a prompt counts once
        prompt = sum(done.prompt_tokens for done in firsts)
        completion = sum(done.completion_tokens for done in self.done.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


class OpenAI:
    def __init__(self, entry: Entry, roster: Roster) -> None:
        self._entry, self._roster = entry, roster
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completion),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await read_body(request, ChatBody))

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await read_body(request, CompletionBody))

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response(
            {"object": "list", "data": list(map(self._card, self._roster.catalog.models()))}
        )

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card(self._roster.catalog.find(request.match_info["name"])))

    def _card(self, model: Model) -> Json:
        card = {"id": model.name, "object": "model", "created": self._created, "owned_by": "ringlet"}
        return {**card, "precision": model.precision or None, "max_model_len": model.context or None}

    async def _answer(self, request: web.Request, body: ChatBody | CompletionBody) -> web.StreamResponse:
        answers = await self._entry.answer(body.request())
        reply = _Reply(isinstance(body, ChatBody), answers.model, body.n)
        if body.stream:
            return await _stream(
                EventStream(request), answers, reply, bool(body.stream_options.include_usage)
            )
        pieces: list[list[str]] = [[] for _ in answers.streams]
        async with contextlib.aclosing(merged(answers.streams, KEEP_ALIVE_SECONDS)) as events:
            async for item in events:
                match item:
                    case index, Text(text):
                        pieces[index].append(text)
                    case index, Done() as done:
                        reply.done[index] = done
        return web.json_response(reply.whole(["".join(texts) for texts in pieces]))


async def _stream(
    stream: EventStream, answers: Answers, reply: _Reply, with_usage: bool
) -> web.StreamResponse:
    begun: set[int] = set()
    try:
        async with contextlib.aclosing(merged(answers.streams, KEEP_ALIVE_SECONDS)) as events:
            async for item in events:
                if item is None:
                    await stream.keep_alive()
                    continue
                index, event = item
                if isinstance(event, Done):
                    reply.done[index] = event
                await stream.send(
                    reply.chunk(index, event.text if isinstance(event, Text) else "", index not in begun)
                )
                begun.add(index)
        if with_usage:
            await stream.send(reply.usage_chunk())
    except ConnectionError:
        return stream.response
    except Exception as error:
        if not stream.begun:
            raise
        if not isinstance(error, RequestError):
            log.exception("A stream failed")
        await stream.send(error_body(error if isinstance(error, RequestError) else RequestError(repr(error))))
    await stream.send("[DONE]")
    return stream.response
