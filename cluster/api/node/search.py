"""The route that searches for models to load."""

from aiohttp import web

from cluster.api.dialect import Route, post
from cluster.api.node.bodies import Search
from cluster.api.node.figures import per_second
from cluster.control.snapshot import Snapshot
from cluster.models.repository import ModelRepository
from cluster.models.search import search
from topology.estimates import estimate


class SearchRoutes:
    def __init__(self, snapshot: Snapshot, repository: ModelRepository) -> None:
        self._snapshot = snapshot
        self._repository = repository

    def routes(self) -> list[Route]:
        return [post("/cluster/search", Search, self._search, "Find recommended, local and hub models")]

    async def _search(self, request: web.Request, body: Search) -> web.Response:
        found, hub_problem = await self._repository.run(search, body.words)
        nodes = self._snapshot()
        models = []
        for model in found:
            guess = estimate(nodes, model.weights, model.read_share, model.is_q4)
            models.append(
                {
                    "model": model.name,
                    "source": model.source,
                    "note": model.note,
                    "weight_bytes": model.weights,
                    "fits": guess.fits,
                    "predicted_tokens_per_second": per_second(guess.token_seconds),
                }
            )
        return web.json_response({"models": models, "hub_problem": hub_problem or None})
