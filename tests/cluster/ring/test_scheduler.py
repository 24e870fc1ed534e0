"""The scheduler, on a ring in which any wrong page shows."""

import random

import pytest

from cluster.ring.head.sequence import DraftToken, SequenceStatus
from engines.batch import pages_for
from tests.support.scheduling import POISON, Ring, failed, solo


@pytest.mark.parametrize("seed", range(300))
def test_each_sequence_gets_its_solo_tokens_through_crowding_drafts_cancels_and_failures(seed):
    rng = random.Random(seed)
    layers = rng.choice(["paged", "windowed", "recurrent", "windowed and recurrent"])
    kinds = {}
    if "windowed" in layers:
        window = rng.choice([1, 16, 17, 40])
        kinds |= {"window": window, "window_pages": pages_for(window) + rng.choice([3, 4, 8, 30])}
    if "recurrent" in layers:
        kinds |= {"cells": rng.choice([2, 3, 10, 40])}
    ring = Ring(
        rng.choice([8, 10, 16, 60]),
        rng.randint(1, 5),
        rng.choice([4, 32, 128]),
        rng.choice([2, 64]),
        recompute_after=rng.choice([0, 0, 40]),
        **kinds,
    )
    stems, sequences, cancelled = [rng.choices(range(200), k=80) for _ in range(2)], [], set()
    for _ in range(250):
        chance = rng.random()
        if chance < 0.08:
            prompt = rng.choice(stems + [s.tokens for s in sequences if not failed(s)])[: rng.randint(1, 80)]
            sequences.append(ring.add(prompt, rng.randint(1, 128 - len(prompt)), request=rng.randrange(3)))
        elif chance < 0.10 and sequences:
            cancelled.add(victim := rng.choice(sequences))
            ring.scheduler.cancel(victim)
        elif chance < 0.6:
            ring.rows_beside_decodes = rng.choice([0, 4, 32])
            if seed % 2:
                ring.draft(rng)
            ring.launch(fail=rng.random() < 0.02)
        elif ring.results:
            ring.land()
    ring.finish()
    for sequence in sequences:
        expected = solo(sequence.job.tokens, sequence.job.max_tokens)
        assert (
            sequence.tokens
            == expected[: len(sequence.tokens) if failed(sequence) or sequence in cancelled else None]
        )


def test_a_stop_token_ends_the_sequence():
    ring, expected = Ring(), solo([1, 2], 3)
    ring.add([1, 2], 50, stop=(expected[-1],))
    assert [token.finish for _ in range(3) for _, token in ring.turn()] == ["", "", "stop"]
    ring.finish()


def test_a_chats_next_turn_computes_less_than_a_page_again():
    ring = Ring(pages=100)
    first = ring.add(random.Random(0).choices(range(200), k=900), 100)
    ring.finish()
    second = ring.add([*first.tokens, 1, 2, 3], 1)
    ring.finish()
    assert (first.cached_tokens, second.cached_tokens) == (0, 992)


def test_a_whole_hit_leaves_a_token_to_compute():
    ring = Ring()
    for cached in (0, 16):
        sequence = ring.add(range(32), 1)
        ring.finish()
        assert (sequence.cached_tokens, sequence.tokens) == (cached, solo(range(32), 1))


def test_a_cancelled_prompt_keeps_the_pages_that_were_in_flight():
    ring = Ring()
    sequence = ring.add([5] * 600, 1)
    ring.turn()
    sent = sequence.sent
    ring.scheduler.cancel(sequence)
    ring.finish()
    again = ring.add([5] * 600, 1)
    ring.finish()
    assert 0 < sent == again.cached_tokens < 600


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_streams_settle_into_one_even_group_a_stage(stages):
    ring = Ring(pages=200, stages=stages)
    for index in range(8):
        ring.add([index], 100)
        ring.turn()
    for _ in range(30):
        ring.turn()
    assert [len(step.sequences) for step in ring.steps[-8:]] == [8 // stages] * 8


@pytest.mark.parametrize("stages", range(1, 7))
@pytest.mark.parametrize("streams", range(1, 14))
@pytest.mark.parametrize("staggered", [False, True])
def test_every_stage_has_a_group_whenever_there_are_streams_enough(stages, streams, staggered):
    ring = Ring(pages=400, stages=stages)
    for index in range(streams):
        ring.add([index], 200)
        if staggered:
            ring.turn()
    for _ in range(60):
        ring.turn()
    sizes = [len(step.sequences) for step in ring.steps[-min(stages, streams) :]]
    assert sum(sizes) == streams and max(sizes) == -(-streams // stages)


def test_a_sequence_that_has_ended_can_not_run_again():
    ring = Ring()
    sequence = ring.add([1], 2)
    ring.finish()
    assert sequence.status is SequenceStatus.FINISHED
    with pytest.raises(AssertionError, match="can't admit a sequence that is FINISHED"):
        sequence.admit(0, [], 0)


def test_a_prompt_fills_the_ring():
    ring = Ring(stages=3)
    ring.add([1] * 600, 1)
    assert [ring.launch() for _ in range(5)] == [True] * 4 + [False]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    ring = Ring(pages=400, stages=1)
    stream = ring.add([1], 500)
    ring.turn()
    long, short = ring.add([2] * 4000, 1), ring.add([3] * 20, 1)
    for _ in range(4):
        ring.turn()
    assert len(stream.tokens) == 6 and short.ended and 0 < long.sent <= 4 * 32


def test_a_failed_frames_sequences_retry_alone_and_only_the_guilty_one_fails():
    ring = Ring()
    sequences = [ring.add(prompt, 30) for prompt in ([1, 2], [3, POISON], [4] * 40)]
    ring.finish()
    assert [failed(sequence) for sequence in sequences] == [False, True, False]
    assert all(sequence.tokens == solo(sequence.job.tokens, 30) for sequence in sequences[::2])
    assert len(ring.steps[0].sequences) == 3 and len(ring.steps[-5].sequences) <= 2


def test_one_failure_costs_even_a_lone_sequence_nothing():
    ring = Ring()
    sequence = ring.add([1], 5)
    ring.launch(fail=True)
    ring.finish()
    assert sequence.tokens == solo([1], 5)


def test_a_sequence_that_outgrows_longrope_is_computed_again_and_shares_no_page_with_short_ones():
    ring = Ring(stages=1, recompute_after=40)
    sequence = ring.add(range(38), 5)
    ring.finish()
    spans = [(s.position, s.rows, s.length) for step in ring.steps for s in step.spans]
    assert spans == [(0, 38, 38), (38, 1, 39), (39, 1, 40), (0, 41, 41), (41, 1, 42)]
    assert sequence.tokens == solo(range(38), 5)


def test_an_engine_without_pages_gets_no_cache_hits_and_may_take_its_prompt_whole():
    ring = Ring(paged=False, whole_prompt=True)
    for _ in range(2):
        ring.add([1] * 300, 2)
        ring.finish()
        assert [(s.position, s.rows) for step in ring.steps[-2:] for s in step.spans] == [
            (0, 300),
            (300, 1),
        ]


def test_runs_follow_each_other_round_the_ring_and_those_behind_a_rejected_draft_are_dropped():
    ring, truth = Ring(), solo([1], 20)
    sequence = ring.add([1], 20)
    ring.turn()
    sequence.drafts = [DraftToken(token + (at == 7), "any", 0.5) for at, token in enumerate(truth)][2:]
    for _ in range(3):
        sequence.planned_rows = 4
        assert ring.launch()
    assert [[token.position for _, token in ring.land()] for _ in range(2)] == [[2, 3, 4, 5], [6, 7]]
    assert ring.launch() and ring.steps[-1].tokens == [truth[7]]  # with no wait for the third
    assert ring.land() == []
    ring.finish()
    assert sequence.tokens == truth


def test_a_draft_token_that_breaks_a_stage_costs_the_sequence_nothing():
    ring = Ring()
    sequence = ring.add([1], 9)
    ring.turn()
    sequence.drafts, sequence.planned_rows = [DraftToken(POISON, "any", 0.5)], 2
    ring.finish()
    assert sequence.tokens == solo([1], 9)


def test_a_page_that_ends_in_a_rejected_draft_is_not_cached():
    ring, truth = Ring(), solo(range(14), 6)
    sequence = ring.add(truth[:14], 6, stop=(truth[15],))
    ring.turn()
    sequence.drafts, sequence.planned_rows = [DraftToken(truth[15] + 1, "any", 0.5)], 2
    ring.finish()
    assert sequence.tokens == truth[:16] and ring.steps[-1].spans[0].end == 16
    later = ring.add(truth[:17], 3)
    ring.finish()
    assert later.tokens == truth
