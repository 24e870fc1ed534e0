"""Where windowed and recurrent layers can resume, and what they hold meanwhile."""

import random

import pytest

from cluster.ring.head.sequence import DraftToken
from tests.support.scheduling import Ring, solo

WINDOWED = {"window": 128, "window_pages": 80}
RECURRENT = {"cells": 10}


@pytest.fixture(params=[WINDOWED, RECURRENT], ids=["windowed", "recurrent"])
def ring(request):
    return Ring(pages=1000, **request.param)


def text(seed, length):
    return random.Random(seed).choices(range(200), k=length)


def answer(ring, prompt, count=1):
    sequence = ring.add(prompt, count)
    ring.finish()
    assert sequence.tokens == solo(prompt, count)
    return sequence


def test_a_chats_next_turn_resumes_at_the_end_of_the_answer(ring):
    first = answer(ring, text(0, 900), 300)
    assert answer(ring, [*first.tokens, 1, 2, 3]).cached_tokens == 1184


def test_it_resumes_at_the_end_of_the_prompt_if_the_template_drops_a_long_thought(ring):
    answer(ring, text(0, 900), 1500)
    assert answer(ring, text(0, 895) + text(1, 50)).cached_tokens == 880


def test_it_resumes_a_page_sooner_if_the_answers_last_tokens_are_rewritten(ring):
    first = answer(ring, text(0, 900), 287)
    assert answer(ring, first.tokens[:-6] + text(1, 50)).cached_tokens == 1168


def test_a_long_prompt_evicts_no_other_chat(ring):
    first = answer(ring, text(0, 900), 20)
    answer(ring, text(1, 8000))
    assert answer(ring, [*first.tokens, 1, 2, 3]).cached_tokens == 912


def test_a_shared_system_prompt_is_computed_twice_at_most(ring):
    system = text(0, 2000)
    cached = [answer(ring, system + text(seed, 2000)).cached_tokens for seed in (1, 2, 3)]
    assert cached[0] == 0 and cached[2] == 2000


def test_a_cancelled_prompt_resumes_near_where_it_stopped(ring):
    sequence = ring.add(text(0, 4000), 1)
    while sequence.sent < 2100:
        ring.turn()
    ring.scheduler.cancel(sequence)
    ring.finish()
    assert answer(ring, text(0, 4000)).cached_tokens >= 2048


def test_a_long_sequence_holds_only_its_window():
    ring = Ring(pages=1000, **WINDOWED)
    sequence = ring.add(text(0, 3000), 100)
    held = []
    while not sequence.ended:
        ring.turn()
        if sequence.decoding:
            held.append(ring.window_pool.used)
    assert max(held) == 10


def test_a_rejected_draft_token_costs_a_recurrent_state_no_row():
    ring, truth = Ring(stages=1, **RECURRENT), solo([1], 8)
    sequence = ring.add([1], 8)
    ring.turn()
    sequence.drafts = [DraftToken(token, "any", 0.5) for token in (truth[2], truth[3] + 1, 0)]
    sequence.planned_rows = 4
    ring.finish()
    assert [(span.position, span.rows) for step in ring.steps[1:3] for span in step.spans] == [(1, 4), (3, 1)]
    assert sequence.tokens == truth


def test_as_many_sequences_run_as_there_are_cells():
    ring = Ring(pages=1000, **RECURRENT)
    sequences = [ring.add(text(seed, 40), 40) for seed in range(12)]
    ring.turn()
    assert len(ring.scheduler.running) == 10
    ring.finish()
    assert all(each.tokens == solo(each.job.tokens, 40) for each in sequences)
