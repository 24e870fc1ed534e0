"""Scheduling images whose rows see each other, and the places of rows in multimodal RoPE."""

import random

import pytest

from cluster.protocol.images import JobImage
from cluster.protocol.job import Job, Sampling
from cluster.ring.head.image_positions import rope_places
from cluster.ring.head.sequence import Sequence
from engines.capabilities import Bidirectional
from tests.support.scheduling import Ring, solo


def random_job(rng):
    images = []
    end = 0
    for _ in range(rng.randint(0, 3)):
        start = end + rng.randint(1, 60)
        end = start + rng.choice([2, 17, 280])
        images.append(JobImage("digest", tuple(range(start, end)), bidirectional=Bidirectional.ALL))
    tokens = [7] * end + rng.choices(range(200), k=rng.randint(1, 40))
    return Job(tuple(tokens), rng.randint(1, 40), (), Sampling(), images=tuple(images))


@pytest.mark.parametrize("seed", range(12))
def test_such_an_image_is_never_cut_however_few_pages_there_are(seed):
    rng = random.Random(seed)
    ring = Ring(
        pages=rng.choice([72, 400]), stages=rng.randint(1, 3), frame_tokens=64, window=32, window_pages=26
    )
    ring.frame_tokens = 64 + 280  # what its own check allows
    jobs = [random_job(rng) for _ in range(5)]
    sequences = [Sequence(job) for job in jobs * 2]
    for sequence in sequences:
        ring.scheduler.add(sequence)
    ring.finish()
    assert all(each.tokens == solo(each.job.tokens, each.job.max_tokens) for each in sequences)
    for step in ring.steps:
        assert sum(span.rows for span in step.spans if not span.bidirectional) <= 64
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            rows = set(range(span.position, span.end))
            touched = [image for image in sequence.job.images if rows.intersection(image.positions)]
            assert len(touched) == bool(span.bidirectional)
            assert all(rows <= set(each.positions) and each.positions[-1] in rows for each in touched)


def test_places_are_the_same_in_any_chunks():
    images = [JobImage("a", tuple(range(2, 8)), columns=3), JobImage("b", (9, 10), columns=1)]
    grid = [(2, y, x) for y in range(2) for x in range(3)]
    places = [(0, 0, 0), (1, 0, 0), *grid, (5, 0, 0), (6, 0, 0), (6, 1, 0), (8, 0, 0), (9, 0, 0)]
    for end in range(3, len(places) + 1):
        for start in range(end):
            assert rope_places(images, start, end) == sum(places[start:end], ())
    assert rope_places(images, 0, 2) == ()
