"""The Responses API's route."""

from aiohttp import web

from cluster.api.body import work_on_body
from cluster.api.dialect import EVENTS, Route, post
from cluster.api.exchange import CURRENT
from cluster.api.responses.bodies import ResponsesBody
from cluster.api.responses.history import Conversation, ResponseHistory
from cluster.api.responses.replies import ResponseReply
from cluster.budget.memory import charge
from cluster.entry.entry_node import EntryNode
from cluster.protocol.caller import current_caller
from cluster.protocol.request import Request

HISTORY_SHARE = (
    8  # conversations are kept in one part in this many of the bound on requests' memory, and beside it
)
UNPACKED_GROWTH = 8


class Responses:
    def __init__(self, entry: EntryNode, memory_bound: int) -> None:
        self._entry = entry
        self._history = ResponseHistory(memory_bound // HISTORY_SHARE)

    def routes(self) -> list[Route]:
        return [post("/v1/responses", ResponsesBody, self._respond, "Answer a chat", EVENTS)]

    async def _respond(self, request: web.Request, body: ResponsesBody) -> web.StreamResponse:
        earlier = Conversation(owner=current_caller().id)
        if body.previous_response_id:
            earlier = self._history.find(body.previous_response_id, earlier.owner)
            charge(UNPACKED_GROWTH * earlier.size)
            CURRENT.get().body_bytes += earlier.size  # it is as much work as if it had been sent

        def translate() -> tuple[Request, Conversation | None]:
            said = body.said()
            return body.request([*earlier.messages(), *said]), earlier.then(said) if body.store else None

        translated, conversation = await work_on_body(translate)
        answers = await self._entry.answer(translated)
        reply = await work_on_body(lambda: ResponseReply(answers, body, self._history, conversation))
        return await reply.send(request, body.stream)
