import functools

import pytest
import torch

from tests.engines.hf.support import save_random, tiny_config


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Takes a family, and gives the folder of a tiny random model of it."""
    return functools.cache(lambda family: save_random(tiny_config(family), tmp_path_factory.mktemp(family)))


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads make tiny models many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
