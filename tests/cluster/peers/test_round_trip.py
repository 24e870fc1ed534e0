import random

import pytest

from cluster.peers.round_trip import RoundTrip


def figures(samples):
    """One heartbeat a second, or several where a sample is a list."""
    link, seen = RoundTrip(), []
    for second, burst in enumerate(samples):
        for sample in burst if isinstance(burst, list) else [burst]:
            link.add(sample, second)
        seen.append(link.seconds)
    return seen


def test_ten_busy_seconds_full_of_news_change_nothing():
    assert set(figures([0.001] * 16 + [[0.3] * 50] * 10 + [0.001] * 20)) == {0.001}


def test_a_slow_first_sample_is_soon_forgotten():
    assert figures([0.2, 0.001]) == [0.2, 0.001]


def test_a_lasting_change_shows_in_either_direction():
    seen = figures([0.001] * 20 + [0.04] * 16 + [0.001] * 5)
    assert (seen[35], seen[-1]) == (0.04, 0.001)


@pytest.mark.parametrize("seed", range(5))
def test_jitter_seldom_moves_the_figure(seed):
    rng = random.Random(seed)
    seen = figures([0.004 + rng.expovariate(1 / 0.001) for _ in range(600)])
    assert len(set(seen[16:])) <= 3 and 0.004 <= seen[-1] <= 0.0055
