"""Decides what goes in each frame. It is integer bookkeeping, with no tensors, clock or I/O."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cluster.protocol.job import Token
from cluster.ring.head.pages import PagePool
from cluster.ring.head.sequence import Sequence
from engines.batch import PAGE_TOKENS, Batch, Span, pages_for
from engines.capabilities import Capabilities

CHUNKS_PER_STAGE = 8  # stages idle for about one chunk in this many, as a prompt enters and leaves the ring


@dataclass(frozen=True, eq=False)
class Step:
    """One frame's work."""

    sequences: tuple[Sequence, ...]
    epochs: tuple[int, ...]  # theirs, when it was sent
    batch: Batch  # a span for each
    tokens: list[int]
    decodes: bool  # it holds a group of streams

    def live(self) -> Iterator[tuple[Sequence, Span, int]]:
        """The spans that follow no wrong guess, each with the first of its rows among those that return."""
        row = 0
        for sequence, epoch, span in zip(self.sequences, self.epochs, self.batch.spans, strict=True):
            if sequence.epoch == epoch:
                yield sequence, span, row
            row += span.logit_rows


class Scheduler:
    """No sequence may need more pages than the pool has. Then the oldest can always go on."""

    def __init__(self, pages: int, stages: int, frame_tokens: int, capabilities: Capabilities) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.in_flight: deque[Step] = deque()
        self.stages = stages
        self._frame_tokens = frame_tokens
        # The extra frame covers the time on the links, of which a ring of one has none.
        self.most_in_flight = stages + (stages > 1)
        self._capabilities = capabilities
        self._slots = list(reversed(range(capabilities.slots)))
        self._oldest_first = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if sequence.ended:
            return
        sequence.ended = True
        if sequence.slot is None:
            self.waiting.remove(sequence)
        elif not sequence.in_flight:  # otherwise on return, so that what it computed is still cached
            self._evict(sequence)

    @property
    def full(self) -> bool:
        return len(self.in_flight) >= self.most_in_flight

    def next_group(self) -> list[Sequence]:
        """Streams travel in as many groups as there are stages. With fewer, a stage would idle; with
        more, each stage would read its weights more often for the same tokens."""
        if sum(step.decodes for step in self.in_flight) >= self.stages:
            return []
        streams = [sequence for sequence in self._active() if sequence.decoding]
        size = min(-(-len(streams) // self.stages), self._frame_tokens)
        return [sequence for sequence in streams if not sequence.in_flight][:size]

    def schedule(self) -> Step | None:
        if self.full:
            return None
        self._admit()
        counts = self._retry()
        decodes = False
        if not counts:
            group = self._decodes()
            counts = {s: max(1, self._run(s, self._frame_tokens // len(group))) for s in group}
            decodes = bool(counts)
            counts.update(self._chunks(self._frame_tokens - sum(counts.values())))
        counts = counts or self._follow_on()
        if not counts:
            return None
        spans, tokens = zip(*(sequence.send(count) for sequence, count in counts.items()), strict=True)
        epochs = tuple(s.epoch for s in counts)
        rows = [token for some in tokens for token in some]
        self.in_flight.append(step := Step(tuple(counts), epochs, Batch(spans), rows, decodes))
        return step

    def record(
        self, results: Mapping[Sequence, list[Token]], failed: bool = False
    ) -> list[tuple[Sequence, Token]]:
        """The oldest frame has returned. If it failed, each of its sequences tries again in frames of
        its own, and only a failure there ends one. So does wanting a token and getting none."""
        step = self.in_flight.popleft()
        accepted = []
        for sequence, span, _ in step.live():
            sequence.returned = span.end
            if failed and not sequence.spoiled:
                sequence.failed |= span.position < sequence.alone_until
                sequence.alone_until = max(min(span.end, len(sequence.tokens)), sequence.alone_until)
                sequence.spoiled = True
            if not sequence.spoiled:
                known = len(sequence.tokens)
                accepted += [(sequence, t) for t in self._accept(sequence, results.get(sequence, []))]
                if self._capabilities.paged:
                    written = min(sequence.returned, len(sequence.tokens))
                    for index in range(span.position // PAGE_TOKENS, written // PAGE_TOKENS):
                        self.pool.publish(sequence.page(index), sequence.key(index))
                sequence.spoiled = known <= self._capabilities.recompute_after < len(sequence.tokens)
            sequence.ended |= sequence.failed
            if (sequence.ended or sequence.spoiled) and not sequence.in_flight:
                self._evict(sequence)
                if not sequence.ended:
                    self.waiting.appendleft(sequence)
        return accepted

    def _accept(self, sequence: Sequence, tokens: list[Token]) -> Iterator[Token]:
        for token in tokens:
            if not sequence.ended and sequence.told <= sequence.returned:
                yield sequence.accept(token)
        sequence.failed |= not sequence.ended and sequence.told <= sequence.returned

    def _retry(self) -> dict[Sequence, int]:
        for sequence in self._active():
            if sequence.sent < sequence.alone_until:
                return {sequence: self._at_least(sequence, min(sequence.unsent, self._frame_tokens))}
        return {}

    def _active(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not (sequence.ended or sequence.spoiled)]

    def _at_least(self, sequence: Sequence, count: int) -> int:
        return max(count, sequence.prompt) if self._capabilities.whole_prompt and not sequence.sent else count

    def _admit(self) -> None:
        """First come, first served. A sequence gets the pages of its whole prompt at once."""
        while self.waiting and self._slots:
            sequence = self.waiting[0]
            if 0 < self._capabilities.recompute_after < len(sequence.tokens):
                sequence.set_apart()
            reusable = (sequence.told - 1) // PAGE_TOKENS  # a hit leaves the rows that are wanted
            hits = self.pool.find([sequence.key(index) for index in range(reusable)])
            needed = sequence.pages_short - sum(map(self.pool.in_use, hits))
            # Leave each running sequence a page to grow into, or this one would be preempted at once.
            if needed + len(self.running) > self.pool.available:
                return
            for page in hits:
                self.pool.share(page)
            sequence.add_pages(hits + [self.pool.take() for _ in range(sequence.pages_short - len(hits))])
            sequence.slot = self._slots.pop()
            sequence.sent = sequence.returned = len(hits) * PAGE_TOKENS
            if sequence.cached is None:
                sequence.cached = sequence.sent
            self.running.append(self.waiting.popleft())

    def _decodes(self) -> list[Sequence]:
        chosen: list[Sequence] = []
        for sequence in self.next_group():
            if sequence.slot is not None:
                if self._grow(sequence):
                    chosen.append(sequence)
                elif sequence.slot is not None:
                    break  # it waits for pages: let the younger ones' frames drain
        return chosen

    def _follow_on(self) -> dict[Sequence, int]:
        """With nothing certain to send: a run of guesses that continues those in the ring."""
        for sequence in self._active():
            if (
                sequence.decoding
                and sequence.in_flight
                and (count := self._run(sequence, self._frame_tokens))
            ):
                return {sequence: count}
        return {}

    def _run(self, sequence: Sequence, most: int) -> int:
        """As much of `sequence.run` as can be sent. A guess takes no page from another sequence."""
        known = len(sequence.tokens)
        switch = self._capabilities.recompute_after
        end = min(
            sequence.sent + min(sequence.run, most),
            known + len(sequence.guesses),
            sequence.limit - 1,
            switch if known <= switch else sequence.limit,
            sequence.room + PAGE_TOKENS * max(0, self.pool.available - len(self.running)),
        )
        if end > sequence.room:
            sequence.add_pages([self.pool.take() for _ in range(pages_for(end - sequence.room))])
        return max(0, end - sequence.sent)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds a page for the next token, if need be by sending the youngest back to wait."""
        while sequence.pages_short and not self.pool.available:
            youngest = self.running[-1]
            if youngest.in_flight:
                return False
            self._evict(youngest)
            self.waiting.appendleft(youngest)
            if youngest is sequence:
                return False
        if sequence.pages_short:
            sequence.add_pages([self.pool.take()])
        return True

    def _chunks(self, room: int) -> dict[Sequence, int]:
        prompts = [sequence for sequence in self._active() if sequence.unsent and not sequence.decoding]
        if not prompts:
            return {}
        # Taking turns, so that a long prompt neither holds up short ones nor starves behind them.
        self._oldest_first = not self._oldest_first
        if not self._oldest_first:
            prompts.sort(key=lambda sequence: sequence.unsent)
        room = min(room, self._chunk_tokens(prompts))
        chunks = {}
        for sequence in prompts:
            if room > 0:
                chunks[sequence] = self._at_least(sequence, min(room, sequence.unsent))
                room -= chunks[sequence]
        return chunks

    def _chunk_tokens(self, prompts: list[Sequence]) -> int:
        """Large chunks read the weights less often. Small ones overlap better, and stall streams less."""
        least = max(1, self._frame_tokens // 8)
        if any(sequence.decoding for sequence in self.running):
            return 2 * least
        if self.stages == 1:
            return self._frame_tokens
        tokens = sum(len(sequence.tokens) - (sequence.cached or 0) for sequence in prompts)
        return max(1, tokens // (CHUNKS_PER_STAGE * self.stages * least)) * least

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        sequence.reset()
