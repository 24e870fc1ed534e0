"""Unloads a model that has been idle for as long as a request's `keep_alive` or `--idle-unload` allows."""

import asyncio
import logging
import time

from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from topology.idling import idle_seconds_allowed, timekeeper
from topology.reconcile import deployments
from topology.state import IDLE, PlanId

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


class KeepAlive:
    """Runs on every node. It acts on the models that this node heads, since a head knows first of any request."""

    def __init__(self, catalog: Catalog, snapshot: Snapshot) -> None:
        self._catalog = catalog
        self._snapshot = snapshot
        self._ready_since: dict[tuple[PlanId, int], float] = {}  # by the plan, and its record's version

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self.review(time.monotonic())

    def review(self, now: float) -> None:
        loaded = [model for model in self._catalog.models() if not model.unloaded]
        nodes = self._snapshot() if loaded else []
        ready_since = {}
        for model in loaded:
            running = deployments(nodes, model.name)
            if not (running and running[0].ready and timekeeper(nodes, running[0].plan) == nodes[0].id):
                continue
            allowed = idle_seconds_allowed(nodes, model, [each.plan for each in running])
            if not allowed:
                continue
            # Loading is not idling. A request that only loads the model amends the record, and so starts again.
            key = (running[0].plan.id, model.version)
            ready_since[key] = self._ready_since.get(key, now)
            idle = min(now - ready_since[key], *(each.idle_seconds for each in running))
            if idle >= allowed and not any(model.name in node.awaited for node in nodes):
                log.info("Unloading %s, since it has been idle for %g s", model.name, allowed)
                self._catalog.unload(model, cause=IDLE)
        self._ready_since = ready_since
