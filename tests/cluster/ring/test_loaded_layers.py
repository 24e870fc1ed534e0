"""What a node loads, keeps and frees as plans come and go, with an engine that only notes its calls."""

import asyncio
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cluster.ring.faults import OutOfMemory
from cluster.ring.loaded_layers import LoadedLayers
from tests.support.rings import fake_worker
from tests.support.states import model
from topology.state import Plan, StagePlan


class Memory:
    def __init__(self, name):
        self.name = name


class Device:
    """It stands for the repository, the weights and the engine."""

    precision = "q4"

    def __init__(self, worker):
        self.worker, self.engine = worker, self
        self.layers = LoadedLayers({"cpu": worker})
        self.alive, self.made, self.threads = weakref.WeakSet(), [], set()
        self.most_alive, self.room = 0, 99

    async def run(self, function, *arguments):
        return function(*arguments)

    async def fetch(self, model, parts, on_fetched, weights):
        pass

    def read(self, name):
        pass

    def fallbacks(self, *_):
        return {}

    def load_part(self, name, *_):
        self.threads.add(threading.current_thread().name)
        if len(self.alive) == self.room:
            raise MemoryError
        self.alive.add(memory := Memory(name))
        self.made.append(name)
        self.most_alive = max(self.most_alive, len(self.alive))
        return memory

    def new_state(self, layer, *_):
        self.threads.add(threading.current_thread().name)
        return object()

    def shard(self, layers, parts, states, *_):
        return SimpleNamespace(parts=sorted(parts), states=sorted(states))

    async def deploy(self, id, start, end, pages=8, expert_cache=0, **changes):
        stage = StagePlan("a", "1", "cpu", start, end, 100, expert_cache)
        plan = Plan(id, replace(model(), **changes), (stage,), pages, 128, "", "")
        self.made = []
        loaded = self.layers.arrange(plan, 0).shard
        self.last = await loaded.load(self, self)
        return loaded.kv


@pytest.fixture
def device():
    with fake_worker() as worker:
        yield Device(worker)


async def test_only_layers_that_moved_are_loaded_and_those_that_left_go_first(device):
    first = await device.deploy("first", 2, 6)
    second = await device.deploy("second", 4, 8)
    assert device.made == ["layer-6", "layer-7"] and device.most_alive == 4
    assert device.last.parts == [f"layer-{i}" for i in range(4, 8)] and device.last.states == [4, 5, 6, 7]
    assert second is not first and device.threads == {"compute-cpu"}


async def test_a_plan_that_moves_nothing_keeps_the_kv_unless_the_pool_changes_size(device):
    first = await device.deploy("first", 0, 3)
    states = dict(first.states)
    assert await device.deploy("second", 0, 3) is first and first.states == states and not device.made
    assert await device.deploy("third", 0, 3, pages=9) is not first and not device.made


async def test_layers_that_stay_keep_their_kv_and_the_record_of_it(device):
    first = await device.deploy("first", 2, 6)
    states = dict(first.states)
    first.contents.note(3, b"key", 0b111100)
    second = await device.deploy("second", 4, 8)
    assert [layer for layer, state in second.states.items() if state is states.get(layer)] == [4, 5]
    assert second.contents.layers_with(3, b"key") == 0b110000
    third = await device.deploy("third", 2, 6)
    assert third.contents.layers_with(3, b"key") == 0b110000


@pytest.mark.parametrize("change", [{"pages": 9}, {"revision": "newer"}])
async def test_layers_that_stay_keep_no_kv_of_another_kind(device, change):
    first = await device.deploy("first", 2, 6)
    state = first.states[4]
    first.contents.note(3, b"key", 0b111100)
    second = await device.deploy("second", 4, 8, **change)
    assert second.states[4] is not state and not second.contents.listing()


@pytest.mark.parametrize("change", [{"revision": "newer"}, {"precision": "f32"}, {"expert_cache": 50}])
async def test_other_weights_share_nothing(device, change):
    await device.deploy("first", 0, 2)
    await device.deploy("second", 0, 2, **change)
    assert device.made == ["head", "layer-0", "layer-1"] and device.most_alive == 3


async def test_offloaded_layers_are_kept_only_all_together(device):
    await device.deploy("first", 1, 3, expert_cache=50)
    await device.deploy("second", 1, 3, expert_cache=50)
    assert not device.made
    await device.deploy("third", 2, 3, expert_cache=50)
    assert device.made == ["layer-2"]


async def test_freeing_a_plan_spares_what_its_successor_took(device):
    await device.deploy("first", 1, 3)
    await device.deploy("second", 1, 3)
    device.layers.free("first")
    assert await device.worker.thread.run(lambda: len(device.alive)) == 2
    device.layers.free("second")
    assert await device.worker.thread.run(lambda: len(device.alive)) == device.layers.memory("cpu") == 0


async def test_a_load_that_exhausts_the_device_says_so(device):
    device.room = 2
    with pytest.raises(OutOfMemory, match="cpu ran out of memory"):
        await device.deploy("first", 0, 4)


async def test_a_fault_that_is_still_held_keeps_no_memory(device, monkeypatch):
    def exhausted(layers, parts, states, *_):
        raise MemoryError

    monkeypatch.setattr(device, "new_state", device.load_part)
    monkeypatch.setattr(device, "shard", exhausted)
    with pytest.raises(OutOfMemory) as held:
        await device.deploy("first", 1, 3)
    assert len(device.alive) == 4
    device.layers.free("first")
    assert await device.worker.thread.run(lambda: len(device.alive)) == 0 and held.value


async def test_a_cancelled_load_stops_after_the_part_that_it_is_in(device, monkeypatch):
    def slow(name, *rest, load=device.load_part):
        begun.set()
        may_end.wait()
        return load(name, *rest)

    begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(device, "load_part", slow)
    loading = asyncio.create_task(device.deploy("first", 1, 9))
    await asyncio.to_thread(begun.wait)
    loading.cancel()
    await asyncio.wait([loading])
    device.layers.free("first")
    may_end.set()
    assert await device.worker.thread.run(lambda: len(device.alive)) == 0 and device.made == ["layer-1"]
