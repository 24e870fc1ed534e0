"""The cache's bookkeeping, on experts that hold nothing."""

import threading
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.offload.cache import PREFETCH_TURNS, ExpertCache
from engines.offload.history import Successors


class Fake:
    """It counts itself in `memory` from its pin to its close."""

    scratch = 0

    def __init__(self, memory, size=1, cold=False):
        self.memory = memory
        self.size = size
        self.cold = cold
        self.reading = lambda: None
        self.whole = False

    def on_disk(self):
        return self.cold

    def pin(self):
        assert self not in self.memory.held
        self.memory.held.add(self)
        self.whole = not self.cold
        assert sum(each.size for each in self.memory.held) + self.scratch <= self.memory.cache.budget

    def read(self):
        self.reading()
        self.whole = self in self.memory.held

    def open(self):
        assert self.whole
        return self

    def close(self):
        self.whole = False
        self.memory.held.remove(self)


class Memory:
    def __init__(self, budget, sizes, experts, cold=False):
        self.cache = ExpertCache(budget)
        self.held = set()
        self.layers = [[Fake(self, size, cold) for _ in range(experts)] for size in sizes]
        for layer in self.layers:
            self.cache.add_layer(layer)

    def turn(self, layer, chosen, prefetched=(), together=True):
        self.cache.begin(layer, np.array([chosen]))
        if prefetched:
            self.cache.prefetch((layer + 1) % len(self.layers), prefetched)
        if together and self.cache.take_all():
            assert all(self.layers[layer][expert].whole for expert in chosen)
        else:
            for expert in sorted(chosen):
                assert self.cache.take(layer, expert) is self.layers[layer][expert]


SOME = st.lists(st.integers(0, 7), unique=True)


@given(
    st.lists(st.integers(1, 5), min_size=3, max_size=3),
    st.integers(0, 60),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 2), SOME.filter(bool), SOME, st.booleans()), max_size=30),
)
def test_it_never_passes_its_budget_and_every_chosen_expert_is_there_when_it_runs(sizes, spare, cold, turns):
    memory = Memory(max(sizes) + spare, sizes, 8, cold)
    for turn in turns:
        memory.turn(*turn)
        assert memory.cache.used == sum(each.size for each in memory.held)
    assert memory.cache.hits + memory.cache.misses == sum(len(chosen) for _, chosen, *_ in turns)


def test_a_chunk_that_chooses_more_than_fit_reads_each_expert_once():
    memory = Memory(3, [1], 8, cold=True)
    reads = []
    for number, expert in enumerate(memory.layers[0]):
        expert.reading = lambda number=number: reads.append(number)
    memory.turn(0, list(range(8)))
    assert sorted(reads) == list(range(8)) and (memory.cache.hits, memory.cache.misses) == (0, 8)


def test_what_opening_an_expert_takes_comes_out_of_the_budget(monkeypatch):
    monkeypatch.setattr(Fake, "scratch", 2)
    memory = Memory(5, [1], 8)
    memory.turn(0, list(range(8)))
    assert memory.cache.used == 3
    with pytest.raises(ValueError, match="no room for one expert"):
        Memory(2, [1], 8)


@pytest.mark.parametrize("budget", [20, 50, 80])
def test_it_beats_lru_when_some_experts_are_favourites_for_a_while(budget):
    random = np.random.default_rng(0)
    memory = Memory(budget, [1] * 8, 16)
    lru = OrderedDict()
    lru_hits = 0
    for token in range(200):
        if token % 50 == 0:
            chances = random.dirichlet(np.ones(16), size=8)
        for layer in range(8):
            chosen = random.choice(16, 4, replace=False, p=chances[layer]).tolist()
            memory.turn(layer, chosen)
            lru_hits += sum((layer, expert) in lru for expert in chosen)
            for expert in chosen:
                lru[layer, expert] = lru.pop((layer, expert), None)
            while len(lru) > budget:
                lru.popitem(last=False)
    assert memory.cache.hits > lru_hits and memory.cache.hits > 0.2 * 200 * 32


def test_an_encoders_experts_give_way_to_those_of_the_answer():
    memory = Memory(4, [1, 1], 4)
    memory.turn(0, [0, 1, 2, 3])
    for token in range(40):
        memory.turn(1, [token % 4])
    assert memory.held == set(memory.layers[1])


def test_a_prefetched_expert_is_read_on_another_thread_while_the_layer_computes():
    memory = Memory(4, [1, 1], 4, cold=True)
    started = threading.Event()
    computed = threading.Event()
    memory.layers[1][2].reading = lambda: (started.set(), computed.wait(60))
    memory.turn(0, [0], prefetched=[2])
    assert started.wait(60) and not memory.layers[1][2].whole
    computed.set()
    memory.cache._reads[4 + 2].result()
    memory.turn(1, [2])
    assert (memory.cache.hits, memory.cache.misses) == (1, 1)


def test_prefetching_stops_while_no_read_needs_the_disk():
    memory = Memory(1, [1], 2)
    for turn in range(PREFETCH_TURNS):
        memory.turn(0, [turn % 2])
    assert not memory.cache.prefetching
    memory.layers[0][0].cold = True
    memory.turn(0, [0])
    assert memory.cache.prefetching


@pytest.mark.parametrize("together", [False, True])
def test_a_failed_read_fails_its_turn_and_is_tried_again(together):
    def fail():
        raise OSError("the disk has gone")

    memory = Memory(2, [1], 4, cold=True)
    memory.layers[0][1].reading = fail
    with pytest.raises(OSError, match="has gone"):
        memory.turn(0, [0, 1], together=together)
    assert memory.layers[0][1] not in memory.held
    memory.layers[0][1].reading = lambda: None
    memory.turn(0, [0, 1], together=together)
    assert memory.cache.used == 2


def test_successors_are_predicted_once_they_have_been_seen_to_follow():
    successors = Successors(4, 4)
    assert successors.predict(np.array([[1]])) == []
    for other in range(4):
        successors.observe(np.array([[1], [2]]), np.array([[3], [other]]))
    assert (successors.predict(np.array([[1]])), successors.predict(np.array([[2]]))) == ([3], [])
