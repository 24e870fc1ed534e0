"""Decides what goes in each frame: continuous batching, chunked prefill and preemption.

It is integer bookkeeping, with no tensors, clock or I/O.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cluster.protocol.frame import FrameSpan
from cluster.protocol.job import Token
from cluster.ring.head.image_positions import rows_before_whole, whole_rows
from cluster.ring.head.sequence import Sequence, SequenceStatus
from cluster.ring.head.side_cache import SideCache
from cluster.ring.pages import PagePool
from engines.batch import PAGE_TOKENS, pages_for
from engines.capabilities import Capabilities

CHUNKS_PER_STAGE = 8  # stages idle for about one chunk in this many, as a prompt enters and leaves the ring
CHUNK_UNITS = 8  # a chunk is a whole number of units, of which a frame holds this many
UNITS_BESIDE_DECODES = 2

RUNNING = SequenceStatus.RUNNING
Rows = dict[Sequence, int]  # how many rows of a frame each sequence gets


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One frame's work, like vLLM's `SchedulerOutput`."""

    sequences: tuple[Sequence, ...]
    epochs: tuple[int, ...]  # each sequence's, when the frame was sent
    spans: tuple[FrameSpan, ...]
    tokens: list[int]
    has_decode_group: bool

    def live(self) -> list[tuple[Sequence, FrameSpan, int]]:
        """The spans that follow no rejected draft token, each with its first row among those that return."""
        live = []
        row = 0
        for sequence, epoch, span in zip(self.sequences, self.epochs, self.spans, strict=True):
            if sequence.epoch == epoch:
                live.append((sequence, span, row))
            row += span.logit_rows
        return live


class Scheduler:
    """No sequence may need more pages than the pool has. Then the oldest can always go on."""

    def __init__(
        self,
        pool: PagePool,
        stages: int,
        frame_tokens: int,
        capabilities: Capabilities,
        whole_page_tables: bool = False,
        side_caches: tuple[SideCache, ...] = (),
        ready_rows: Callable[[Sequence], int] = lambda sequence: sequence.unsent,
    ) -> None:
        """A stage of protocol 1 remembers no pages, and needs `whole_page_tables` in every span.

        `ready_rows` says how many of a sequence's next rows don't wait for an image to be encoded.
        """
        self.pool = pool
        self.stages = stages
        # The extra frame covers the time on the links, of which a ring of one has none.
        self.max_in_flight = 1 if stages == 1 else stages + 1
        self.waiting = deque[Sequence]()
        self.running: list[Sequence] = []  # those that hold a slot, oldest first
        self.in_flight = deque[Step]()
        self._frame_tokens = frame_tokens
        self._capabilities = capabilities
        self._whole_page_tables = whole_page_tables
        self._side_caches = side_caches
        self._ready_rows = ready_rows
        self._free_slots = list(reversed(range(capabilities.slots)))
        self._oldest_first = False

    @property
    def full(self) -> bool:
        return len(self.in_flight) >= self.max_in_flight

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence.ended:
            return
        sequence.cancel()
        if sequence.slot is None:
            self.waiting.remove(sequence)
        elif not sequence.in_flight:
            self._free(sequence)

    def schedule(self) -> Step | None:
        """The next frame, if the ring has room for one and there is something to put in it."""
        if self.full:
            return None
        self._admit()
        retry = self._schedule_retry()
        if retry:
            return self._launch(retry, has_decode_group=False)
        decodes = self._schedule_decodes()
        prefills = self._schedule_prefills(self._frame_tokens - sum(decodes.values()))
        rows = (decodes | prefills) or self._schedule_drafts() or self._schedule_oldest()
        return self._launch(rows, has_decode_group=bool(decodes)) if rows else None

    def record(
        self, sampled: Mapping[Sequence, list[Token]], failed: bool = False
    ) -> list[tuple[Sequence, Token]]:
        """Takes the result of the oldest frame in flight, and returns the tokens that were accepted."""
        accepted = []
        for sequence, span, _ in self.in_flight.popleft().live():
            sequence.returned = span.end
            if sequence.kv_intact and failed:
                self._record_failure(sequence, span)
            elif sequence.kv_intact:
                for token in self._record_tokens(sequence, span, sampled.get(sequence, [])):
                    accepted.append((sequence, token))
            if sequence.in_flight:
                continue
            if sequence.ended:
                self._free(sequence)
            elif sequence.status is SequenceStatus.MUST_RECOMPUTE:
                self._preempt(sequence)
        return accepted

    def next_decode_group(self) -> list[Sequence]:
        """Decoding sequences travel in as many groups as there are stages.

        With fewer groups a stage would idle. With more, each stage would read its weights more often for the
        same tokens.
        """
        open_groups = self.stages - len([step for step in self.in_flight if step.has_decode_group])
        if open_groups <= 0:
            return []
        decoding = [sequence for sequence in self.running if sequence.status is RUNNING and sequence.decoding]
        ready = [sequence for sequence in decoding if not sequence.in_flight]
        fair_size = math.ceil(len(decoding) / self.stages)
        return ready[: min(fair_size, math.ceil(len(ready) / open_groups), self._frame_tokens)]

    def _admit(self) -> None:
        """Admits sequences in the order of their arrival. Each gets the pages of its whole prompt at once."""
        while self.waiting and self._free_slots:
            sequence = self.waiting[0]
            # Under LongRoPE, a sequence beyond this length has other KV at every position.
            if 0 < self._capabilities.recompute_after < len(sequence.tokens):
                sequence.use_long_rope_keys()
            hits = self._cached_pages(sequence)
            cached_tokens = len(hits) * PAGE_TOKENS
            # Leave each running sequence a page to grow into, or this one would be preempted at once.
            spare = self.pool.available - len(self.running)
            if sequence.missing_pages - self.pool.count_in_use(hits) > spare:
                return
            if not all(cache.can_admit(sequence, cached_tokens) for cache in self._side_caches):
                return
            for page in hits:
                self.pool.share(page)
            fresh = [self.pool.take() for _ in range(sequence.missing_pages - len(hits))]
            sequence.admit(self._free_slots.pop(), hits + fresh, cached_tokens)
            for cache in self._side_caches:
                cache.admit(sequence)
            self.running.append(self.waiting.popleft())

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        """Returns the pages of the longest prefix from which every kind of layer can go on."""
        reusable = (sequence.next_position - 1) // PAGE_TOKENS  # rows that give logits must be computed
        hits = self.pool.find(sequence.page_key(index) for index in range(reusable))
        # Two prompts part here, as at the end of a system prompt, so a third is likely to.
        sequence.branch_points.add(len(hits) * PAGE_TOKENS)
        while not all(cache.can_resume(sequence, len(hits) * PAGE_TOKENS) for cache in self._side_caches):
            hits.pop()
        return hits

    def _schedule_retry(self) -> Rows:
        """A sequence of a failed frame gets frames of its own, which show whether the fault was its own."""
        for sequence in self.running:
            if sequence.sent < sequence.isolated_until and sequence.status is RUNNING:
                rows = self._chunk(sequence, self._frame_tokens)
                if rows:
                    return {sequence: rows}
        return {}

    def _schedule_decodes(self) -> Rows:
        group: list[Sequence] = []
        for sequence in self.next_decode_group():
            if sequence.status is RUNNING and self._grow(sequence):
                group.append(sequence)
            elif sequence.status is RUNNING:
                break  # it waits for pages: let the younger ones' frames drain
        return {s: max(1, self._rows_with_drafts(s, self._frame_tokens // len(group))) for s in group}

    def _schedule_prefills(self, room: int) -> Rows:
        """Chunked prefill: fills the rest of the frame with the next rows of prompts."""
        prompts = [s for s in self.running if not s.decoding and s.unsent and s.status is RUNNING]
        if not prompts:
            return {}
        # The two orders take turns, so that a long prompt neither holds up short ones nor starves behind them.
        self._oldest_first = not self._oldest_first
        if not self._oldest_first:
            prompts.sort(key=lambda sequence: sequence.unsent)
        room = min(room, self._chunk_size(prompts))
        chunks = {}
        for sequence in prompts:
            rows = self._chunk(sequence, room) if room > 0 else 0
            if rows:
                chunks[sequence] = rows
                room -= rows
        return chunks

    def _schedule_drafts(self) -> Rows:
        """With nothing certain to send, sends draft tokens that continue those in flight."""
        for sequence in self.running:
            if (
                sequence.planned_rows
                and sequence.status is RUNNING
                and sequence.decoding
                and sequence.in_flight
            ):
                rows = self._rows_with_drafts(sequence, self._frame_tokens)
                if rows:
                    return {sequence: rows}
        return {}

    def _schedule_oldest(self) -> Rows:
        """Prompts may have taken all the window pages between them. Then the oldest preempts the others."""
        if self.in_flight or not self.running or not self._ready_rows(self.running[0]):
            return {}
        oldest = self.running[0]
        self._grow(oldest, whole_rows(oldest.job.images, oldest.sent) or 1)
        return {oldest: self._chunk(oldest, self._frame_tokens)}

    def _chunk_size(self, prompts: list[Sequence]) -> int:
        """Large chunks read the weights less often. Small ones overlap better, and hold up decodes less."""
        unit = max(1, self._frame_tokens // CHUNK_UNITS)
        if any(sequence.decoding for sequence in self.running):
            return UNITS_BESIDE_DECODES * unit
        if self.stages == 1:
            return self._frame_tokens
        tokens = sum(len(sequence.tokens) - (sequence.cached_tokens or 0) for sequence in prompts)
        return max(1, tokens // (CHUNKS_PER_STAGE * self.stages * unit)) * unit

    def _chunk(self, sequence: Sequence, room: int) -> int:
        rows = min(room, self._ready_rows(sequence))
        if not rows:
            return 0
        whole = whole_rows(sequence.job.images, sequence.sent)
        if whole:
            return whole if self._reserve(sequence, whole) == whole else 0
        rows = rows_before_whole(sequence.job.images, sequence.sent, rows)
        if self._capabilities.whole_prompt and sequence.sent == 0:
            return max(rows, sequence.prompt_length)
        return self._reserve(sequence, rows)

    def _reserve(self, sequence: Sequence, rows: int) -> int:
        for cache in self._side_caches:
            rows = cache.reserve(sequence, rows)
        return rows

    def _rows_with_drafts(self, sequence: Sequence, room: int) -> int:
        """Finds pages for as many of the planned rows as it can. A draft token takes none from another sequence."""
        if not sequence.planned_rows:
            return 0
        spare_pages = max(0, self.pool.available - len(self.running))
        end = min(
            sequence.sent + min(sequence.planned_rows, room),
            sequence.length_with_drafts,
            sequence.max_length - 1,
            sequence.capacity + PAGE_TOKENS * spare_pages,
        )
        if len(sequence.tokens) <= self._capabilities.recompute_after:
            end = min(end, self._capabilities.recompute_after)
        rows = self._reserve(sequence, max(0, end - sequence.sent))
        for _ in range(pages_for(sequence.sent + rows) - len(sequence.pages)):
            sequence.pages.append(self.pool.take())
        return rows

    def _grow(self, sequence: Sequence, rows: int = 1) -> bool:
        """Finds room for the next rows, if need be by preempting the youngest sequence."""
        while sequence.missing_pages > self.pool.available or self._reserve(sequence, rows) < rows:
            youngest = self.running[-1]
            if youngest.in_flight:
                return False
            self._preempt(youngest)
            if youngest is sequence:
                return False
        if sequence.missing_pages:
            sequence.pages.append(self.pool.take())
        return True

    def _launch(self, rows: Rows, has_decode_group: bool) -> Step:
        spans = []
        tokens = []
        for sequence, count in rows.items():
            tokens += sequence.tokens_with_drafts(sequence.sent, sequence.sent + count)
            span = sequence.next_span(count, self._whole_page_tables)
            for cache in self._side_caches:
                span = cache.complete(sequence, span)
            spans.append(span)
        step = Step(
            tuple(rows), tuple([sequence.epoch for sequence in rows]), tuple(spans), tokens, has_decode_group
        )
        self.in_flight.append(step)
        return step

    def _record_failure(self, sequence: Sequence, span: FrameSpan) -> None:
        """Only a failure in a frame of its own ends a sequence."""
        if span.position < sequence.isolated_until and not sequence.ended:
            sequence.fail()
        sequence.isolated_until = max(sequence.isolated_until, min(span.end, len(sequence.tokens)))
        sequence.invalidate()

    def _record_tokens(self, sequence: Sequence, span: FrameSpan, sampled: list[Token]) -> list[Token]:
        def awaits_token() -> bool:
            return sequence.status is RUNNING and sequence.next_position <= sequence.returned

        length_before = len(sequence.tokens)
        accepted = [sequence.accept(token) for token in sampled if awaits_token()]
        if awaits_token():  # sampling failed
            sequence.fail()

        if self._capabilities.paged:
            for index in range(span.position // PAGE_TOKENS, sequence.written // PAGE_TOKENS):
                self.pool.publish(sequence.pages[index], sequence.page_key(index))
        for cache in self._side_caches:
            cache.record(sequence)
        if length_before <= self._capabilities.recompute_after < len(sequence.tokens):  # LongRoPE
            sequence.invalidate()
        return accepted

    def _preempt(self, sequence: Sequence) -> None:
        self._free(sequence)
        sequence.preempt()
        self.waiting.appendleft(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Frames behind a rejected draft token may still write these pages, but only before any later frame does."""
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        for cache in self._side_caches:
            cache.free(sequence)
        sequence.vacate()
