"""The head's side of frames that load stored pages. It runs on the device's thread."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cluster.protocol.frame import Transfer
from cluster.ring.kv_cache import PrefixCache
from engines.kv_pools import StateKind

FRAME_LOADS = 32  # so that the stages read at once, and other sequences' frames come in between


PoolKeys = Sequence[tuple[StateKind, bytes]]  # pages and cells, by their pool and page key


@dataclass(eq=False)
class Restore:
    wanted: PoolKeys
    on_done: Callable[[bool], object]  # it is told whether there was room
    held: list[Transfer] = field(default_factory=list)  # so that its last pages can't evict its first
    unsent: deque[Transfer] = field(default_factory=deque)
    frames: deque[tuple[Transfer, ...]] = field(default_factory=deque)  # in flight


class PageLoads:
    """One restore runs at a time."""

    def __init__(self, cache: PrefixCache) -> None:
        self._pools = cache.pools
        self._waiting = deque[Restore]()
        self._current: Restore | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._current and self._current.unsent)

    def add(self, restore: Restore) -> None:
        """Any thread may call this."""
        self._waiting.append(restore)

    def begin(self, running: int) -> None:
        """Takes the next restore's pages, if that leaves each running sequence one to grow into."""
        while self._waiting and self._current is None:
            self._begin(self._waiting.popleft(), running)

    def next_frame(self) -> tuple[Transfer, ...]:
        restore = self._current
        assert restore is not None
        loads = tuple(restore.unsent.popleft() for _ in range(min(FRAME_LOADS, len(restore.unsent))))
        restore.frames.append(loads)
        return loads

    def record(self, not_loaded: Sequence[int]) -> None:
        """Takes the result of the oldest such frame. What every stage has loaded enters the prefix cache."""
        restore = self._current
        assert restore is not None
        for place, load in enumerate(restore.frames.popleft()):
            if place not in not_loaded:
                self._pools[load.pool].publish(load.page, load.key)
        if not (restore.frames or restore.unsent):
            self._end(restore, had_room=True)

    def _begin(self, restore: Restore, running: int) -> None:
        self._current = restore
        missing = defaultdict[StateKind, list[bytes]](list)
        for kind, key in restore.wanted:
            found = self._pools[kind].find([key])
            if found:
                self._pools[kind].share(found[0])
                restore.held.append(Transfer(kind, found[0], key))
            else:
                missing[kind].append(key)
        spare = {StateKind.PAGED: running, StateKind.WINDOWED: running, StateKind.RECURRENT: 1}
        has_room = all(
            len(keys) + spare[kind] <= self._pools[kind].available for kind, keys in missing.items()
        )
        if has_room:
            for kind, keys in missing.items():
                pages = self._pools[kind].take_for(keys)
                restore.unsent.extend(
                    Transfer(kind, page, key) for page, key in zip(pages, keys, strict=True)
                )
            restore.held += restore.unsent
        if not restore.unsent:
            self._end(restore, has_room)

    def _end(self, restore: Restore, had_room: bool) -> None:
        for each in reversed(restore.held):
            self._pools[each.pool].release([each.page])
        self._current = None
        restore.on_done(had_room)
