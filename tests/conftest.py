import os

import pytest
from hypothesis import HealthCheck, settings

from engines.devices import accelerator_names
from tests.support.cluster import Cluster
from tests.support.models import SMOL, hub_folder, tiny_llama

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("RINGLET_")]:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not accelerator_names():
        pytest.skip("torch sees no GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random four-layer Llama, whose API name is `tiny`."""
    return tiny_llama(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def long_winded(tmp_path_factory):
    """Its answers can outlast any test."""
    return tiny_llama(
        tmp_path_factory.mktemp("models") / "long", num_hidden_layers=6, max_position_embeddings=131072
    )


@pytest.fixture(scope="session")
def smol():
    return hub_folder(SMOL)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as nodes:
        yield nodes
