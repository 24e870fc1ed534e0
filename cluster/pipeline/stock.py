"""Keeps track of which layers this node has on disk."""

import asyncio
import contextlib

from cluster.models.library import Library
from cluster.peers.roster import Roster
from engines.errors import ModelError
from topology.reconcile import deployments
from topology.state import PlanId, Stock


class Stockroom:
    def __init__(self, library: Library, roster: Roster) -> None:
        self._library, self._roster = library, roster
        self.stock: dict[str, Stock] = {}

    async def run(self) -> None:
        counted: dict[str, PlanId] = {}
        while True:
            changed = self._roster.changed.next()
            for model in self._roster.models():
                for holding in deployments(self._roster.nodes(), model.name)[:1]:
                    if holding.ready and counted.get(model.name) != holding.plan.id:
                        counted[model.name] = holding.plan.id
                        self.stock.pop(model.name, None)
                        with contextlib.suppress(ModelError, OSError):  # then it has none
                            weights = await asyncio.to_thread(self._library.weights, holding.plan.model)
                            self.stock[model.name] = Stock(model.name, await asyncio.to_thread(weights.stock))
                        self._roster.announce()
            await changed.wait()
