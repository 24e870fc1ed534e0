"""How many requests a model takes, and what a node holds meanwhile."""

import asyncio
import contextlib
import io
import itertools
import random
import threading
import tracemalloc

import pytest
from transformers import Qwen3MoeConfig

from cluster.adapters.store import AdapterStore
from cluster.models import ranges, spools
from cluster.models.folder import Folder
from cluster.models.ranges import TensorGroup, TensorGroups
from cluster.models.repository import ModelRepository
from cluster.models.retries import Transient
from engines.formats.checkpoint import Safetensors
from engines.formats.gguf.header import read_header
from engines.interface import shard_parts
from tests.support import shapes
from tests.support.adapters import random_adapter
from tests.support.hub import REPO
from tests.support.models import random_model, save, tiny_config
from tests.support.parts import assert_right, weights
from tests.support.records import describe
from tests.support.waiting import until
from topology.settling import settle


def write_70b(folder, kind, divisor=1):
    """Returns the checkpoint's tensors."""
    config = shapes.config_70b(divisor)
    if kind == "safetensors":
        return Safetensors(
            Folder(shapes.sparse_safetensors(folder, config, shapes.SHARD_BYTES // divisor**2))
        ).entries
    return read_header(Folder(shapes.sparse_gguf(folder, config, kind), lambda name: True)).tensors


def planned_ranges(files, entries):
    groups = TensorGroups(files)
    return [
        span for group in {groups.at(e.file, e.offset) for e in entries.values()} for span in group.ranges
    ]


@pytest.mark.parametrize(
    ("kind", "gigabytes"), [("safetensors", 141), ("BF16", 141), ("Q8_0", 75), ("Q4_K", 40)]
)
def test_a_70b_takes_under_a_thousand_requests(hub, tmp_path, kind, gigabytes):
    hub.folder = tmp_path / "repo"
    entries = write_70b(hub.folder, kind)
    repository = ModelRepository(tmp_path)
    planned = planned_ranges(repository.files(describe(repository, REPO)), entries)
    assert sum(map(len, planned)) == sum(entry.length for entry in entries.values())
    assert round(sum(map(len, planned)) / 1e9) == gigabytes
    assert hub.requests + len(planned) < 1000


@pytest.mark.parametrize("kind", ["safetensors", "BF16"])
def test_a_narrow_70b_really_takes_the_planned_requests(hub, tmp_path, monkeypatch, kind):
    divisor = 64
    monkeypatch.setattr(ranges, "MAX_RANGE_BYTES", ranges.MAX_RANGE_BYTES // divisor**2)
    monkeypatch.setattr(ranges, "MIN_SPLIT_BYTES", ranges.MIN_SPLIT_BYTES // divisor**2)
    monkeypatch.setattr(spools, "MEMORY_BYTES", spools.MEMORY_BYTES // divisor**2)
    monkeypatch.setattr("engines.conversion.convert.READ_WEIGHTS", 4096)
    hub.folder = tmp_path / "repo"
    entries = write_70b(hub.folder, kind, divisor)
    shapes.fill(hub.folder, entries)
    repository = ModelRepository(tmp_path)
    model = settle([], describe(repository, f"{REPO}:q4"))
    planned = planned_ranges(repository.files(model), entries)
    to_describe = hub.requests
    hub.sent.clear()
    asyncio.run(repository.fetch(model, shard_parts(range(80)), lambda done: None))
    assert repository.weights(model).stock() == tuple(range(80))
    assert sorted((start, length) for _, _, start, length in hub.sent) == sorted(
        (r.start, len(r)) for r in planned
    )
    assert hub.requests == to_describe + len(planned) < 1000


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "MAX_RANGE_BYTES", 20_001)
    monkeypatch.setattr(spools, "WRITE_BYTES", 999)
    monkeypatch.setattr(spools, "MEMORY_BYTES", 0)


def layer_bytes(folder, layer):
    entries = Safetensors(Folder(folder)).entries
    return sum(entry.length for name, entry in entries.items() if name.startswith(f"model.layers.{layer}."))


def test_a_layer_of_experts_is_one_request_and_no_other_layer_is_touched(hub, tmp_path):
    config = tiny_config(Qwen3MoeConfig, num_hidden_layers=12, num_experts=12, moe_intermediate_size=32)
    hub.folder = save(random_model(config), tmp_path / "repo")
    source = weights(tmp_path, REPO)
    hub.sent.clear()
    assert_right(source.read("layer-1"), hub.folder)
    assert [length for *_, length in hub.sent] == [layer_bytes(hub.folder, 1)]


def test_a_layers_ranges_come_four_at_once(hub, tiny, tmp_path, small_ranges):
    source = weights(tmp_path, REPO)
    hub.sent.clear()
    together = threading.Barrier(ranges.CONNECTIONS)
    turns = iter(range(ranges.CONNECTIONS))

    def meet(name, start):
        if next(turns, None) is not None:
            together.wait(20)

    hub.fault = meet
    assert_right(source.read("layer-1"), tiny)
    assert not together.broken and hub.weight_bytes() == layer_bytes(tiny, 1)
    assert not [path for path in tmp_path.rglob("kept/*") if len(path.name) != 32]


def test_the_next_part_downloads_while_one_is_under_way(hub, tmp_path):
    repository = ModelRepository(tmp_path)
    model = settle([], describe(repository, f"{REPO}:q4"))
    together = threading.Barrier(2)

    def meet(name, start):
        together.wait(20)

    hub.fault = meet
    counts = []
    asyncio.run(repository.fetch(model, ["layer-1", "layer-2"], counts.append))
    assert not together.broken and counts == [1, 2] and repository.weights(model).stock() == (1, 2)


def test_without_room_for_a_spool_each_tensor_is_asked_for(hub, tiny, tmp_path, small_ranges, monkeypatch):
    monkeypatch.setattr(spools, "free_bytes", lambda folder: 1000)
    source = weights(tmp_path, REPO)
    hub.sent.clear()
    assert_right(source.read("layer-1"), tiny)
    assert len(hub.sent) == 9 and hub.weight_bytes() == layer_bytes(tiny, 1)


def test_an_adapter_takes_a_request_for_each_layer(hub, tiny, tmp_path):
    hub.folder = random_adapter(tiny, tmp_path / "adapter")
    repository = ModelRepository(tmp_path)
    AdapterStore(tmp_path, repository, None).describe("poet", REPO, describe(repository, str(tiny)))
    assert len([start for _, _, start, _ in hub.sent if start > 8]) == 4


def test_a_peers_small_reads_share_a_request_until_it_goes_quiet(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(spools, "PEER_IDLE_SECONDS", 1)
    repository = ModelRepository(tmp_path)
    files = repository.files(describe(repository, REPO))
    data = (tiny / "model.safetensors").read_bytes()
    start = Safetensors(Folder(tiny)).entries["model.layers.1.mlp.up_proj.weight"].offset
    hub.sent.clear()
    for offset in range(start, start + 30_000, 1000):
        assert files.read_for_peer("model.safetensors", offset, 1000, False) == data[offset : offset + 1000]
    assert [length for *_, length in hub.sent] == [layer_bytes(tiny, 1)]
    files.read_for_peer("model.safetensors", start, 1000, False)  # as if it had found them damaged
    assert hub.sent[1][2:] == (start, 1000)
    asyncio.run(until(lambda: not files._hub._peer_spools._spools))


def test_a_spool_on_disk_holds_a_few_megabytes_of_memory(tmp_path):
    size = 128 << 20
    chunk = bytes(1 << 16)
    group = TensorGroup("file", tuple(range(at, at + size // 8) for at in range(0, size, size // 8)), True)
    maker = spools.SpoolMaker(
        None, lambda name, start, end: (chunk for _ in range(start, end, len(chunk))), tmp_path
    )
    tracemalloc.start()
    try:
        with contextlib.closing(maker.make(group, 0, 1, ())) as spool:
            assert all(spool.read(span.stop - 9, 9) == bytes(9) for span in reversed(group.ranges))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(20))
def test_a_spool_gives_the_files_bytes_in_any_order_through_failures(seed, monkeypatch):
    monkeypatch.setattr(spools, "WRITE_BYTES", 17)
    rng = random.Random(seed)
    data = rng.randbytes(3000)
    cuts = sorted(rng.sample(range(len(data)), 12))
    spans = [range(start, end) for start, end in itertools.pairwise(cuts) if rng.random() < 0.8]
    failures = set(rng.sample(range(len(data)), 10))

    def stream(name, start, end):
        for offset in range(start, end):
            if offset in failures:
                failures.remove(offset)
                raise Transient("lost")
            yield data[offset : offset + 1]

    def read(offset, length):
        while True:
            with contextlib.suppress(Transient):
                return spool.read(offset, length)

    held = {offset for span in spans for offset in span}
    with contextlib.closing(
        spools.Spool(TensorGroup("file", tuple(spans), True), stream, io.BytesIO())
    ) as spool:
        for _ in range(50):
            offset, length = rng.randrange(len(data)), rng.randrange(1, 500)
            expected = (
                data[offset : offset + length] if held.issuperset(range(offset, offset + length)) else None
            )
            assert read(offset, length) == expected
