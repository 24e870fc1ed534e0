"""Keeps a whole copy of every adapter in use on this node's disk, so that any one node can supply it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable

from cluster.adapters.loader import GRACE_SECONDS, LOOK_SECONDS, RETRY_SECONDS
from cluster.adapters.store import AdapterStore
from cluster.peers.roster import Roster
from cluster.tasks import stop_all, wait_at_most
from topology.state import Adapter, Model


class AdapterMirror:
    def __init__(
        self, roster: Roster, store: AdapterStore, adapters_in_use: Callable[[], list[Adapter]]
    ) -> None:
        self._roster = roster
        self._store = store
        self._adapters_in_use = adapters_in_use
        self._complete: set[str] = set()  # these three go by revision
        self._faults: dict[str, str] = {}
        self._described = deque[str]()  # it is filled from the store's threads

    def revisions(self) -> tuple[str, ...]:
        """Those that are whole on disk."""
        return tuple(sorted(self._complete))

    def warnings(self) -> list[str]:
        return list(self._faults.values())

    async def describe(self, name: str, source: str, base: Model) -> Adapter:
        """Stores a new adapter. If the caller has gone by then, nobody uses it, and `run` deletes it."""

        def store() -> Adapter:
            adapter = self._store.describe(name, source, base)
            self._described.append(adapter.revision)
            return adapter

        return await self._store.run(store)

    async def run(self, stored: Iterable[Adapter]) -> None:
        """Copies the adapters in use, and deletes the others. `stored` are those from before a restart."""
        last_used = {adapter.revision: time.monotonic() for adapter in stored}
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                changed = self._roster.changed.next()
                now = time.monotonic()
                while self._described:
                    last_used[self._described.popleft()] = now
                for adapter in self._adapters_in_use():
                    last_used[adapter.revision] = now
                    if adapter.revision not in tasks:
                        tasks[adapter.revision] = asyncio.create_task(self._copy(adapter))
                for revision in [each for each, then in last_used.items() if now - then > 2 * GRACE_SECONDS]:
                    if revision in tasks:
                        await stop_all([tasks.pop(revision)])
                    self._complete.discard(revision)
                    self._faults.pop(revision, None)
                    del last_used[revision]
                    await self._store.run(self._store.remove, revision)
                await wait_at_most(changed, LOOK_SECONDS)
        finally:
            await stop_all(list(tasks.values()))

    async def _copy(self, adapter: Adapter) -> None:
        while True:
            try:
                for layer in adapter.layers:
                    await self._store.run(self._store.fetch, adapter, layer)
            except Exception as error:  # whatever it is, the node itself is well
                self._faults[adapter.revision] = (
                    f"It can't keep a copy of the adapter {adapter.name}: {error}."
                )
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._faults.pop(adapter.revision, None)
                self._complete.add(adapter.revision)
                self._roster.announce()
                return
