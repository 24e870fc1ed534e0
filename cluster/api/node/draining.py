"""The routes `/cluster/drain` and `/cluster/resume`, which act on the node that is called."""

from aiohttp import web

from cluster.api.dialect import Route
from cluster.api.fields import Json
from cluster.api.open_requests import OpenRequests
from cluster.control.drain import Drainer
from cluster.peers.roster import Roster
from cluster.protocol.errors import RequestError
from topology.state import Plan


class NotDrained(RequestError):
    status = 409
    code = "not_drained"


class DrainRoutes:
    def __init__(self, roster: Roster, drainer: Drainer, requests: OpenRequests) -> None:
        self._roster = roster
        self._drainer = drainer
        self._requests = requests

    def routes(self) -> list[Route]:
        return [
            Route(
                "POST", "/cluster/drain", self._drain, "Hand over this node's layers, and let its answers end"
            ),
            Route("POST", "/cluster/resume", self._resume, "Offer this node's memory again"),
        ]

    async def _drain(self, request: web.Request) -> web.Response:
        drained = await self._drainer.drain()
        name = self._roster.name
        if drained.problems:
            remedy = "Add a node or unload a model, and drain again. `ringlet resume` ends the drain."
            raise NotDrained(" ".join([f"node {name} can't leave yet.", *drained.problems, remedy]))
        if self._drainer.is_draining:
            await self._requests.wait()
        if not self._drainer.is_draining:
            raise NotDrained(f"node {name} was resumed before it had drained")
        moved = [self._moved(plan) for plan in drained.plans]
        return web.json_response(
            {"node": name, "draining": True, "moved": moved, "open_requests": self._requests.count()}
        )

    async def _resume(self, request: web.Request) -> web.Response:
        self._drainer.resume()
        return web.json_response({"node": self._roster.name, "draining": False})

    def _moved(self, plan: Plan) -> Json:
        return {
            "model": plan.model.name,
            "nodes": [self._roster.name_of(node) for node in plan.nodes],
            "reduced": plan.reduced,
            "offloaded": plan.offloaded,
        }
