"""Offloaded shards, on parts that are stored and mapped as a daemon's are."""

import gc
import itertools
import os
import re
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch

from cluster.models.store import PartStore
from engines.backends.core.ops import instruction_sets
from engines.backends.devices import accelerator_names, open_backend, restoring_thread_count
from engines.formats import paging
from engines.interface import shard_parts
from engines.offload.cache import ExpertCache
from engines.precision import Precision
from tests.engines.hf.support import BACKEND, HfModel, random_tokens, save_random, tiny_config
from tests.support.families import family_model
from tests.support.shards import Model, Ring, load_shard, oracle_backend, span

TOKENS = random_tokens(40)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_core = pytest.mark.skipif(not instruction_sets(), reason="needs the C core")


class Stored:
    def __init__(self, model, folder):
        self.engine = model.engine
        self.precision = model.precision
        self.folder = folder
        self.store = PartStore(folder)
        for part in shard_parts(range(self.engine.layers)):
            self.store.write(part, self.engine.convert(part, self.precision))

    def footprint(self, backend):
        return self.engine.footprint(self.precision, 128, backend.name)

    def experts(self, backend):
        """The bytes of one layer's experts."""
        return max(layer.experts for layer in self.footprint(backend).layers)

    def ring(self, backend, *caches, cuts=()):
        ranges = [range(*ends) for ends in itertools.pairwise([0, *cuts, self.engine.layers])]
        return Ring(
            load_shard(self.engine, layers, self.store.read, self.precision, 8, backend, cache)
            for layers, cache in itertools.zip_longest(ranges, caches)
        )

    def forget(self):
        """Takes its files out of the page cache, but for the pages that are mapped."""
        for path in self.folder.iterdir():
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def mapped_bytes(self):
        pattern = rf"{re.escape(str(self.folder))}/layer.*\n(?:.*\n)*?Rss: +(\d+)"
        return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def answer(ring, after_each=lambda: None):
    """A prompt in one chunk, and then a token at a time."""
    logits = [ring.run(TOKENS[:24], span(0, 24, wanted=1, prompt=24))]
    for at in range(24, len(TOKENS)):
        after_each()
        logits.append(ring.run(TOKENS[at : at + 1], span(at, 1, prompt=24)))
    return torch.cat(logits)


@pytest.fixture(autouse=True)
def one_thread():
    with restoring_thread_count():
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its layer 1 has no experts."""
    return family_model(
        tmp_path_factory.mktemp("mixed"), "qwen3_moe mixed", num_experts_per_tok=2, intermediate_size=32
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its experts are 24 pages each, and a layer's are several huge pages."""
    folder = tmp_path_factory.mktemp("large")
    family_model(folder / "model", "mixtral", num_local_experts=64, intermediate_size=128)
    return Stored(Model(folder / "model", Precision.F32), folder / "parts")


@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q4])
@pytest.mark.parametrize("kernels", [*instruction_sets(), "torch"])
def test_any_cache_gives_the_resident_bits(mixed, tmp_path, kernels, precision):
    stored = Stored(Model(mixed, precision), tmp_path)
    backend = open_backend("cpu", 1, kernels)
    footprint = stored.footprint(backend)
    expected = answer(stored.ring(backend))
    for budget in (footprint.least_cache, footprint.least_cache + stored.experts(backend)):
        cache = ExpertCache(budget)
        assert torch.equal(answer(stored.ring(backend, cache)), expected)
        assert cache.misses > 3 * 9 and cache.hits and 0 < cache.used <= budget


def test_each_stage_of_a_ring_has_its_own_cache(mixed, tmp_path):
    stored = Stored(Model(mixed, Precision.Q8), tmp_path)
    caches = [ExpertCache(stored.footprint(BACKEND).least_cache) for _ in range(3)]
    assert torch.equal(answer(stored.ring(BACKEND, *caches, cuts=(1, 2))), answer(stored.ring(BACKEND)))
    assert [bool(cache.misses) for cache in caches] == [True, False, True]


def test_parts_that_no_file_backs_keep_their_contents(mixed):
    model = Model(mixed, Precision.F32)
    expected = answer(model.ring(BACKEND))
    cache = ExpertCache(model.engine.footprint(Precision.F32, 1, BACKEND.name).least_cache)
    assert torch.equal(
        answer(Ring([load_shard(model.engine, range(4), model.part, Precision.F32, 8, BACKEND, cache)])),
        expected,
    )


@pytest.mark.parametrize("backend", [BACKEND, oracle_backend()], ids=["core", "torch"])
@pytest.mark.parametrize("family", ["switch_transformers", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_the_transformers_engine_gives_the_resident_bits(tmp_path, family, backend):
    folder = save_random(tiny_config(family, moe_intermediate_size=128), tmp_path / "model")
    stored = Stored(HfModel(folder, Precision.Q8), tmp_path / "parts")
    footprint = stored.footprint(backend)
    assert 0 < stored.experts(backend) < max(layer.weights for layer in footprint.layers)
    cache = ExpertCache(footprint.least_cache)
    assert torch.equal(answer(stored.ring(backend, cache)), answer(stored.ring(backend)))
    assert cache.misses >= 4 and 0 < cache.used <= cache.budget


@on_linux
@needs_core
@pytest.mark.parametrize("cold", [False, True], ids=["page cache", "disk"])
@pytest.mark.parametrize("experts", [4, 100])
def test_the_system_counts_no_more_memory_than_the_budget(large, cold, experts):
    """With four, the prompt chooses many times more experts than fit."""
    footprint = large.footprint(BACKEND)
    expected = answer(large.ring(BACKEND))
    cache = ExpertCache(experts * large.experts(BACKEND) // 64)
    dense = sum(layer.weights - layer.experts for layer in footprint.layers)
    edges = (2 * experts + 4 * 3) * paging.PAGE  # a matrix's first and last pages are partly another's

    def check():
        assert cache.budget // 4 < large.mapped_bytes() <= dense + cache.budget + edges
        if cold:
            large.forget()

    assert torch.equal(answer(large.ring(BACKEND, cache), check), expected)


@on_linux
def test_a_device_keeps_none_of_the_file_in_memory(large):
    backend = oracle_backend()
    ring = large.ring(backend, ExpertCache(large.experts(backend)))
    answer(ring)
    assert large.mapped_bytes() < large.experts(backend) // 8


@on_linux
def test_checking_a_part_leaves_none_of_it_in_memory(large):
    part = PartStore(large.folder).read("layer-1")
    assert large.mapped_bytes() < part["gate_up.0"].nbytes // 8


@needs_core
def test_asking_the_next_router_early_raises_the_hit_rate(large, monkeypatch):
    def hit_rate(on_disk):
        monkeypatch.setattr(paging.Extent, "on_disk", lambda _: on_disk)
        cache = ExpertCache(large.experts(BACKEND) // 2)
        monkeypatch.setattr(cache, "_readers", PunctualReaders())
        answer(large.ring(BACKEND, cache))
        return cache.hits / (cache.hits + cache.misses)

    assert hit_rate(on_disk=True) > hit_rate(on_disk=False)


class PunctualReaders:
    """Readers that are never late."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def test_it_works_where_the_system_takes_no_advice(mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_ADVICE", {})
    monkeypatch.setattr(paging.Extent, "on_disk", lambda _: True)
    stored = Stored(Model(mixed, Precision.Q8), tmp_path)
    cache = ExpertCache(stored.footprint(BACKEND).least_cache)
    assert torch.equal(answer(stored.ring(BACKEND, cache)), answer(stored.ring(BACKEND)))


@pytest.mark.parametrize("kind", [Model, HfModel])
def test_a_dropped_shard_frees_its_experts_though_its_cache_lives_on(mixed, tmp_path, kind):
    stored = Stored(kind(mixed, Precision.Q8), tmp_path)
    cache = ExpertCache(stored.footprint(BACKEND).least_cache)
    gc.disable()
    try:
        answer(stored.ring(BACKEND, cache))
        assert cache._experts and not any(expert() for expert in cache._experts)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [Model, HfModel])
def test_a_stack_of_experts_is_converted_one_at_a_time(mixed, kind):
    model = kind(mixed, Precision.Q8)
    stacks = {n: t for n, t in model.engine.convert("layer-0", Precision.Q8).items() if "gate_up" in n}
    ((name, stack),) = stacks.items()
    pieces = [piece.flatten() for piece in stack.pieces]
    assert max(map(len, pieces)) <= stack.nbytes // 9
    assert torch.equal(torch.cat(pieces), model.part("layer-0")[name].flatten())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [Precision.BF16, Precision.Q8, Precision.Q4])
def test_a_gpu_gives_the_resident_logits_through_its_cache(mixed, tmp_path, precision):
    stored = Stored(Model(mixed, precision), tmp_path)
    backend = open_backend(accelerator_names()[0], 1)
    cache = ExpertCache(stored.footprint(backend).least_cache)
    torch.testing.assert_close(answer(stored.ring(backend, cache)), answer(stored.ring(backend)))
    assert cache.misses > 3 * 9 and cache.used <= cache.budget
