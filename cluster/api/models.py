"""The routes that load, unload, list and remove models."""

import itertools
from dataclasses import replace
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from cluster.api.body import read_body
from cluster.api.status import draft_of, per_second
from cluster.errors import InvalidRequest, Unavailable
from cluster.models.library import Library
from cluster.models.names import split_precision
from cluster.peers.roster import Roster
from cluster.pipeline.attempts import Attempts
from engines.errors import ModelError
from topology.auto import choose
from topology.cost import predict
from topology.drafts import set_draft
from topology.offload import place_somehow
from topology.placement import DoesNotFit, offers
from topology.reconcile import deployments
from topology.settling import explain, settle
from topology.state import Model, NodeState

Json = dict[str, Any]


class Named(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    model: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")


class Load(Named):
    context: int | None = Field(None, ge=2, lt=2**31)
    draft: str | None = Field(None, min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    dry_run: bool = False


class Models:
    def __init__(self, roster: Roster, library: Library, attempts: Attempts, placement: str) -> None:
        self._roster, self._library, self._attempts, self._placement = roster, library, attempts, placement

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/cluster/models", self._list),
            web.post("/cluster/load", self._load),
            web.post("/cluster/unload", self._unload),
            web.post("/cluster/remove", self._unload),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        listed = []
        for model in self._roster.catalog.models():
            running = deployments(self._roster.nodes(), model.name)
            state = (
                ("ready" if running[0].ready else "loading")
                if running
                else "unloaded"
                if model.unloaded
                else "waiting"
            )
            stored = await self._library.run(self._library.stored_bytes, model.name)
            listed.append({**_summary(model), "state": state, "stored_bytes": stored})
        return web.json_response({"models": listed})

    async def _load(self, request: web.Request) -> web.Response:
        """Answers once the model is ready. It goes on loading if the caller hangs up."""
        body, catalog = await read_body(request, Load), self._roster.catalog
        model = await self._describe(body)
        if any(adapter.name == model.name for adapter in catalog.adapters()):
            raise InvalidRequest(
                f"an adapter is called {model.name}; unload it, or rename the model's folder", "model"
            )
        if body.dry_run:
            local = await self._library.run(lambda: self._library.files(model).is_local)
            return web.json_response({"model": model.name, "options": self._options(model, local)})
        nodes = self._roster.nodes()
        if (running := deployments(nodes, model.name)) and not (
            body.context or split_precision(body.model)[1]
        ):
            old = running[
                0
            ].plan.model  # another draft is no reason to settle again, and answers go on across it
            model = replace(model, precision=old.precision, context=old.context) if body.draft else model
        if running and (model.ask.precision or model.ask.context or body.draft):
            offered = offers(nodes, *(holding.plan.model.name for holding in deployments(nodes)))
            if isinstance(verdict := place_somehow(offered, settled := settle(offered, model)), DoesNotFit):
                raise Unavailable(f"{explain(offered, settled, verdict)} It stays loaded as it was.")
        catalog.add(model, afresh=any(note.model == model.name for node in nodes for note in node.failures))
        plan = await self._attempts.ready(await self._attempts.settled(model.name))
        return web.json_response({**_summary(plan.model), "stages": len(plan.stages), "reason": plan.reason})

    async def _describe(self, body: Load) -> Model:
        known = {model.name: model for model in self._roster.catalog.models()}
        model = await self._find(body, known)
        try:
            return (
                await self._library.run(self._library.with_draft, model, body.draft, known)
                if body.draft
                else model
            )
        except (ModelError, OSError) as error:
            raise InvalidRequest(str(error), "draft") from None

    async def _find(self, body: Load, known: dict[str, Model]) -> Model:
        """A model that the cluster knows goes by its API name too, on any node, and keeps its settings."""
        name, precision = split_precision(body.model)
        if model := known.get(name):
            if (body.context or 0) > model.max_context:
                raise InvalidRequest(
                    f"--context {body.context} is over the model's limit of {model.max_context}", "context"
                )
            ask = replace(
                model.ask, precision=precision or model.precision, context=body.context or model.ask.context
            )
            return replace(model, ask=ask, precision="", context=0, unloaded=False)
        try:
            model = await self._library.run(
                self._library.describe, body.model, body.context or 0, self._placement, known
            )
        except (ModelError, OSError) as error:
            raise InvalidRequest(str(error), "model") from None
        if (old := known.get(model.name)) and old.folder == model.folder:  # named by its path
            model = replace(model, ask=replace(model.ask, template=old.ask.template))
            return set_draft(model, old.ask.draft, next(iter(old.drafts), None))
        return model

    def _options(self, model: Model, local: bool) -> list[Json]:
        nodes = self._roster.nodes()
        others = [holding.plan.model.name for holding in deployments(nodes)]
        options = []
        for precision in dict.fromkeys(cost.precision for cost in model.costs):
            # In the coordinator's order: other models give way before experts go to disk.
            for placing, leaving in itertools.product((choose, place_somehow), ([], others)):
                offered = offers(nodes, model.name, *leaving)
                settled = settle(offered, replace(model, ask=replace(model.ask, precision=precision)))
                if not isinstance(plan := placing(offered, settled), DoesNotFit):
                    break
            cost, fits = settled.cost(on_core=True), not isinstance(plan, DoesNotFit)
            seconds = None if isinstance(plan, DoesNotFit) else predict(nodes, plan)
            option = {
                "precision": precision,
                "context": settled.context,
                "download_bytes": 0 if local else _download_bytes(settled, nodes),
                "disk_bytes": cost.head + model.layers * cost.layer,
                "unloads": [name for name in leaving if name != model.name and fits],
                "predicted_tokens_per_second": per_second(seconds),
                "offloaded": not isinstance(plan, DoesNotFit) and plan.offloaded,
            }
            if isinstance(plan, DoesNotFit):
                options.append({**option, "stages": [], "memory": plan.needed, "available": plan.available})
            else:
                stages = [
                    {"node": self._roster.name_of(s.node), "device": s.device, "start": s.start, "end": s.end}
                    for s in plan.stages
                ]
                options.append(
                    {**option, "stages": stages, "memory": sum(stage.memory for stage in plan.stages)}
                )
        return options

    async def _unload(self, request: web.Request) -> web.Response:
        model = self._roster.catalog.find((await read_body(request, Named)).model)
        self._roster.catalog.unload(model, remove=request.path.endswith("remove"))
        return web.json_response(_summary(model))


def _summary(model: Model) -> Json:
    return {
        "model": model.name,
        "precision": model.precision or model.ask.precision or None,
        "context": model.context or model.ask.context or None,
        "engine": model.engine,
        "embeds": model.embeds,
        "draft": draft_of(model),
        "source": model.folder or "hub",
    }


def _download_bytes(model: Model, nodes: list[NodeState]) -> int:
    """At most: only a deployed model's stock is known."""
    held = {
        layer
        for node in nodes
        for stock in node.stock
        if stock.weights == model.weights
        for layer in stock.layers
    }
    return (
        0
        if model.folder
        else sum(file.size for file in model.files) * (model.layers - len(held)) // model.layers
    )
