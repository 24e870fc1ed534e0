"""Chooses the model and the adapters that answer a request."""

from dataclasses import dataclass

from cluster.models.library import Library
from cluster.peers.roster import Roster
from cluster.pipeline.embedding import Embedder
from cluster.pipeline.events import Routing
from cluster.pipeline.request import Options, Request
from engines.batch import Mix, Share


@dataclass(frozen=True)
class Route:
    model: str  # the base, as `Catalog.find` takes it
    name: str  # for the reply
    mix: Mix = ()
    options: Options = Options()  # the expert's, for what the request leaves out
    routing: Routing | None = None


class Router:
    def __init__(self, roster: Roster, library: Library, embedder: Embedder) -> None:
        self._roster, self._library, self._embedder = roster, library, embedder

    async def run(self) -> None:
        """Keeps the examples' embeddings ready."""

    async def choose(self, request: Request) -> Route:
        for adapter in self._roster.catalog.adapters():
            if adapter.name == request.model:
                return Route(adapter.model, adapter.name, (Share(adapter.key, 1),))
        return Route(request.model, self._roster.catalog.find(request.model).name)
