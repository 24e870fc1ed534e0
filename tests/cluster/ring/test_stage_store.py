"""Which records a stage reads when it is told to load a page."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from cluster.kv_store import KvStore
from cluster.protocol.frame import Frame, Transfer
from cluster.ring.kv_cache import KvCache
from cluster.ring.lasting.stage_store import StageStore
from cluster.ring.lasting.writer import LOADED_SECONDS
from cluster.ring.page_contents import read_listing
from engines.backends.core.backend import CoreBackend
from engines.capabilities import Capabilities
from engines.kv_pools import KvPools, StateKind
from tests.support.states import model

ONE = b"1" * 20
TWO = b"2" * 20


class Device:
    """Three layers, whose pages 0 and 1 have been stored under ONE and TWO."""

    def __init__(self, folder):
        self.store = KvStore(folder, None)
        self.kv = KvCache(range(3), KvPools(4), {layer: np.zeros((4, 8), np.uint8) for layer in range(3)})
        self.backend = Mock(wraps=CoreBackend(Mock()))
        self.writer = Mock(exchange=SimpleNamespace(store=self.store))
        self.writer.write = lambda plan, key, records: self.store.write(plan.model.name, key, records)
        plan = SimpleNamespace(model=model())
        capabilities = Capabilities(states=(StateKind.PAGED,) * 3)
        self.stage = StageStore(plan, self.kv, capabilities, self.backend, self.writer, {})
        for layer, state in self.kv.states.items():
            state[0] = 10 + layer
            state[1] = 20 + layer
        stored = (Transfer(StateKind.PAGED, 0, ONE), Transfer(StateKind.PAGED, 1, TWO))
        self.stage.transfer(Frame("", 1, to_store=stored))

    def load(self, page, key):
        """Returns how many records were read, or None if the load failed."""
        self.backend.reset_mock()
        frame = self.stage.transfer(Frame("", 2, to_load=(Transfer(StateKind.PAGED, page, key),)))
        return None if frame.not_loaded else self.backend.write_page.call_count

    def page(self, page):
        return [state[page, 0] for state in self.kv.states.values()]


@pytest.fixture
def device(tmp_path):
    return Device(tmp_path)


def test_only_the_layers_that_lack_a_page_read_it(device):
    device.kv.contents.keep_only(0b101)
    device.kv.states[1][:] = 0
    assert [device.load(0, ONE), device.load(0, ONE)] == [1, 0]
    assert device.page(0) == [10, 11, 12]


def test_a_page_that_holds_another_key_is_read_whole(device):
    assert (device.load(0, TWO), device.page(0)) == (3, [20, 21, 22])
    assert (device.load(0, ONE), device.page(0)) == (3, [10, 11, 12])


def test_a_page_that_a_failed_load_has_half_written_is_forgotten(device):
    device.kv.states[2] = np.zeros((4, 9), np.uint8)
    assert device.load(0, TWO) is None
    assert read_listing(device.kv.contents.listing()) == {1: TWO}


def test_a_loaded_page_is_copied_to_its_new_heirs_only_later(device):
    device.load(0, ONE)
    _, loaded, delay = device.writer.replicate.call_args.args
    assert (list(loaded.values()), delay) == ([0b111], LOADED_SECONDS)


def test_a_malformed_listing_counts_as_empty(device):
    assert read_listing(device.kv.contents.listing()[:-1]) == {}
