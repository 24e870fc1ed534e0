"""Windowed layers' pages. A sequence holds only those in its window."""

from dataclasses import dataclass

from cluster.protocol.frame import FrameSpan
from cluster.ring.head.admission import RESERVE
from cluster.ring.head.sequence import Sequence, branch_point
from cluster.ring.pages import PagePool
from engines.batch import PAGE_TOKENS, pages_behind, pages_for


@dataclass(slots=True)
class _Table:
    """The part of a sequence's page table that it holds. The numbers are indices into the whole table."""

    first: int
    pages: list[int]
    published: int
    stages_know_it: bool = False

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class WindowCache:
    """A `SideCache`. Its pool must hold a window and three more pages, so that one sequence can always go on."""

    def __init__(self, pool: PagePool, window: int) -> None:
        self.slots = pool.count
        self._pool = pool
        self._window = window
        self._tables: dict[Sequence, _Table] = {}

    def can_resume(self, sequence: Sequence, position: int) -> bool:
        return all(sequence.page_key(index) in self._pool for index in reversed(self._behind(position)))

    def can_admit(self, sequence: Sequence, position: int, may_use_reserve: bool) -> bool:
        """A prompt takes its pages as it goes, so those that running prompts have yet to take count as used.

        Outside the reserve, so do those that their answers may take.
        """

        def need(each: Sequence) -> int:
            length = len(each.tokens) if may_use_reserve else each.max_length
            return min(pages_for(length), pages_for(self._window) + 2)

        promised = sum(max(1, need(each) - len(table.pages)) for each, table in self._tables.items())
        reserve = 0 if may_use_reserve else self._pool.count // RESERVE
        shared = self._pool.count_in_use(self._find(sequence, position))
        return need(sequence) - shared <= self._pool.available - promised - reserve

    def admit(self, sequence: Sequence) -> None:
        pages = self._find(sequence, sequence.sent)
        for page in pages:
            self._pool.share(page)
        behind = self._behind(sequence.sent)
        self._tables[sequence] = _Table(first=behind.start, pages=pages, published=behind.stop)

    def reserve(self, sequence: Sequence, rows: int) -> int:
        """Beyond the one page without which it would stall, it leaves each sequence a page to grow into."""
        table = self._tables[sequence]
        while table.end < pages_for(sequence.sent + rows):
            stalled = not sequence.in_flight and table.end * PAGE_TOKENS == sequence.sent
            if self._pool.available <= (0 if stalled else len(self._tables)):
                break
            table.pages.append(self._pool.take())
        return min(rows, table.end * PAGE_TOKENS - sequence.sent)

    def complete(self, sequence: Sequence, span: FrameSpan) -> FrameSpan:
        table = self._tables[sequence]
        start = span.position // PAGE_TOKENS - table.first if table.stages_know_it else 0
        table.stages_know_it = True
        return span._replace(window_pages=tuple(table.pages[start : pages_for(span.end) - table.first]))

    def record(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        for index in range(table.published, sequence.written // PAGE_TOKENS):
            self._pool.publish(table.pages[index - table.first], sequence.page_key(index))
            table.published = index + 1
            is_near_the_end = index >= self._behind(branch_point(len(sequence.tokens))).start
            if is_near_the_end or self._is_behind_a_branch_point(sequence, index):
                self._pool.make_lasting(sequence.page_key(index))
        # Most pages that leave the window go first, or one long prompt would evict every other chat's window.
        while table.first < self._behind(branch_point(sequence.written)).start:
            self._pool.release([table.pages.pop(0)])
            if not self._is_behind_a_branch_point(sequence, table.first):
                self._pool.evict_first(sequence.page_key(table.first))
            table.first += 1

    def free(self, sequence: Sequence) -> None:
        self._pool.release(self._tables.pop(sequence).pages)

    def _behind(self, position: int) -> range:
        return pages_behind(position, self._window)

    def _is_behind_a_branch_point(self, sequence: Sequence, index: int) -> bool:
        return any(index in self._behind(point) for point in sequence.branch_points)

    def _find(self, sequence: Sequence, position: int) -> list[int]:
        return self._pool.find(sequence.page_key(index) for index in self._behind(position))
