"""The routes that list, load and unload adapters."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from cluster.adapters.loader import AdapterLoader
from cluster.api.dialect import Route, get, post
from cluster.api.fields import Json
from cluster.api.node.bodies import AdapterLoad, AdapterName
from cluster.control.adapter_registry import check_name, publish, withdraw
from cluster.entry.leases import AdapterLeases
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted, InvalidRequest, NotFound, Unavailable
from engines.errors import ModelError
from topology.adapters import held_bytes
from topology.reconcile import deployments
from topology.state import Adapter, NodeState

SPREAD_SECONDS = 30  # for every node to hear of a change. One that takes longer catches up by itself.


class Adapters:
    def __init__(self, roster: Roster, adapter_loader: AdapterLoader, leases: AdapterLeases) -> None:
        self._roster = roster
        self._catalog = roster.catalog
        self._adapter_loader = adapter_loader
        self._leases = leases

    def routes(self) -> list[Route]:
        return [
            get("/cluster/adapters", self._list, "List the adapters"),
            post("/cluster/adapters/load", AdapterLoad, self._load, "Load or replace an adapter"),
            post("/cluster/adapters/unload", AdapterName, self._unload, "Remove an adapter"),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        adapters = sorted(self._catalog.adapters(), key=lambda adapter: adapter.name)
        return web.json_response({"adapters": [self._summary(adapter) for adapter in adapters]})

    async def _load(self, request: web.Request, body: AdapterLoad) -> web.Response:
        """Answers once the ring holds the adapter. If it can't, the name keeps its old meaning."""
        catalog = self._catalog
        base = catalog.find(body.model)
        try:
            check_name(
                body.name, [each.name for each in catalog.models()] + [a.name for a in catalog.aliases()]
            )
        except ModelError as error:
            raise InvalidRequest(str(error), "name") from None
        try:
            adapter = await self._adapter_loader.describe(body.name, body.source, base)
        except ModelError as error:
            raise InvalidRequest(str(error), "source") from None
        old = next((known for known in catalog.adapters() if known.name == adapter.name), None)
        if old and old.model == adapter.model:  # an expert keeps its place in the routing
            adapter = replace(
                adapter,
                routed=old.routed,
                examples=old.examples,
                patterns=old.patterns,
                sampling=old.sampling,
            )
        with self._leases.hold([old.key] if old else []):  # it stays until its successor is in place
            publish(catalog, adapter)
            try:
                await self._fitted(adapter)
            except Unavailable:
                if any(known.key == adapter.key for known in catalog.adapters()):
                    withdraw(catalog, adapter)
                    if old:
                        publish(catalog, old)
                raise
        await self._spread(lambda node: adapter.revision in node.stored_adapters and _lists(node, adapter))
        return web.json_response(self._summary(adapter))

    async def _unload(self, request: web.Request, body: AdapterName) -> web.Response:
        name = body.name
        known = {a.name: a for a in self._catalog.adapters()}
        adapter = known.get(name)
        if adapter is None:
            raise NotFound(
                f"there is no adapter {name[:200]!r}. Loaded: {', '.join(known) or 'none'}.", "name"
            )
        withdraw(self._catalog, adapter)
        await self._spread(lambda node: not _lists(node, adapter))
        return web.json_response({"name": adapter.name, "model": adapter.model})

    async def _fitted(self, adapter: Adapter) -> None:
        """A base that is not running takes its adapters when it starts."""
        with self._leases.hold([adapter.key]):  # or an unload meanwhile would leave this waiting
            while ready := [h.plan for h in deployments(self._roster.nodes(), adapter.model) if h.ready]:
                with contextlib.suppress(Interrupted):
                    await self._leases.fitted(ready[0], [adapter.key])
                    return

    async def _spread(self, has_heard: Callable[[NodeState], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SPREAD_SECONDS):
                while not all(map(has_heard, self._roster.nodes())):
                    await self._roster.changed.next().wait()

    def _summary(self, adapter: Adapter) -> Json:
        nodes = self._roster.nodes()
        plan = next((deployment.plan for deployment in deployments(nodes, adapter.model)), None)
        found = [
            (node, adapter_status)
            for node in nodes
            for adapter_status in node.adapter_statuses
            if plan and (adapter_status.plan, adapter_status.adapter) == (plan.id, adapter.key)
        ]
        faults = [
            f"node {node.name}: {adapter_status.fault}"
            for node, adapter_status in found
            if adapter_status.fault
        ]
        ready = plan and sum(adapter_status.ready for _, adapter_status in found) == len(plan.stages)
        return {
            "name": adapter.name,
            "model": adapter.model,
            "source": adapter.source,
            "revision": adapter.revision,
            "routed": adapter.routed,
            "state": "failed" if faults else "ready" if ready else "loading" if plan else "waiting",
            "error": "; ".join(faults) or None,
            "memory_bytes": held_bytes(adapter, self._catalog.find(adapter.model)) * len(adapter.layers),
            "copies": sum(adapter.revision in node.stored_adapters for node in nodes),
        }


def _lists(node: NodeState, adapter: Adapter) -> bool:
    return any(known.key == adapter.key and not known.removed for known in node.adapters)
