"""Decides which waiting sequences get a slot and pages. Requests take turns, and a shared prefix is computed once."""

import bisect
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from cluster.ring.head.sequence import Sequence, SequenceStatus
from cluster.ring.head.side_cache import SideCache
from cluster.ring.pages import PagePool
from engines.batch import PAGE_TOKENS
from engines.capabilities import Capabilities

RESERVE = 8  # one slot and one page in this many are kept for requests that have nothing running
LEAST_SHARED_PAGES = 2  # fewer are sooner computed twice than waited for


class _Outcome(Enum):
    ADMITTED = auto()
    WAITS = auto()
    HOLDS_THE_QUEUE = auto()  # no sequence may pass it


@dataclass(slots=True)
class _Obstacle:
    """What a sequence's last look into the prefix cache found. Until that changes, it needs no second look."""

    pages: int = 0  # that it must take
    leader: Sequence | None = None  # a running sequence that is computing its next tokens
    shared: int = 0  # how many tokens the two have in common

    def awaits_leader(self) -> bool:
        leader = self.leader
        return leader is not None and leader.slot is not None and leader.written < self.shared


class Admission:
    def __init__(
        self, pool: PagePool, capabilities: Capabilities, side_caches: tuple[SideCache, ...]
    ) -> None:
        self.waiting: list[Sequence] = []  # in order of arrival
        self.running: list[Sequence] = []  # those that hold a slot, in order of admission
        self._pool = pool
        self._capabilities = capabilities
        self._side_caches = side_caches
        self._slots = min([capabilities.slots, *(cache.slots for cache in side_caches)])
        self._free_slots = list(reversed(range(self._slots)))
        self._obstacles: dict[Sequence, _Obstacle] = {}

    def enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=lambda each: each.arrival)

    def dequeue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._obstacles.pop(sequence, None)

    def admit(self) -> None:
        """The request with the fewest sequences running goes first, and a request's own go in order."""
        stopped = set()
        while self.waiting and self._free_slots:
            running = Counter(sequence.request for sequence in self.running)
            candidates = [sequence for sequence in self.waiting if sequence.request not in stopped]
            candidates.sort(key=lambda sequence: running[sequence.request])
            for sequence in candidates:
                if sequence.request in stopped:
                    continue
                outcome = self._try(sequence, may_use_reserve=not running[sequence.request])
                if outcome is _Outcome.ADMITTED:
                    break
                if outcome is _Outcome.HOLDS_THE_QUEUE:
                    return
                stopped.add(sequence.request)
            else:
                return

    def release(self, sequence: Sequence) -> None:
        """Frames behind a rejected draft token may still write its pages, but only before any later frame does."""
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._pool.release(sequence.pages)
        for cache in self._side_caches:
            cache.free(sequence)
        sequence.vacate()

    def _try(self, sequence: Sequence, may_use_reserve: bool) -> _Outcome:
        # Leave each running sequence a page to grow into, or this one would be preempted at once.
        spare = self._pool.available - len(self.running)
        if not may_use_reserve:
            spare -= self._pool.count // RESERVE
            if len(self._free_slots) <= self._slots // RESERVE:
                return _Outcome.WAITS
        obstacle = self._obstacles.get(sequence)
        if obstacle is None or not (obstacle.awaits_leader() or obstacle.pages > spare):
            hits = self._cached_pages(sequence)
            obstacle = self._obstacles[sequence] = self._find_obstacle(sequence, hits)
            if not obstacle.leader and obstacle.pages <= spare:
                return self._start(sequence, hits, may_use_reserve)
        if obstacle.leader:
            return _Outcome.WAITS
        # Later ones that fit may pass it, until they alone are in its way.
        passed_by = sum(len(each.pages) + 1 for each in self.running if each.arrival > sequence.arrival)
        return _Outcome.HOLDS_THE_QUEUE if obstacle.pages <= spare + passed_by else _Outcome.WAITS

    def _start(self, sequence: Sequence, hits: list[int], may_use_reserve: bool) -> _Outcome:
        """Gives the sequence the pages of its whole prompt at once."""
        cached_tokens = len(hits) * PAGE_TOKENS
        if not all(cache.can_admit(sequence, cached_tokens, may_use_reserve) for cache in self._side_caches):
            return _Outcome.HOLDS_THE_QUEUE if may_use_reserve else _Outcome.WAITS
        for page in hits:
            self._pool.share(page)
        fresh = [self._pool.take() for _ in range(sequence.missing_pages - len(hits))]
        sequence.admit(self._free_slots.pop(), hits + fresh, cached_tokens)
        for cache in self._side_caches:
            cache.admit(sequence)
        self.dequeue(sequence)
        self.running.append(sequence)
        return _Outcome.ADMITTED

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        """Returns the pages of the longest prefix from which every kind of layer can go on."""
        hits = self._pool.find(sequence.reusable_keys(self._capabilities.recompute_after))
        # Two prompts part here, as at the end of a system prompt, so a third is likely to.
        sequence.branch_points.add(len(hits) * PAGE_TOKENS)
        while not all(cache.can_resume(sequence, len(hits) * PAGE_TOKENS) for cache in self._side_caches):
            hits.pop()
        return hits

    def _find_obstacle(self, sequence: Sequence, hits: list[int]) -> _Obstacle:
        least = len(hits) + LEAST_SHARED_PAGES
        for leader in self.running if self._capabilities.paged else ():
            if leader.status is SequenceStatus.RUNNING and not leader.decoding:
                pages = _shared_pages(sequence, leader)
                if pages >= least and leader.written < pages * PAGE_TOKENS:
                    leader.branch_points.add(pages * PAGE_TOKENS)
                    return _Obstacle(leader=leader, shared=pages * PAGE_TOKENS)
        return _Obstacle(pages=sequence.missing_pages - self._pool.count_in_use(hits))


def _shared_pages(sequence: Sequence, leader: Sequence) -> int:
    """A page's key covers all the tokens before it, so the first that differs can be found by bisection."""
    pages = range(min(sequence.reusable_pages, len(leader.tokens) // PAGE_TOKENS))
    return bisect.bisect_left(pages, True, key=lambda page: sequence.page_key(page) != leader.page_key(page))
