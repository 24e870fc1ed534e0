"""Sample requests, and the HTTP application in front of an entry that plays given events."""

import asyncio
import contextlib
import json
import socket
from types import SimpleNamespace

from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from cluster.api.app import build_app
from cluster.api.auth import Auth
from cluster.api.node.status import StatusRoutes
from cluster.api.server import serving
from cluster.control.catalog import Catalog
from cluster.peers.problems import PeerProblems
from cluster.peers.roster import Roster
from cluster.protocol.events import Answers, Done, Text
from tests.support.budgets import BUDGET
from topology.state import Model

USER = {"role": "user", "content": "hi"}
GREETING = "Hi 🦙龘!"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Tells the weather", "parameters": CITY}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
DONE = Done("stop", 3, 0, 2)

# The least that each route takes.
WHOLE = {
    "/v1/chat/completions": {"messages": [USER]},
    "/v1/completions": {"prompt": "hi"},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": [USER], "max_tokens": 9},
    "/api/chat": {"messages": [USER], "stream": False},
    "/api/generate": {"prompt": "hi", "stream": False},
    "/process": {"prompt": "hi"},
    "/v1/generate": {"prompt": "hi"},
}
STREAMED = {path: body | {"stream": True} for path, body in WHOLE.items() if path != "/process"}
STREAMED["/v1/generate_stream"] = STREAMED.pop("/v1/generate")


class Player:
    """An exception among `events` is raised, and an asyncio.Event is waited for."""

    def __init__(self):
        self.events = [Text("Hi"), DONE]
        self.routing = None
        self.requests = []
        self.closed = asyncio.Event()

    async def answer(self, request):
        self.requests.append(request)
        return Answers("played", ((1, 2, 3),), [self._play() for _ in range(request.samples)], self.routing)

    async def language(self, model):
        return SimpleNamespace(tokenizer=SimpleNamespace(fim=None), image_layout=None)

    async def template(self, model):
        return "a template"

    async def _play(self):
        try:
            for event in self.events:
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, asyncio.Event):
                    await event.wait()
                else:
                    yield event
        finally:
            self.closed.set()


class Served(TestServer):
    """The node's own HTTP server, where aiohttp's test client expects aiohttp's."""

    def __init__(self, app, connections, tls=None):
        super().__init__(app)
        self._listener = socket.create_server((self.host, 0))
        self._serving = serving(app, self._listener, connections, tls)
        self.port = self._listener.getsockname()[1]
        self._root = URL(f"http://{self.host}:{self.port}")

    async def start_server(self, **_):
        self.http = await self._serving.__aenter__()

    async def close(self):
        await self._serving.__aexit__(None, None, None)
        self._listener.close()


@contextlib.asynccontextmanager
async def playing(auth=None, budget=BUDGET, connections=1024, tls=None, routes=()):
    """aiohttp's test client, with `player`, `catalog` and `url`."""
    player, roster = Player(), Roster("id", "a")
    catalog = Catalog(roster.announce)
    catalog.model_list.merge([Model("played", "", "", (), "native", 1, 99, "f32", ())])

    def snapshot():
        return [roster.membership()]

    status = StatusRoutes(roster, catalog, snapshot, PeerProblems(), covered=None).routes()
    app = build_app(
        player, None, catalog, snapshot, [*status, *routes], auth or Auth(("secret",), False), budget
    )
    async with TestClient(Served(app, connections, tls)) as client:
        client.player, client.catalog, client.url = player, catalog, str(client.make_url(""))
        yield client


def objects(text):
    """The JSON of a reply: one object, lines of them, or server-sent events."""
    lines = (line.removeprefix("data: ") for line in text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]
