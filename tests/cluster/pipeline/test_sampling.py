import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from cluster.pipeline import sampling
from cluster.pipeline.job import Sampling
from cluster.pipeline.sampling import sample, uniform

DRAWS = 500


@pytest.mark.parametrize("spread", [0.01, 1, 6])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 0.9), (2, 40, 1), (1.3, 20, 0.6), (1, 999, 0.05), (1, 0, 0)],
)
def test_the_distribution_is_transformers(monkeypatch, spread, temperature, top_k, top_p):
    logits = spread * torch.randn(1, 100, generator=torch.Generator().manual_seed(1))
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 100)(None, scores))
    expected = scores.softmax(1)[0].numpy()
    monkeypatch.setattr(sampling, "uniform", lambda seed, position: (position + 0.5) / DRAWS)  # an even sweep
    drawn = [sample(logits[0].numpy(), Sampling(temperature, top_p, top_k), i) for i in range(DRAWS)]
    shares = np.bincount(drawn, minlength=100) / DRAWS
    assert np.abs(shares - expected).max() <= 1.01 / DRAWS
    assert not shares[expected == 0].any()


def test_draws_are_uniform_and_fixed_by_seed_and_position():
    counts = np.histogram([uniform(seed, at) for seed in range(50) for at in range(200)], 10, (0, 1))[0]
    assert counts.min() > 900 and counts.max() < 1100
    assert uniform(7, 3) == uniform(7, 3) != uniform(3, 7)


@pytest.mark.parametrize("temperature", [0, 1e-7, 1e-4])
def test_a_temperature_near_zero_is_greedy(temperature):
    assert sample(np.array([1, 30, 29.9, -np.inf], np.float32), Sampling(temperature), 0) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(bad):
    assert sample(np.array([5, bad, 1], np.float32), Sampling(), 0) is None
