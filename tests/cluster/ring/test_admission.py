"""Requests take turns, and those that share a prefix compute it once."""

import random

import pytest

from tests.support.scheduling import Ring, solo

KINDS = {"paged": {}, "windowed": {"window": 128, "window_pages": 300}, "recurrent": {"cells": 24}}


def text(seed, length):
    return random.Random(seed).choices(range(200), k=length)


def rows(ring):
    return sum(len(step.tokens) for step in ring.steps)


@pytest.mark.parametrize("kind", KINDS)
def test_sixteen_samples_compute_their_prompt_once(kind):
    ring = Ring(pages=400, **KINDS[kind])
    samples = [ring.add(text(0, 803), 1, request=1) for _ in range(16)]
    ring.finish()
    assert rows(ring) == 803 + 15 * 3
    assert all(sample.tokens == solo(text(0, 803), 1) for sample in samples)


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_arrive_together_compute_their_system_prompt_once(kind):
    ring = Ring(pages=1000, **KINDS[kind])
    chats = [ring.add(text(0, 1600) + text(seed, 500), 1) for seed in (1, 2, 3)]
    ring.finish()
    assert [chat.cached_tokens for chat in chats] == [0, 1600, 1600]


def test_when_the_leader_leaves_the_next_goes_on_from_where_it_was():
    ring = Ring(pages=400)
    leader, follower = (ring.add(text(0, 800), 1) for _ in range(2))
    while leader.sent < 300:
        ring.turn()
    ring.scheduler.cancel(leader)
    ring.finish()
    assert follower.tokens == solo(text(0, 800), 1) and rows(ring) == 800


def test_a_sequence_that_waits_for_its_prefix_holds_up_no_other():
    ring = Ring(pages=400)
    _, follower, other = (ring.add(text(seed, length), 1) for seed, length in [(0, 2000), (0, 2000), (1, 20)])
    for _ in range(4):
        ring.turn()
    assert other.ended and follower.slot is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pages", [100, 4000])
def test_a_chat_gets_its_first_token_within_a_few_frames_beside_a_batch(kind, pages):
    ring = Ring(pages=pages, stages=3, **KINDS[kind])
    for seed in range(128):
        ring.add(text(seed, 30), 16, request=1)
    for _ in range(5):
        ring.turn()
    chat = ring.add(text(999, 60), 1)
    for _ in range(8):
        ring.turn()
    assert chat.ended


def test_two_batches_come_to_share_the_slots_evenly():
    ring = Ring(pages=4000, slots=16)
    first = [ring.add(text(seed, 5), 10 + seed % 7, request=1) for seed in range(100)]
    ring.turn()
    second = [ring.add(text(seed, 6), 10 + seed % 7, request=2) for seed in range(100)]
    for _ in range(80):
        ring.turn()
    ring.launch()
    running = [sum(sequence.slot is not None for sequence in batch) for batch in (first, second)]
    assert abs(running[0] - running[1]) <= 2 and min(running) >= 5


def test_a_short_chat_passes_a_prompt_that_waits_for_pages():
    ring = Ring(pages=100)
    ring.add(text(0, 800), 400)
    large, short = ring.add(text(1, 1200), 1), ring.add(text(2, 30), 5)
    while not short.ended:
        ring.turn()
    assert large.slot is None and not large.ended
    ring.finish()
    assert large.tokens == solo(text(1, 1200), 1)


def test_an_endless_stream_of_short_chats_does_not_starve_it():
    ring = Ring(pages=100)
    ring.add(text(0, 100), 20)
    large = ring.add(text(1, 1550), 1)
    for seed in range(400):
        if len(ring.scheduler.waiting) < 3:
            ring.add(text(seed + 2, 20), 10)
        ring.turn()
    assert large.ended


def test_a_batch_leaves_a_chat_some_window_pages():
    ring = Ring(pages=2048, window=1024, window_pages=192)
    for seed in range(64):
        ring.add(text(seed, 30), 300, request=1)
    for _ in range(150):
        ring.turn()
    chat = ring.add(text(999, 60), 1)
    for _ in range(6):
        ring.turn()
    assert chat.ended
