"""A scheduler on a ring whose "KV" is the token history itself, so any wrong page or cell shows."""

import zlib
from collections import deque

import pytest

from cluster.protocol.job import Job, Sampling, Token
from cluster.ring.head.recurrent_cache import RecurrentCache
from cluster.ring.head.scheduler import Scheduler
from cluster.ring.head.sequence import DraftToken, Sequence, SequenceStatus
from cluster.ring.head.window_cache import WindowCache
from cluster.ring.page_tables import PageTables
from cluster.ring.pages import PagePool
from engines.capabilities import Capabilities

POISON = 250  # a stage raises on any frame that holds it


def next_token(history):
    return zlib.crc32(bytes(history)) % 200


def solo(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


def failed(sequence):
    return sequence.status is SequenceStatus.FAILED


class Ring:
    def __init__(
        self, pages=64, stages=2, frame_tokens=128, slots=64, window_pages=0, cells=0, **capabilities
    ):
        self.window_pool, self.cell_pool = PagePool(window_pages), PagePool(cells)
        self.window_kv, self.cells = {}, {}
        side_caches = []
        if window_pages:
            side_caches.append(WindowCache(self.window_pool, capabilities["window"]))
        if cells:
            side_caches.append(RecurrentCache(self.cell_pool))
        self.scheduler = Scheduler(
            PagePool(pages),
            stages,
            frame_tokens,
            Capabilities(slots=slots, **capabilities),
            side_caches=tuple(side_caches),
        )
        self.stages, self.frame_tokens = stages, frame_tokens
        self.capabilities, self.kv = capabilities, {}
        self.tables = PageTables(10_000)
        self.results = deque()
        self.steps = []
        self.rows_beside_decodes = max(1, frame_tokens // 4)

    def add(self, prompt, count, stop=(), request=0):
        sequence = Sequence(Job(tuple(prompt), count, stop, Sampling(), request=request))
        self.scheduler.add(sequence)
        return sequence

    def draft(self, rng):
        """More draft tokens for each stream, mostly right, and any length of run."""
        for sequence in self.scheduler.running:
            if sequence.decoding:
                for _ in range(rng.randint(0, 12) * (len(sequence.drafts) < 40)):
                    token = (
                        next_token(sequence.tokens_with_drafts())
                        if rng.random() < 0.9
                        else rng.randrange(200)
                    )
                    sequence.drafts.append(DraftToken(token, "any", 0.5))
                sequence.planned_rows = rng.randint(0, 20)

    def launch(self, fail=False):
        if not (step := self.scheduler.schedule(self.rows_beside_decodes)):
            return False
        batch = self.tables.update(step.spans)
        assert all(0 <= page < self.scheduler.pool.count for span in batch.spans for page in span.pages)
        batch.check(self.scheduler.pool.count)
        assert len(step.tokens) <= self.frame_tokens or self.capabilities.get("whole_prompt")
        assert len(self.scheduler.in_flight) <= self.stages + 1
        fail = fail or POISON in step.tokens
        switch = self.capabilities.get("recompute_after", 0)
        assert all((len(s.tokens) > switch) == (span.length > switch) for s, span, _ in step.live())
        if self.cell_pool.count:
            batch.check_cells(self.cell_pool.count)
        tokens, sampled = iter(step.tokens), {}
        for sequence, span in zip(step.sequences, batch.spans, strict=True):
            places = [(span.pages[position // 16], position % 16) for position in range(span.end)]
            for place in places[span.position :]:
                self.kv[place] = 255 if fail else next(tokens)
            history = [self.kv[place] for place in places]
            # A span behind a failed frame or a wrong draft token may read anything.
            is_sound = 255 not in history and history == sequence.tokens_with_drafts(0, span.end)
            if self.window_pool.count:
                self._run_windowed_layer(span, history, is_sound)
            if self.cell_pool.count:
                self._run_recurrent_layer(span, history, is_sound)
            predicted = range(span.end - span.logit_rows + 1, span.end + 1)
            sampled[sequence] = [Token(next_token(history[:position]), position) for position in predicted]
        self.results.append((sampled, fail))
        self.steps.append(step)
        return True

    def _run_windowed_layer(self, span, history, is_sound):
        """Each position's KV depends on all the tokens up to it."""

        def place(position):
            return span.window_pages[position // 16], position % 16

        for position in range(span.position, span.end):
            self.window_kv[place(position)] = history[: position + 1]
        for position in range(max(0, span.position + 1 - self.capabilities["window"]), span.end):
            assert self.window_kv[place(position)] == history[: position + 1] or not is_sound

    def _run_recurrent_layer(self, span, history, is_sound):
        state = self.cells[span.source_cell] if span.position else []
        assert state == history[: span.position] or not is_sound
        for save in span.saves:
            self.cells[save.cell] = state + history[span.position : save.position]

    def land(self):
        return self.scheduler.record(*self.results.popleft())

    def turn(self):
        while self.launch():
            pass
        return self.land()

    def finish(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                for pool in (self.scheduler.pool, self.window_pool, self.cell_pool):
                    assert (pool.used, pool.available) == (0, pool.count)
                return
            self.turn()
        pytest.fail("the scheduler makes no progress")
