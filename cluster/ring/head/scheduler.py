"""Decides what goes in each frame: continuous batching, chunked prefill and preemption.

It is integer bookkeeping, with no tensors, clock or I/O.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cluster.protocol.frame import FrameSpan
from cluster.protocol.job import Token
from cluster.ring.head.admission import Admission
from cluster.ring.head.image_positions import rows_before_whole, whole_rows
from cluster.ring.head.sequence import Sequence, SequenceStatus
from cluster.ring.head.side_cache import SideCache
from cluster.ring.pages import PagePool
from engines.batch import PAGE_TOKENS, pages_for
from engines.capabilities import Capabilities

CHUNKS_PER_STAGE = 8  # stages idle for about one chunk in this many, as a prompt enters and leaves the ring
CHUNK_UNITS = 8  # a chunk is a whole number of units, of which a frame holds this many

RUNNING = SequenceStatus.RUNNING
Rows = Mapping[Sequence, int]  # how many rows of a frame each sequence gets
NO_ROWS: Rows = {}


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One frame's work, like vLLM's `SchedulerOutput`."""

    sequences: tuple[Sequence, ...]
    epochs: tuple[int, ...]  # each sequence's, when the frame was sent
    spans: tuple[FrameSpan, ...]
    tokens: list[int]
    decodes: int  # the sequences of its decode group
    prefill_rows: int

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
        self._admission = Admission(pool, capabilities, side_caches)
        self.waiting = self._admission.waiting
        self.running = self._admission.running
        self.in_flight = deque[Step]()
        self._frame_tokens = frame_tokens
        self._capabilities = capabilities
        self._whole_page_tables = whole_page_tables
        self._side_caches = side_caches
        self._ready_rows = ready_rows
        self._prefilled = Counter[object]()  # rows, by request, until none of its prompts is left
        self._oldest_first = False

    @property
    def full(self) -> bool:
        return len(self.in_flight) >= self.max_in_flight

    def add(self, sequence: Sequence) -> None:
        self._admission.enqueue(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence.ended:
            return
        sequence.cancel()
        if sequence.slot is None:
            self._admission.dequeue(sequence)
        elif not sequence.in_flight:
            self._admission.release(sequence)

    def schedule(self, rows_beside_decodes: int) -> Step | None:
        """The next frame, if the ring has room for one and there is something to put in it.

        While any sequence decodes, prompts get at most `rows_beside_decodes` of it.
        """
        if self.full:
            return None
        self._admission.admit()
        retry = self._schedule_retry()
        if retry:
            return self._launch(prefills=retry)
        decodes = self._schedule_decodes()
        prefills = self._schedule_prefills(self._frame_tokens - sum(decodes.values()), rows_beside_decodes)
        if decodes or prefills:
            return self._launch(decodes=decodes, prefills=prefills)
        return self._launch(drafts=self._schedule_drafts(), prefills=self._schedule_oldest())

    def launch_empty(self) -> Step:
        """Counts a frame that has no sequence among those in flight."""
        self.in_flight.append(Step(sequences=(), epochs=(), spans=(), tokens=[], decodes=0, prefill_rows=0))
        return self.in_flight[-1]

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
                self._admission.release(sequence)
            elif sequence.status is SequenceStatus.MUST_RECOMPUTE:
                self._preempt(sequence)
        return accepted

    def next_decode_group(self) -> list[Sequence]:
        """Decoding sequences travel in as many groups as there are stages.

        With fewer groups a stage would idle. With more, each stage would read its weights more often for the
        same tokens.
        """
        open_groups = self.stages - len([step for step in self.in_flight if step.decodes])
        if open_groups <= 0:
            return []
        decoding = [sequence for sequence in self.running if sequence.status is RUNNING and sequence.decoding]
        ready = [sequence for sequence in decoding if not sequence.in_flight]
        fair_size = math.ceil(len(decoding) / self.stages)
        return ready[: min(fair_size, math.ceil(len(ready) / open_groups), self._frame_tokens)]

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

    def _schedule_prefills(self, room: int, rows_beside_decodes: int) -> Rows:
        """Chunked prefill: fills the rest of the frame with the next rows of prompts."""
        prompts = [s for s in self.running if not s.decoding and s.unsent and s.status is RUNNING]
        if not prompts:
            self._prefilled.clear()
            return {}
        if any(sequence.decoding and sequence.status is RUNNING for sequence in self.running):
            # A frame more than there are stages would only queue ahead of a decode.
            room = min(room, rows_beside_decodes if len(self.in_flight) < self.stages else 0)
        else:
            room = min(room, self._chunk_size(prompts))
        if room <= 0:
            return {}
        self._prefilled = Counter({s.request: self._prefilled[s.request] for s in prompts})
        # The two orders take turns, so that a large request neither holds up small ones nor starves behind them.
        self._oldest_first = not self._oldest_first
        if not self._oldest_first:
            prompts.sort(key=lambda sequence: (self._prefilled[sequence.request], sequence.unsent))
        chunks = {}
        for sequence in prompts:
            rows = self._chunk(sequence, room) if room > 0 else 0
            if rows:
                chunks[sequence] = rows
                room -= rows
                self._prefilled[sequence.request] += rows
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
        """Large chunks read the weights less often. Small ones overlap better."""
        unit = max(1, self._frame_tokens // CHUNK_UNITS)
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

    def _launch(
        self, *, decodes: Rows = NO_ROWS, prefills: Rows = NO_ROWS, drafts: Rows = NO_ROWS
    ) -> Step | None:
        rows = {**decodes, **prefills, **drafts}
        if not rows:
            return None
        spans = []
        tokens = []
        for sequence, count in rows.items():
            tokens += sequence.tokens_with_drafts(sequence.sent, sequence.sent + count)
            span = sequence.next_span(count, self._whole_page_tables)
            for cache in self._side_caches:
                span = cache.complete(sequence, span)
            spans.append(span)
        step = Step(
            sequences=tuple(rows),
            epochs=tuple([sequence.epoch for sequence in rows]),
            spans=tuple(spans),
            tokens=tokens,
            decodes=len(decodes),
            prefill_rows=sum(prefills.values()),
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
                self.pool.make_lasting(sequence.page_key(index))
        for cache in self._side_caches:
            cache.record(sequence)
        if length_before <= self._capabilities.recompute_after < len(sequence.tokens):  # LongRoPE
            sequence.invalidate()
        return accepted

    def _preempt(self, sequence: Sequence) -> None:
        self._admission.release(sequence)
        sequence.preempt()
        self._admission.enqueue(sequence)
