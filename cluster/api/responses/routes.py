"""The Responses API's route."""

from aiohttp import web

from cluster.api.body import work_on_body
from cluster.api.dialect import EVENTS, Route, post
from cluster.api.responses.bodies import ResponsesBody
from cluster.api.responses.replies import ResponseReply
from cluster.entry.entry_node import EntryNode


class Responses:
    def __init__(self, entry: EntryNode) -> None:
        self._entry = entry

    def routes(self) -> list[Route]:
        return [post("/v1/responses", ResponsesBody, self._respond, "Answer a chat, storing nothing", EVENTS)]

    async def _respond(self, request: web.Request, body: ResponsesBody) -> web.StreamResponse:
        answers = await self._entry.answer(await work_on_body(body.request))
        reply = await work_on_body(lambda: ResponseReply(answers, body))
        return await reply.send(request, body.stream)
