"""Deletes removed models, replaced drafts and mmprojs, and a model's other revisions once it runs on a new one."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from cluster.control.snapshot import Snapshot
from cluster.kv_store import KvStore
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from topology.leftovers import leftovers
from topology.state import Model

POLL_SECONDS = 0.5
PASSES = 60  # a download that was under way may still land, and Windows holds files that were mapped


class LeftoverCleaner:
    def __init__(
        self,
        repository: ModelRepository,
        languages: LanguageCache,
        kv_store: KvStore,
        snapshot: Snapshot,
        stored: Iterable[Model],
    ) -> None:
        """`stored` are the records from before a restart."""
        self._repository = repository
        self._languages = languages
        self._kv_store = kv_store
        self._snapshot = snapshot
        self._companions = _companions_of(stored)  # any that this node may have on disk

    async def run(self) -> None:
        passes = Counter[tuple[str, frozenset[str]]]()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            nodes = self._snapshot()
            self._companions |= _companions_of(nodes[0].models)
            found = leftovers(nodes, self._companions)
            passes = Counter({leftover: passes[leftover] + 1 for leftover in found.items()})
            for (name, revisions_to_keep), count in passes.items():
                if count <= PASSES:
                    await self._repository.run(self._repository.remove, name, revisions_to_keep)
                    self._languages.forget(name, revisions_to_keep)
                    if any(model.name == name and model.removed for model in nodes[0].models):
                        await self._repository.run(self._kv_store.remove, name)


def _companions_of(models: Iterable[Model]) -> set[tuple[str, str]]:
    return {(model.name, each.name) for model in models for each in model.companions}
