"""Fills the prefix cache from the stores before a sequence is admitted. Admission then finds an ordinary hit."""

import asyncio
import functools
from collections.abc import Sequence

from cluster.ring.head.loop import HeadLoop
from cluster.ring.lasting.finder import Holdings, KvFinder, Need
from cluster.ring.lasting.loads import PoolKeys, Restore
from cluster.tasks import first_of
from engines.kv_pools import StateKind

LEAST_PAGES = 4  # fewer are sooner computed than looked for
ROOM_SECONDS = 0.25  # between tries, while running sequences hold the pool
ROOM_TRIES = 120
REVIEW_SECONDS = 1  # after a sequence's end, by when its pages have reached the disk
MOST_REVIEWS = 16  # that wait


class Restorer:
    """It runs on the event loop. It reads the prefix cache only as a hint, since the device's thread changes that."""

    def __init__(self, finder: KvFinder, loop: HeadLoop) -> None:
        self._finder = finder
        self._loop = loop
        self._turn = asyncio.Lock()  # so that one restore's pages are taken before the next can evict them
        self._closed = asyncio.Event()
        self._looks: dict[bytes, asyncio.Task[Holdings]] = {}  # by the last key, for the jobs of one prompt
        self._to_review: dict[object, Sequence[bytes]] = {}  # by request
        self._has_reviews = asyncio.Event()

    def close(self) -> None:
        self._closed.set()

    async def restore(self, page_keys: Sequence[bytes]) -> None:
        """Returns once the prefix cache has as many of these pages as is worth it, or the plan has ended."""
        if len(page_keys) >= LEAST_PAGES and not self._closed.is_set():
            await first_of(self._restore(page_keys), self._until_closed())

    def review_later(self, request: object, page_keys: Sequence[bytes]) -> None:
        """Takes the keys of a sequence that has ended."""
        if len(page_keys) >= LEAST_PAGES and len(self._to_review) < MOST_REVIEWS:
            self._to_review[request] = page_keys
            self._has_reviews.set()

    async def review(self) -> None:
        """Tells the stores that each ended sequence was used, and has the stages mend any gap in its copies.

        Its first pages may be older than a peer, and they were written first, so they would be evicted first.
        """
        while True:
            await self._has_reviews.wait()
            await asyncio.sleep(REVIEW_SECONDS)
            self._has_reviews.clear()
            for request in list(self._to_review):
                page_keys = self._to_review.pop(request)
                holdings = await self._finder.find(page_keys)
                needs = await self._cached(page_keys)
                unsafe = await asyncio.to_thread(self._finder.without_copies, holdings, needs)
                if unsafe:
                    self._loop.store_again(_wanted(page_keys, unsafe))

    async def _until_closed(self) -> None:
        await self._closed.wait()

    async def _restore(self, page_keys: Sequence[bytes]) -> None:
        cached = _length(await self._cached(page_keys))
        if len(page_keys) < cached + LEAST_PAGES:
            return
        holdings = await self._look(page_keys)
        in_memory = functools.partial(self._is_in_memory, page_keys)
        needs = await asyncio.to_thread(
            self._finder.longest_prefix,
            len(page_keys),
            lambda need: in_memory(need) or self._finder.is_stored(holdings, need),
        )
        if _length(needs) < cached + LEAST_PAGES:
            return
        async with self._turn:
            await self._finder.gather(holdings, [need for need in needs if not in_memory(need)])
            if await self._load(_wanted(page_keys, needs)):
                return
        for _ in range(ROOM_TRIES):
            await asyncio.sleep(ROOM_SECONDS)
            async with self._turn:
                if await self._load(_wanted(page_keys, needs)):
                    return

    async def _look(self, page_keys: Sequence[bytes]) -> Holdings:
        last = page_keys[-1]
        if last not in self._looks:
            self._looks[last] = asyncio.create_task(self._finder.find(page_keys))
            self._looks[last].add_done_callback(lambda _: self._looks.pop(last))
        return await asyncio.shield(self._looks[last])

    async def _load(self, wanted: PoolKeys) -> bool:
        """Returns False if the pools have no room."""
        outcome = asyncio.Queue[bool]()
        event_loop = asyncio.get_running_loop()
        self._loop.restore(
            Restore(wanted, lambda room: event_loop.call_soon_threadsafe(outcome.put_nowait, room))
        )
        return await outcome.get()

    async def _cached(self, page_keys: Sequence[bytes]) -> list[Need]:
        in_memory = functools.partial(self._is_in_memory, page_keys)
        return await asyncio.to_thread(self._finder.longest_prefix, len(page_keys), in_memory)

    def _is_in_memory(self, page_keys: Sequence[bytes], need: Need) -> bool:
        return page_keys[need.page] in self._loop.prefix_cache.pools[need.pool]


def _length(needs: Sequence[Need]) -> int:
    return len([need for need in needs if need.pool is StateKind.PAGED])


def _wanted(page_keys: Sequence[bytes], needs: Sequence[Need]) -> PoolKeys:
    return [(need.pool, page_keys[need.page]) for need in needs]
