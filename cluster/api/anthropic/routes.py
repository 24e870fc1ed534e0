"""Anthropic's routes."""

from collections.abc import Sequence
from datetime import UTC, datetime

from aiohttp import web

from cluster.api.anthropic.bodies import CountBody, MessagesBody
from cluster.api.anthropic.replies import MessageReply
from cluster.api.body import work_on_body
from cluster.api.dialect import EVENTS, Route, post
from cluster.api.fields import Json
from cluster.api.listing import Listed, look_up
from cluster.control.catalog import Catalog
from cluster.entry.entry_node import EntryNode


class Anthropic:
    def __init__(self, entry: EntryNode, catalog: Catalog) -> None:
        self._entry = entry
        self._catalog = catalog

    def routes(self) -> list[Route]:
        return [
            post("/v1/messages", MessagesBody, self._messages, "Answer a chat", EVENTS),
            post("/v1/messages/count_tokens", CountBody, self._count, "Count a chat's tokens"),
        ]

    async def _messages(self, request: web.Request, body: MessagesBody) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(body.request))
        return await MessageReply(answers, body).send(request, body.stream)

    async def _count(self, request: web.Request, body: CountBody) -> web.Response:
        model = look_up(self._catalog, body.target).model
        tokens = await self._entry.tokenize(model.name, await work_on_body(body.chat))
        return web.json_response({"input_tokens": len(tokens)})


def is_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def model_card(listed: Listed, created: int) -> Json:
    return {
        "type": "model",
        "id": listed.name,
        "display_name": listed.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": listed.model.context or None,
        "max_tokens": listed.model.context or None,
        **dict.fromkeys(("capabilities", "deprecated_at", "line", "retires_at")),
    }


def model_page(names: Sequence[Listed], created: int) -> Json:
    first, last = (names[0].name, names[-1].name) if names else (None, None)
    cards = [model_card(listed, created) for listed in names]
    return {"data": cards, "has_more": False, "first_id": first, "last_id": last}
