"""The routes that load, unload, list and remove models."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from aiohttp import web

from cluster.api.dialect import Route, get, post
from cluster.api.fields import Json
from cluster.api.node.bodies import ModelLoad, ModelName
from cluster.api.node.figures import model_fields, per_second
from cluster.api.node.manager import ModelManager
from cluster.control.catalog import Catalog
from cluster.control.copies import remove, reveal
from cluster.control.snapshot import Snapshot
from cluster.entry.dispatcher import Dispatcher
from cluster.models.names import split_precision
from cluster.models.repository import ModelRepository
from cluster.models.spellings import standard_name
from cluster.protocol.caller import current_caller
from cluster.protocol.errors import Unavailable, UnknownModel
from topology.cost import predict
from topology.gguf_precisions import shown_precision
from topology.layers import as_planned_by
from topology.membership import group_of
from topology.offload import place_somehow
from topology.placement import DoesNotFit, offers
from topology.preview import Preview, disk_bytes, download_bytes, previews
from topology.reconcile import deployments
from topology.settling import explain, settle
from topology.state import Model, NodeState


class ModelRoutes:
    def __init__(
        self,
        catalog: Catalog,
        snapshot: Snapshot,
        repository: ModelRepository,
        manager: ModelManager,
        dispatcher: Dispatcher,
    ) -> None:
        self._catalog = catalog
        self._snapshot = snapshot
        self._repository = repository
        self._manager = manager
        self._dispatcher = dispatcher

    def routes(self) -> list[Route]:
        return [
            get("/cluster/models", self._list, "List the models, the default first"),
            post("/cluster/load", ModelLoad, self._load, "Load a model, or preview each precision"),
            post("/cluster/unload", ModelName, self._unload, "Free a model's memory"),
            post("/cluster/remove", ModelName, self._remove, "Unload a model, and delete its weights"),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        listed = []
        is_admin = current_caller().admin
        for model in self._catalog.models():
            state = _state(model, self._snapshot())
            stored = await self._repository.run(self._repository.stored_bytes, model.name)
            facts = {
                "state": state,
                "unloading": model.unloaded and state != "unloaded",
                "usable": is_admin or not model.unloaded or bool(model.unload_cause),
                "vision": model.has_encoder,
                "stored_bytes": stored,
                "copies": model.copies,
            }
            listed.append(_summary(model) | facts)
        return web.json_response({"models": listed, "admin": is_admin})

    async def _load(self, request: web.Request, body: ModelLoad) -> web.Response:
        """Answers once the model is ready. It goes on loading if the caller hangs up."""
        model = await self._manager.describe(body.model, body.context or 0)
        model = await self._manager.with_kv(model, body.kv or "")
        model = await self._manager.with_split(model, body.split or "")
        if body.draft:
            model = await self._manager.with_draft(model, body.draft)
        if body.replicas:
            model = replace(model, ask=replace(model.ask, replicas=str(body.replicas)))
        if body.dry_run:
            return web.json_response({"model": model.name, "options": await self._options(model)})
        nodes = self._snapshot()
        running = deployments(nodes, model.name)
        _, precision = split_precision(body.model)
        if (
            running
            and (body.draft or body.split or body.replicas)
            and not (body.context or precision or body.kv)
        ):
            # Another draft, split or count of replicas is no reason to settle again, and answers go on across it.
            old = running[0].plan.model
            model = replace(model, precision=old.precision, context=old.context)
        if running and (model.ask.precision or model.ask.context or body.draft or body.kv):
            _check_fits(model, nodes)
        has_failed = any(failure.model == model.name for node in nodes for failure in node.failures)
        if body.split:
            self._catalog.set_split(model)
        self._catalog.add(model, afresh=has_failed)
        reveal(self._catalog, self._catalog.find(model.name))
        settled = await self._dispatcher.settled(model.name)
        plan = await self._dispatcher.ready(settled)
        return web.json_response({**_summary(plan.model), "stages": len(plan.stages), "reason": plan.reason})

    async def _options(self, model: Model) -> list[Json]:
        local = bool(model.folder) or await self._repository.run(
            lambda: self._repository.files(model).is_local
        )
        nodes = self._snapshot()
        group = group_of(nodes[0].follows, nodes)
        return [
            _option(preview, nodes, 0 if local else download_bytes(nodes, preview.model))
            for preview in await asyncio.to_thread(previews, group, model)
        ]

    async def _unload(self, request: web.Request, body: ModelName) -> web.Response:
        model = self._catalog.find(body.model)
        self._catalog.unload(model)
        return web.json_response(_summary(model))

    async def _remove(self, request: web.Request, body: ModelName) -> web.Response:
        """It takes no other case, and no name without its organisation: that may be a model that is gone already."""
        model = self._catalog.find(body.model)
        name, _ = split_precision(body.model)
        is_exact = body.model in ("", model.name) or standard_name(name) in (
            model.name,
            model.name.partition(":")[0],
        )
        if not (is_exact or name in (model.name, *model.copies) or self._catalog.is_alias(body.model)):
            raise UnknownModel(f"there is no model {name[:200]!r}. Did you mean {model.name}?", "model")
        return web.json_response(_summary(model) | {"model": remove(self._catalog, model, body.model)})


def _check_fits(model: Model, nodes: Sequence[NodeState]) -> None:
    """Raises Unavailable if a running model wouldn't fit with new settings, even with the others unloaded."""
    offered = offers(nodes, *(deployment.plan.model.name for deployment in deployments(nodes)))
    settled = settle(offered, as_planned_by(nodes, model))
    placement = place_somehow(offered, settled)
    if isinstance(placement, DoesNotFit):
        raise Unavailable(f"{explain(offered, settled, placement)} It stays loaded as it was.")


def _summary(model: Model) -> Json:
    source = model.folder or "hub"
    return model_fields(model) | {"source": source if current_caller().admin else ""}


def _state(model: Model, nodes: Sequence[NodeState]) -> str:
    running = deployments(nodes, model.name)
    if running:
        return "ready" if any(each.ready for each in running) else "loading"
    return "unloaded" if model.unloaded else "waiting"


def _option(preview: Preview, nodes: Sequence[NodeState], download: int) -> Json:
    option = {
        "precision": shown_precision(preview.model.precision),
        "context": preview.model.context,
        "download_bytes": download,
        "disk_bytes": disk_bytes(preview.model),
        "unloads": preview.unloads,
        "predicted_tokens_per_second": None,
        "offloaded": False,
        "stages": [],
    }
    plan = preview.verdict
    if isinstance(plan, DoesNotFit):
        return option | {"memory": plan.needed, "available": plan.available}
    names = {node.id: node.name for node in nodes}
    return option | {
        "predicted_tokens_per_second": per_second(predict(nodes, plan)),
        "offloaded": plan.offloaded,
        "stages": [
            {"node": names[s.node], "device": s.device, "start": s.start, "end": s.end} for s in plan.holders
        ],
        "memory": sum(stage.memory for stage in plan.holders),
    }
