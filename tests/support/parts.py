"""Parts through the repository, and what they should be."""

import torch

from cluster.models.repository import ModelRepository
from engines.precision import Precision
from tests.support.records import describe
from tests.support.shards import Model
from topology.settling import settle


def weights(cache, name):
    repository = ModelRepository(cache)
    return repository.weights(settle([], describe(repository, f"{name}:q4")))


def assert_right(part, folder, name="layer-1"):
    expected = Model(folder, Precision.Q4).part(name)
    assert part.keys() == expected.keys() and all(torch.equal(part[key], expected[key]) for key in part)
