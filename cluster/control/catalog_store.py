"""Keeps the catalog over a restart, and this node's disk in step with it."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.config.state_file import StateFile
from cluster.models.repository import ModelRepository
from cluster.peers.roster import JOINING_SECONDS, Roster
from topology.leftovers import leftovers
from topology.state import Model, Plan

MODELS_FORMAT = 1
TIDY_SECONDS = 0.5
TIDY_PASSES = 60  # a download that was under way may still land, and Windows holds files that were mapped


@dataclass(frozen=True)
class _Kept:
    models: tuple[Model, ...] = ()
    plans: tuple[Plan, ...] = ()


class CatalogStore:
    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, MODELS_FORMAT, _Kept())
        self.stored = {model.name: model for model in self._file.value.models}
        # After a restart the ring keeps its order, and so each node the layers that it has on disk.
        self.last_plans = {plan.model.name: plan for plan in self._file.value.plans}
        self._drafts: set[tuple[str, str]] = set()  # any that it may have stored, each after its model

    def restore(self, roster: Roster, cluster: str, asked: Sequence[Model]) -> None:
        """With `--model`, the others are still known, but load only on request."""
        self._file.adopt(cluster)
        ranks = {model.name: model.rank for model in asked}
        for model in self._file.value.models:
            unloaded = model.unloaded or (bool(asked) and model.name not in ranks)
            roster.catalog.merge([replace(model, unloaded=unloaded, rank=ranks.get(model.name, model.rank))])
            self._drafts |= {(model.name, draft.name) for draft in model.drafts}
        for model in asked:
            roster.catalog.ask(model)

    async def run(self, roster: Roster, asked: Sequence[Model]) -> None:
        deadline = time.monotonic() + JOINING_SECONDS
        while True:
            changed = roster.changed.next()
            if asked and roster.peers():
                # The cluster's own records may have overridden the flags. Those that ask for more now win.
                for model in asked if time.monotonic() < deadline else ():
                    roster.catalog.ask(model)
                asked = ()
            await self._file.keep(_Kept(roster.catalog.records(), tuple(self.last_plans.values())))
            await changed.wait()

    async def tidy(self, roster: Roster, repository: ModelRepository) -> None:
        """Deletes removed models, replaced drafts, and a model's other revisions once it runs on a new one."""
        passes = Counter[tuple[str, frozenset[str]]]()
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            nodes = roster.nodes()
            self._drafts |= {(model.name, draft.name) for model in nodes[0].models for draft in model.drafts}
            passes = Counter({item: passes[item] + 1 for item in leftovers(nodes, self._drafts).items()})
            for (name, wanted), count in passes.items():
                if count <= TIDY_PASSES:
                    await repository.run(repository.remove, name, wanted)
