"""A draw is the same with the passes in C, without them, by a plain sort, and in release 70dc826."""

import numpy as np
import pytest

from cluster.protocol.job import Sampling
from cluster.ring.head import race
from cluster.ring.head.draw import kth_largest, noise, sample
from tests.support.draws import random_draw

# What release 70dc826 draws for the first seeds of `random_draw`, at these sizes.
RELEASE_SIZES = (5003, 262_144)
RELEASE_TOKENS = """
    926 189891 186 349 3842 120694 3303 231459 22362 1283 202551 254934 132818 3771 225685 124 164509
    216534 713 207665 238506 2387 145828 9954 177 3986 94970 11657 54930 147880 36101 46 198045 2095
    256822 105881 207721 38395 40956 184151 2969 4487 66 3317 2295 59778 20800 48692 4520 3380 2068 2252
    240951 218441 232545 220555 127893 15143 0 79890 151079 98768 0 3786 1507 211 1217 80199 203135 1375
    959 119470 3046 2030 264 3251 252432 202297 185651 77421 5984 169653 6937 24 4987 2689 3201 1380 380
    30226 74333 4748 2361 195908 194383 2324 4445 1726 4169 150420
"""


@pytest.fixture(params=["compiled", "without a compiler"])
def install(request, monkeypatch):
    if request.param == "compiled":
        assert race._passes, "cluster/ring/head/_race.c is not built"
    else:
        monkeypatch.setattr(race, "_passes", None)


def by_sorting(logits, settings, position):
    order = np.argsort(-logits, kind="stable")
    if 0 < settings.top_k < len(logits):
        order = order[logits[order] >= logits[order[settings.top_k - 1]]]
    order = order[logits[order] >= logits.max() - np.float32(40 * settings.temperature)]
    gaps = (logits.max() - logits[order]).astype(np.float64) / settings.temperature
    ranks = np.lexsort((order, gaps))  # the subtraction may round different logits to one gap
    weights = np.exp(-gaps[ranks])
    masses = weights.cumsum()
    count = len(order) if settings.top_p == 1 else 1 + np.sum(masses < settings.top_p * masses[-1])
    count = min(count, np.sum(weights >= settings.min_p))
    tokens = order[ranks][:count]
    bits = np.random.SFC64([position, settings.seed]).random_raw(len(logits))[tokens]
    times = -np.log((bits // 4096 + 0.5) / 2**52) / weights[:count]
    return tokens[times.argmin()]


def test_a_draw_is_what_sorting_gives(install):
    for seed in range(1500):
        logits, fields, position = random_draw(seed)
        settings = Sampling(**fields)
        assert sample(logits, settings, position) == by_sorting(logits, settings, position), seed


def test_a_draw_is_the_releases(install):
    for seed, token in enumerate(RELEASE_TOKENS.split()):
        logits, fields, position = random_draw(seed, RELEASE_SIZES)
        assert sample(logits, Sampling(**fields), position) == int(token), seed


@pytest.mark.parametrize("edge", ["top_p", "min_p", "arrival"])
def test_a_draw_within_rounding_of_an_edge_is_exact(edge):
    """The edge is moved onto the winner, and then a little to each side."""
    random = np.random.default_rng(0)
    changed = 0
    for position in range(60):
        logits = random.normal(0, 2, 1500).astype(np.float32)
        winner = by_sorting(logits, Sampling(), position)
        weights = np.exp((logits - logits.max()).astype(np.float64))
        noises = noise(0, position, np.arange(len(logits)))
        tied_logit = float(logits[winner]) + np.log(noises[winner - 1] / noises[winner])
        edges = {"top_p": weights[weights > weights[winner]].sum() / weights.sum(), "min_p": weights[winner]}
        drawn = set()
        for shift in (-1e-3, -1e-6, -1e-9, 1e-9, 1e-6, 1e-3):
            if edge == "arrival":
                logits[winner - 1] = tied_logit + shift
                settings = Sampling()
            else:
                settings = Sampling(**{edge: min(1, edges[edge] * (1 + shift))})
            token = sample(logits, settings, position)
            assert token == by_sorting(logits, settings, position), (position, shift)
            drawn.add(token)
        if len(drawn) > 1:
            changed += 1
    assert changed > 40


@pytest.mark.parametrize("width", [0.3, 3])
@pytest.mark.parametrize("fields", [{}, {"top_p": 0.9}, {"top_p": 0.1}, {"min_p": 0.5}])
def test_ordinary_draws_need_no_exact_arithmetic(width, fields):
    logits = np.random.default_rng(0).normal(0, width, 20_011).astype(np.float32)
    best = int(logits.argmax())
    winners = [
        race.clear_winner(logits, best, logits.min(), Sampling(**fields), np.random.SFC64(seed))
        for seed in range(100)
    ]
    assert winners.count(None) <= 1


@pytest.mark.parametrize("temperature", [1e-5, 0.7, 50])
def test_a_sum_of_weights_is_well_within_the_margin(temperature):
    for nats in np.linspace(0, 80, 500):
        logits = np.full(1100, -nats * temperature, np.float32)
        field = race._Field(logits, np.float32(0), logits[0], temperature, -logits[0])
        expected = len(logits) * np.exp(float(logits[0]) / temperature)
        assert abs(field.mass() / expected - 1) < (race.MARGIN - 1) / 4


def test_any_temperature_keeps_a_mask(install):
    logits = np.array([-np.inf, 1, 2, -np.inf, 3], np.float32)
    assert {sample(logits, Sampling(1e300, top_p=0.9), position) for position in range(40)} == {1, 2, 4}


def test_a_strided_row_draws_as_its_copy_does():
    row = np.random.default_rng(0).normal(0, 2, (2000, 2)).astype(np.float32)[:, 0]
    assert sample(row, Sampling(top_p=0.9), 0) == by_sorting(row.copy(), Sampling(top_p=0.9), 0)


def test_the_kth_largest_is_what_sorting_gives():
    for seed in range(100):
        logits = random_draw(seed, (1024, 1025, 2047, 9001))[0]
        for k in (1, 2, 40, 1023, 1024, len(logits)):
            assert kth_largest(logits, k) == np.sort(logits)[-k], (seed, k)
