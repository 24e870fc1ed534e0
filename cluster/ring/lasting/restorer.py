"""Fills the prefix cache from the stores before a sequence is admitted. Admission then finds an ordinary hit."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from cluster.ring.kv_cache import PrefixCache
from cluster.ring.lasting.finder import Holdings, KvFinder, Need
from cluster.ring.lasting.loads import Restore
from cluster.tasks import first_of
from engines.kv_pools import StateKind

LEAST_PAGES = 4  # fewer are sooner computed than looked for


class Restorer:
    """It runs on the event loop. It reads the prefix cache only as a hint, since the device's thread changes that."""

    def __init__(
        self, finder: KvFinder, cache: Callable[[], PrefixCache], load: Callable[[Restore], None]
    ) -> None:
        self._finder = finder
        self._cache = cache
        self._load = load
        self._turn = asyncio.Lock()  # so that requests which share a prefix fetch it once
        self._closed = asyncio.Event()
        self._looks: set[asyncio.Task[Holdings]] = set()

    def close(self) -> None:
        self._closed.set()
        for look in self._looks:
            look.cancel()

    async def restore(self, page_keys: Sequence[bytes]) -> None:
        """Returns once the prefix cache has as many of these pages as is worth it, or the plan has ended."""
        if len(page_keys) >= LEAST_PAGES and not self._closed.is_set():
            await first_of(self._restore(page_keys), self._until_closed())

    async def _until_closed(self) -> None:
        await self._closed.wait()

    async def _restore(self, page_keys: Sequence[bytes]) -> None:
        in_memory = functools.partial(self._is_in_memory, page_keys)
        cached = _length(await asyncio.to_thread(self._finder.longest_prefix, len(page_keys), in_memory))
        if len(page_keys) < cached + LEAST_PAGES:  # the stores are still told that these are in use
            look = asyncio.create_task(self._finder.find(page_keys))
            self._looks.add(look)
            look.add_done_callback(self._looks.discard)
            return

        holdings = await self._finder.find(page_keys)
        needs = await asyncio.to_thread(
            self._finder.longest_prefix,
            len(page_keys),
            lambda need: in_memory(need) or self._finder.is_stored(holdings, need),
        )
        if _length(needs) < cached + LEAST_PAGES:
            return
        async with self._turn:
            await self._finder.gather(holdings, [need for need in needs if not in_memory(need)])
            done = asyncio.Event()
            finish = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, done.set)
            self._load(Restore([(need.pool, page_keys[need.page]) for need in needs], finish))
            await done.wait()

    def _is_in_memory(self, page_keys: Sequence[bytes], need: Need) -> bool:
        return page_keys[need.page] in self._cache().pools[need.pool]


def _length(needs: Sequence[Need]) -> int:
    return len([need for need in needs if need.pool is StateKind.PAGED])
