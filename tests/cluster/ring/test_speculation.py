"""The speculator and the scheduler, on a ring in simulated time."""

import random
from collections import deque

import numpy as np
import pytest

from cluster.protocol.job import Job, Sampling, Token
from cluster.ring.head.scheduler import Scheduler
from cluster.ring.head.sequence import DraftToken, Sequence
from cluster.ring.head.speculation.depth import rows_for_group, rows_for_one
from cluster.ring.head.speculation.draft_model import CHUNK_TOKENS, DraftModel
from cluster.ring.head.speculation.frame_costs import FrameCosts
from cluster.ring.head.speculation.ngram import NgramIndex
from cluster.ring.head.speculation.speculator import Speculator
from cluster.ring.pages import PagePool
from engines.capabilities import Capabilities
from engines.kv_pools import LEAST_CELLS

PROMPT = 200


def on_a_cpu(rows):
    return max(0.03 + 0.001 * rows, 0.006 * rows)


def on_a_gpu(rows):
    return 0.03 + 0.0001 * rows


class Ring:
    """Each text's first PROMPT tokens are its prompt. `draft` is the share of the rest that a draft gets right."""

    def __init__(self, texts, stages=2, link=0.0, cost=on_a_cpu, draft=None, enabled=True):
        self.scheduler = Scheduler(PagePool(10_000), stages, 128, Capabilities())
        self.speculator = Speculator(self.scheduler, enabled)
        self.speculator.proposer.draft_model = self if draft is not None else None
        self.texts = {Sequence(Job(tuple(t[:PROMPT]), len(t) - PROMPT, (), Sampling())): t for t in texts}
        self.link, self.cost, self.right, self.rng = link, cost, draft, random.Random(0)
        self.now, self.free, self.out = 0.0, [0.0] * (stages - 1), deque()
        self.most_runs = self.read = self.frames = 0

    def behind(self, sequence):
        return max(1, sequence.length_with_drafts - self.read)

    def seconds(self):
        """From the first token to the last."""
        for sequence in self.texts:
            self.scheduler.add(sequence)
        began = None
        while not all(sequence.ended for sequence in self.texts):
            if returned := bool(self.out and self.out[0][0] <= self.now):
                self._record(*self.out.popleft())
                began = began or (any(len(s.tokens) > PROMPT for s in self.texts) and self.now)
            if sequence := self.speculator.plan(self.now):
                self.speculator.proposer.run_draft_model(sequence, lambda: self.now)
            elif step := self.scheduler.schedule(32):
                self._send(step)
            elif not returned:
                self.now = self.out[0][0]
        assert all(sequence.tokens == text for sequence, text in self.texts.items())
        return self.now - began

    def step(self, sequence):
        self.now += 0.004 + 0.0004 * min(self.behind(sequence) - 1, CHUNK_TOKENS)
        self.read = min(self.read + CHUNK_TOKENS, sequence.length_with_drafts)
        if self.read < sequence.length_with_drafts:
            return None
        token = self.texts[sequence][sequence.length_with_drafts] + (self.rng.random() > self.right)
        return DraftToken(token, "model", 0.7)

    def _send(self, step):
        began, each = self.now, self.cost(len(step.tokens)) / self.scheduler.stages
        self.frames += 1
        self.now = at = began + each
        self.speculator.sent(step, began, self.now)
        for stage, free in enumerate(self.free):
            self.free[stage] = at = max(at, free) + each
        self.out.append((at + self.link, each * len(self.free)))
        self.most_runs = max(
            self.most_runs, sum(s.decoding for step in self.scheduler.in_flight for s, _, _ in step.live())
        )

    def _record(self, back, others):
        results = {}
        for sequence, span, _ in self.scheduler.in_flight[0].live():
            text, line = self.texts[sequence], sequence.tokens_with_drafts()
            for position in range(span.end - span.logit_rows + 1, span.end + 1):
                results.setdefault(sequence, []).append(Token(text[position], position))
                if line[position : position + 1] != [text[position]]:
                    break
        self.speculator.returned(
            results, arrived_at=back, other_seconds=others, sampling_seconds=0, now=self.now
        )
        self.scheduler.record(results)


def novel(seed=0, words=50_000):
    return random.Random(seed).choices(range(words), k=PROMPT + 400)


def edited(seed=0):
    rng, source = random.Random(seed), novel(seed)[:PROMPT]
    return source + [rng.randrange(50_000) if rng.random() < 0.03 else token for token in source * 2]


def gain(texts, **settings):
    return Ring(texts, **settings, enabled=False).seconds() / Ring(texts, **settings).seconds()


@pytest.mark.parametrize(("stages", "link", "least"), [(1, 0, 3), (2, 0, 4), (2, 0.04, 6), (6, 0.02, 6)])
def test_an_edit_is_mostly_drafted(stages, link, least):
    assert gain([edited()], stages=stages, link=link) > least


@pytest.mark.parametrize("stages", [1, 2])
def test_a_draft_catches_up_with_the_prompt_and_pays(stages):
    assert gain([novel()], stages=stages, draft=0.8) > 1.5


def test_a_draft_keeps_several_runs_on_a_slow_link():
    ring = Ring([novel()], link=0.04, draft=0.75)
    assert Ring([novel()], link=0.04, enabled=False).seconds() / ring.seconds() > 2
    assert ring.most_runs > 1 and 0 < ring.speculator.accepted < ring.speculator.draft_tokens


@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("draft", [None, 0])
@pytest.mark.parametrize("words", [30, 50_000])  # with few, there are always matches, and they mislead
def test_drafts_that_fail_cost_next_to_nothing(stages, draft, words):
    assert gain([novel(words=words)], stages=stages, draft=draft) > 0.95


def test_a_full_batch_gets_no_drafts_and_one_with_arithmetic_to_spare_does():
    texts = [edited(seed) for seed in range(16)]
    full, spare = Ring(texts, draft=0.9), Ring(texts, cost=on_a_gpu)
    assert Ring(texts, enabled=False).seconds() / full.seconds() > 0.98
    assert full.speculator.draft_tokens < 0.1 * 16 * 400
    assert Ring(texts, cost=on_a_gpu, enabled=False).seconds() / spare.seconds() > 2


def test_a_tiny_model_sends_few_frames_behind_unlikely_drafts():
    ring = Ring([novel(words=12)], link=0.001, cost=lambda rows: 0.0004 + 0.00002 * rows)
    ring.seconds()
    assert ring.frames < 1.2 * 400


def test_a_plain_streams_lap_is_measured():
    ring = Ring([novel()], link=0.04, enabled=False)
    ring.seconds()
    assert ring.speculator.lap_seconds == pytest.approx(0.04 + on_a_cpu(1))


def test_runs_follow_chances_and_costs():
    laps = [on_a_cpu(rows) for rows in range(17)]
    runs = [rows_for_one([chance] * 16, [0] * 16, laps, laps, 0.02) for chance in (0, 0.3, 0.7, 0.99)]
    assert runs[0] == 1 and runs == sorted(set(runs))
    assert rows_for_one([0.7] * 16, [0.03] * 16, laps, laps, 0.03) == 1  # a draft as slow as the model
    assert rows_for_group([[0.01], [0.99, 0.99], []], laps) == [1, 3, 1]


def test_frame_costs_outlive_a_cold_start_and_follow_the_machine():
    costs, rng = FrameCosts(2, 3), random.Random(0)
    costs.add(1, 0.5, 0.5)
    for frame in range(200):
        rows = rng.choice([1, 4, 8, 12] if frame < 150 else [4])
        half = on_a_cpu(rows) / 2 * rng.uniform(0.95, 1.05) * (1 if frame < 150 else 2)
        costs.add(rows, half, half)
    laps, spacings = costs.table(12)
    assert [laps[rows] for rows in (1, 4, 10)] == pytest.approx(
        [2 * on_a_cpu(r) for r in (1, 4, 10)], rel=0.2
    )
    assert spacings[4] == pytest.approx(laps[4] / 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcdefg abc", "d"),
        ("a1x b1y c1z a1x b1", "y"),
        ("abcdefg abcX", "e"),
        ("abcdefg abcXe", "f"),
        ("abc", None),
    ],
)
def test_ngrams_find_the_likest_place(text, expected):
    proposed = NgramIndex(Sequence(Job(tuple(text.encode()), 5, (), Sampling()))).propose()
    assert (proposed and chr(proposed.token)) == expected


class Summing:
    """Its next token is the sum of those in its KV."""

    vocab_size = 97

    def __init__(self):
        self.kv, self.rows = {}, 0

    def forward(self, tokens, batch):
        batch.check(4)
        (span,) = batch.spans
        self.kv.update(enumerate(tokens, span.position))
        self.rows += len(tokens)
        return sum(self.kv[position] for position in range(span.end))

    def logits(self, total):
        return np.eye(97, dtype=np.float32)[[total % 97]]


def test_the_draft_reads_each_token_about_once_and_keeps_to_its_context():
    rng, shard, line = np.random.default_rng(0), Summing(), [1]
    draft = DraftModel(shard, 64, 97)
    sequence = Sequence(Job((1,), 400, (), Sampling(0)))
    while len(line) < 300:
        line = line[: max(1, len(line) - rng.integers(2))] + rng.integers(97, size=2).tolist()
        sequence.tokens, sequence.drafts = line[:-1], [DraftToken(line[-1], "any", 0.5)]
        proposed = draft.step(sequence)
        assert len(line) > 64 or proposed.token == sum(line) % 97
        assert proposed.token in [sum(line[:16] + line[16 + cut :]) % 97 for cut in range(0, len(line), 24)]
    assert shard.rows < 3 * len(line)


class Recurrent(Summing):
    """It has no KV, only running sums in cells."""

    def forward(self, tokens, batch):
        batch.check_cells(LEAST_CELLS)
        (span,) = batch.spans
        (save,) = span.saves
        self.kv[save.cell] = (self.kv[span.source_cell] if span.position else 0) + sum(tokens)
        self.rows += len(tokens)
        return self.kv[save.cell]


@pytest.mark.parametrize("depth", [3, 25])
def test_a_recurrent_draft_goes_back_to_its_last_accepted_state_however_far_it_ran_ahead(depth):
    rng, shard = random.Random(depth), Recurrent()
    draft = DraftModel(shard, 4096, 97, recurrent=True)
    sequence = Sequence(Job((1,) * 50, 4000, (), Sampling(0)))
    for _ in range(40):
        for _ in range(depth):
            sequence.drafts.append(draft.step(sequence))
            assert sequence.drafts[-1].token == sum(sequence.tokens_with_drafts()[:-1]) % 97
        accepted = [each.token for each in sequence.drafts[: rng.randint(0, depth)]]
        sequence.tokens, sequence.drafts = [*sequence.tokens, *accepted, rng.randrange(97)], []
    assert shard.rows < 50 + 2 * 40 * depth


def test_the_draft_model_keeps_what_the_next_sequence_shares():
    shard = Summing()
    draft = DraftModel(shard, 64, 97)
    for tokens, rows in [([1] * 40, 40), ([1] * 30 + [2] * 10, 50), ([3] * 40, 90)]:
        assert draft.step(Sequence(Job(tuple(tokens), 9, (), Sampling(0)))).token == sum(tokens) % 97
        assert shard.rows == rows


@pytest.mark.parametrize("words", [3, 40])
def test_ngrams_indexed_bit_by_bit_propose_what_a_fresh_index_would(words):
    rng, sequence = random.Random(words), Sequence(Job((0,), 3000, (), Sampling()))
    index = NgramIndex(sequence)
    while len(sequence.tokens) < 2900:
        sequence.tokens += rng.choices(range(words), k=rng.randrange(60))
        sequence.drafts = [DraftToken(rng.randrange(words), "any", 0.5) for _ in range(rng.randrange(4))]
        assert index.propose() == NgramIndex(sequence).propose()
