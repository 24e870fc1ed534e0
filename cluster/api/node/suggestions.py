"""The route that plans the recommended models on this cluster, without asking the hub."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from cluster.api.dialect import Route, get
from cluster.api.fields import Json
from cluster.api.node.figures import per_second
from cluster.control.snapshot import Snapshot
from cluster.models.outlines import OUTLINES, outlined_model
from cluster.models.recommended import RECOMMENDED, Recommended
from topology.cost import predict
from topology.membership import group_of
from topology.placement import DoesNotFit
from topology.preview import disk_bytes, previews
from topology.state import NodeState


class SuggestionRoutes:
    def __init__(self, snapshot: Snapshot, placement: str) -> None:
        self._snapshot = snapshot
        self._placement = placement or "auto"

    def routes(self) -> list[Route]:
        return [get("/cluster/suggestions", self._serve, "Plan each recommended chat model on this cluster")]

    async def _serve(self, request: web.Request) -> web.Response:
        models = await asyncio.to_thread(suggestions, self._snapshot(), self._placement)
        return web.json_response({"models": models})


def suggestions(nodes: Sequence[NodeState], placement: str) -> list[Json]:
    """Lists the models that have an outline, the largest first."""
    entries = [entry for entry in RECOMMENDED if entry.short_name in OUTLINES]
    entries.sort(key=lambda entry: entry.billions, reverse=True)
    return [_suggestion(entry, nodes, placement) for entry in entries]


def _suggestion(entry: Recommended, nodes: Sequence[NodeState], placement: str) -> Json:
    group = group_of(nodes[0].follows, nodes)
    (preview,) = previews(group, outlined_model(entry, placement))
    facts = {
        "model": entry.short_name,
        "repository": entry.name,
        "use": entry.use,
        "weight_bytes": disk_bytes(preview.model),
    }
    plan = preview.verdict
    if isinstance(plan, DoesNotFit):
        return facts | {"fits": False, "memory": plan.needed, "nodes": 0, "predicted_tokens_per_second": None}
    return facts | {
        "fits": True,
        "memory": sum(stage.memory for stage in plan.holders),
        "nodes": len(plan.nodes),
        "predicted_tokens_per_second": per_second(predict(nodes, plan)),
    }
