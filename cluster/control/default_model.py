"""Keeps a model that can't answer from being the default, for as long as it can't."""

import asyncio
import time
from collections.abc import Sequence

from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot, why_unplaced
from cluster.tasks import Signal, wait_at_most
from topology.reconcile import deployments
from topology.state import NodeState

GRACE_SECONDS = 30  # for the memory of a model that has run to return. Its requests wait that long too.
REST_SECONDS = 0.05
POLL_SECONDS = 1


class DefaultModel:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._unplaced_since: dict[str, float] = {}
        self._have_run: set[str] = set()  # by the key of their weights

    async def run(self, snapshot: Snapshot, changed: Signal) -> None:
        while True:
            next_change = changed.next()
            self.review(snapshot(), time.monotonic())
            await asyncio.sleep(REST_SECONDS)
            await wait_at_most(next_change, POLL_SECONDS)

    def review(self, nodes: Sequence[NodeState], now: float) -> None:
        self._have_run |= {each.plan.model.weights for each in deployments(nodes) if each.ready}
        failed = {failure.model for node in nodes for failure in node.failures}
        unplaced_since = {}
        stuck = set()
        for model in self._catalog.models():
            problem = why_unplaced(nodes, model)
            if problem is None or problem.standby:
                continue
            since = self._unplaced_since.get(model.name, now)
            unplaced_since[model.name] = since
            # A model is settled before its first load, which may be the one that failed.
            has_run = model.weights in self._have_run or (model.settled and model.name not in failed)
            if not has_run or now - since > GRACE_SECONDS:
                stuck.add(model.name)
        self._unplaced_since = unplaced_since
        self._catalog.pass_over(stuck)
