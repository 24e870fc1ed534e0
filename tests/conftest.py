import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from engines.backends.devices import accelerator_names
from tests.support import forked
from tests.support.builds import built
from tests.support.cluster import Cluster
from tests.support.models import SMOL, hub_folder, tiny_llama
from tests.support.release import COMMIT, NoHistory, Release, build_release

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    # Tests run side by side, and torch's idle threads would spin on the others' cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in [name for name in os.environ if name.startswith("RINGLET_")]:
        del os.environ[name]
    forked.prepare()
    gc.disable()  # imports make no garbage


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For pytest-xdist: tests that share daemons or models go to one worker, and the slowest go first."""
    for item in items:
        if "release" in item.fixturenames:  # they share its homes, and its first build takes a minute
            item.add_marker(pytest.mark.xdist_group("release"))
        elif "cluster" not in item.fixturenames:  # those start daemons of their own
            shares = item.path.parent if item.path.parent.name == "api" else item.path
            item.add_marker(pytest.mark.xdist_group(f"{shares.parent.name}.{shares.stem}"))
    items.sort(
        key=lambda item: (
            item.path.parent.name != "ring",
            item.path.stem not in ("test_models", "test_release"),
        )
    )


def pytest_runtest_setup(item):
    listed = "backend" in item.fixturenames  # that fixture has only the devices that are there
    if item.get_closest_marker("gpu") and not listed and not accelerator_names():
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


@pytest.fixture(scope="session")
def release(pytestconfig):
    try:
        return Release(built(pytestconfig, "release", [COMMIT.encode(), sys.version.encode()], build_release))
    except NoHistory as error:
        pytest.skip(str(error))


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as nodes:
        yield nodes
