"""The routes that list, load and unload adapters."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from aiohttp import web

from cluster.adapters.mirror import AdapterMirror
from cluster.api.dialect import Route, get, post
from cluster.api.fields import Json
from cluster.api.node.bodies import AdapterLoad, AdapterName
from cluster.control.adapter_flags import check_name
from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.entry.leases import AdapterLeases
from cluster.protocol.errors import Interrupted, InvalidRequest, NotFound, Unavailable
from cluster.tasks import Signal
from engines.errors import ModelError
from topology.adapters import held_bytes
from topology.reconcile import deployments
from topology.state import Adapter, NodeState

SPREAD_SECONDS = 30  # for every node to hear of a change. One that takes longer catches up by itself.


class AdapterRoutes:
    def __init__(
        self,
        catalog: Catalog,
        snapshot: Snapshot,
        changed: Signal,
        adapter_mirror: AdapterMirror,
        leases: AdapterLeases,
    ) -> None:
        self._catalog = catalog
        self._snapshot = snapshot
        self._changed = changed
        self._adapter_mirror = adapter_mirror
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
        taken = [model.name for model in catalog.models()] + [alias.name for alias in catalog.aliases()]
        try:
            check_name(body.name, taken)
        except ModelError as error:
            raise InvalidRequest(str(error), "name") from None
        try:
            adapter = await self._adapter_mirror.describe(body.name, body.source, base)
        except ModelError as error:
            raise InvalidRequest(str(error), "source") from None
        old = next((known for known in catalog.adapters() if known.name == adapter.name), None)
        if old and old.model == adapter.model:  # the successor takes its place in the routing
            adapter = replace(
                adapter,
                routed=old.routed,
                examples=old.examples,
                patterns=old.patterns,
                sampling=old.sampling,
            )
        with self._leases.hold([old.key] if old else []):  # it stays until its successor is in place
            catalog.adapter_list.publish(adapter)
            try:
                await self._wait_until_loaded(adapter)
            except Unavailable:
                if any(known.key == adapter.key for known in catalog.adapters()):
                    catalog.adapter_list.withdraw(adapter)
                    if old:
                        catalog.adapter_list.publish(old)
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
        self._catalog.adapter_list.withdraw(adapter)
        await self._spread(lambda node: not _lists(node, adapter))
        return web.json_response({"name": adapter.name, "model": adapter.model})

    async def _wait_until_loaded(self, adapter: Adapter) -> None:
        """Waits for every stage of the base to hold the adapter. One that is not running takes it at its start."""
        with self._leases.hold([adapter.key]):  # or an unload meanwhile would leave this waiting
            while True:
                running = deployments(self._snapshot(), adapter.model)
                with contextlib.suppress(Interrupted):
                    for deployment in running:
                        if deployment.ready:
                            await self._leases.wait_until_loaded(deployment.plan, [adapter.key])
                    return

    async def _spread(self, has_heard: Callable[[NodeState], bool]) -> None:
        """Waits, for a while, until every node's state shows a change."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SPREAD_SECONDS):
                while not all(map(has_heard, self._snapshot())):
                    await self._changed.next().wait()

    def _summary(self, adapter: Adapter) -> Json:
        nodes = self._snapshot()
        state, error = _progress(adapter, nodes)
        return {
            "name": adapter.name,
            "model": adapter.model,
            "source": adapter.source,
            "revision": adapter.revision,
            "routed": adapter.routed,
            "state": state,
            "error": error,
            "memory_bytes": held_bytes(adapter, self._catalog.find(adapter.model)) * len(adapter.layers),
            "copies": sum(1 for node in nodes if adapter.revision in node.stored_adapters),
        }


def _progress(adapter: Adapter, nodes: Sequence[NodeState]) -> tuple[str, str | None]:
    """Returns the adapter's state on its base's replicas, and the error if it has failed."""
    running = deployments(nodes, adapter.model)
    if not running:
        return "waiting", None
    serving = [each for each in running if each.ready] or running
    stages = {each.plan.id: len(each.plan.holders) for each in serving}
    faults = []
    ready_stages = 0
    for node in nodes:
        for status in node.adapter_statuses:
            if status.plan in stages and status.adapter == adapter.key:
                if status.fault:
                    faults.append(f"node {node.name}: {status.fault}")
                if status.ready:
                    ready_stages += 1
    if faults:
        return "failed", "; ".join(faults)
    return "ready" if ready_stages == sum(stages.values()) else "loading", None


def _lists(node: NodeState, adapter: Adapter) -> bool:
    return any(known.key == adapter.key and not known.removed for known in node.adapters)
