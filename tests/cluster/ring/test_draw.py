import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from cluster.protocol.job import Sampling
from cluster.ring.head.draw import noise, sample

DRAWS = 1500


@pytest.mark.parametrize("spread", [0.01, 1, 6])
@pytest.mark.parametrize(
    "settings",
    [
        Sampling(1.0),
        Sampling(0.5, top_p=0.9),
        Sampling(2.0, top_k=10),
        Sampling(1.3, top_k=20, top_p=0.6),
        Sampling(1.0, top_k=999, top_p=0.05),
        Sampling(1.0, top_p=0),
        Sampling(1.5, top_p=0.8, min_p=0.4),
    ],
)
def test_the_distribution_is_transformers(spread, settings):
    scores = logits = spread * torch.randn(1, 30, generator=torch.Generator().manual_seed(1))
    for warper in (
        TemperatureLogitsWarper(settings.temperature),
        TopKLogitsWarper(settings.top_k or 30),
        TopPLogitsWarper(settings.top_p),
        MinPLogitsWarper(settings.min_p),
    ):
        scores = warper(None, scores)
    expected = DRAWS * scores.softmax(1)[0].numpy()
    counts = np.bincount([sample(logits[0].numpy(), settings, i) for i in range(DRAWS)], minlength=30)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()
    assert not counts[expected == 0].any()


def test_noise_is_exponential_and_fixed_by_seed_position_and_token():
    draws = np.concatenate([noise(seed, at, np.arange(10)) for seed in range(25) for at in range(40)])
    counts = np.histogram(np.exp(-draws), 10, (0, 1))[0]
    assert counts.min() > 900 and counts.max() < 1100
    assert noise(7, 3, np.array([5])) == noise(7, 3, np.arange(9))[5] != noise(3, 7, np.array([5]))


def test_similar_logits_draw_the_same_token():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 5000).astype(np.float32)
    near = logits + rng.normal(0, 0.2, 5000).astype(np.float32)
    assert sum(sample(logits, Sampling(), i) == sample(near, Sampling(), i) for i in range(200)) > 160


@pytest.mark.parametrize("temperature", [0, 1e-7, 1e-4])
def test_a_temperature_near_zero_is_greedy(temperature):
    assert sample(np.array([1, 30, 29.9, -np.inf], np.float32), Sampling(temperature), 0) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(bad):
    assert sample(np.array([5, bad, 1], np.float32), Sampling(), 0) is None
