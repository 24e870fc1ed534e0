"""Recurrent layers' cells: each sequence's state, the states that a rejected draft token returns to, and snapshots."""

from dataclasses import dataclass, field

from cluster.protocol.frame import FrameSpan
from cluster.ring.head.sequence import Sequence, branch_point
from cluster.ring.pages import PagePool
from engines.batch import PAGE_TOKENS, Save

SNAPSHOT_PERIOD = 512  # a long prompt leaves snapshots this far apart, which are the first to be evicted


@dataclass(slots=True)
class _Cells:
    """One sequence's. The keys are positions: a state at a position follows all the tokens before it."""

    resumed_from: list[int]  # a snapshot, until the first span has returned
    reserved: list[int]  # for the next span
    states: dict[int, int] = field(default_factory=dict)  # at `sent`, and before each draft token in flight
    snapshots: dict[int, int] = field(default_factory=dict)  # in flight
    latest: list[int] = field(default_factory=list)  # where it has snapshots only in case it ends soon


class RecurrentCache:
    """A `SideCache`. A running sequence has one cell of its own, so only draft tokens can lack room.

    A cell may be released while a frame in flight still uses it, since stages run that before any later frame.
    """

    def __init__(self, pool: PagePool) -> None:
        self.slots = pool.count
        self._pool = pool
        self._cells: dict[Sequence, _Cells] = {}

    def can_resume(self, sequence: Sequence, position: int) -> bool:
        return position == 0 or _key(sequence, position) in self._pool

    def can_admit(self, sequence: Sequence, position: int, may_use_reserve: bool) -> bool:
        """The slots that are in reserve stand for cells too."""
        snapshot = self._find(sequence, position)
        return 1 + len(snapshot) - self._pool.count_in_use(snapshot) <= self._pool.available

    def admit(self, sequence: Sequence) -> None:
        snapshot = self._find(sequence, sequence.sent)
        for cell in snapshot:
            self._pool.share(cell)
        self._cells[sequence] = _Cells(resumed_from=snapshot, reserved=[self._pool.take()])

    def reserve(self, sequence: Sequence, rows: int) -> int:
        """Each draft token takes a cell. Half of the pool is kept from them, for snapshots and new sequences."""
        certain = min(rows, sequence.unsent)
        drafts = max(0, min(rows - certain, self._pool.available - self._pool.count // 2))
        self._cells[sequence].reserved += [self._pool.take() for _ in range(drafts)]
        return certain + drafts

    def complete(self, sequence: Sequence, span: FrameSpan) -> FrameSpan:
        cells = self._cells[sequence]
        source = cells.states.get(span.position, cells.resumed_from[0] if cells.resumed_from else 0)
        states = self._place_states(sequence, span)
        snapshots = self._place_snapshots(sequence, span)
        saves = sorted(snapshots + states, key=lambda save: save.position)
        return span._replace(source_cell=source, saves=tuple(saves))

    def record(self, sequence: Sequence) -> None:
        cells = self._cells[sequence]
        self._pool.release(cells.resumed_from)
        cells.resumed_from = []
        for position in list(cells.states):
            if not min(sequence.sent, len(sequence.tokens)) <= position <= sequence.sent:
                self._pool.release([cells.states.pop(position)])
        for position in sorted(cells.snapshots):
            if position <= sequence.written:
                self._publish(sequence, position, cells.snapshots.pop(position))
            elif position > sequence.sent:  # behind a rejected draft token
                self._pool.release([cells.snapshots.pop(position)])
        while cells.latest and cells.latest[0] < branch_point(len(sequence.tokens)):
            self._pool.evict_first(_key(sequence, cells.latest.pop(0)))

    def free(self, sequence: Sequence) -> None:
        cells = self._cells.pop(sequence)
        if cells.latest:
            self._pool.make_lasting(_key(sequence, cells.latest[0]))
        self._pool.release(
            [*cells.resumed_from, *cells.reserved, *cells.states.values(), *cells.snapshots.values()]
        )

    def _place_states(self, sequence: Sequence, span: FrameSpan) -> list[Save]:
        """Gives a cell to the state at the span's end, and to the one before each of its draft tokens."""
        cells = self._cells[sequence]
        first_draft = len(sequence.tokens)
        if span.position < first_draft and span.position in cells.states:  # no rejection returns to it
            last_cell = cells.states.pop(span.position)
        else:
            last_cell = cells.reserved.pop()
        before_drafts = range(max(span.position + 1, first_draft), span.end)
        saves = [Save(position, cells.reserved.pop()) for position in before_drafts]
        saves.append(Save(span.end, last_cell))
        cells.states.update(saves)
        self._pool.release(cells.reserved)
        cells.reserved = []
        return saves

    def _place_snapshots(self, sequence: Sequence, span: FrameSpan) -> list[Save]:
        saves = []
        for position in range(span.end // PAGE_TOKENS * PAGE_TOKENS, span.position, -PAGE_TOKENS):
            if self._pool.available and self._wants_snapshot(sequence, position):
                saves.append(Save(position, self._pool.take()))
        self._cells[sequence].snapshots.update(saves)
        return saves

    def _find(self, sequence: Sequence, position: int) -> list[int]:
        return self._pool.find([_key(sequence, position)]) if position else []

    def _wants_snapshot(self, sequence: Sequence, position: int) -> bool:
        if position >= branch_point(len(sequence.tokens)):
            return True
        is_due = position in sequence.branch_points or position % SNAPSHOT_PERIOD == 0
        return is_due and not self.can_resume(sequence, position)

    def _publish(self, sequence: Sequence, position: int, cell: int) -> None:
        self._pool.publish(cell, _key(sequence, position))
        self._pool.release([cell])
        if position in sequence.branch_points or position % SNAPSHOT_PERIOD == 0:
            self._pool.make_lasting(_key(sequence, position))
        if position not in sequence.branch_points:
            self._cells[sequence].latest.append(position)


def _key(sequence: Sequence, position: int) -> bytes:
    return sequence.page_key(position // PAGE_TOKENS - 1)
