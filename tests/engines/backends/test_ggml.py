"""What is particular to ggml. The conformance suite has its arithmetic."""

import gc
import importlib
import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch

from engines.backends.ggml import attention, library, programs
from engines.backends.ggml.backend import GgmlBackend
from engines.backends.ggml.device import GgmlDevice
from engines.backends.ggml.kv import KvAccess
from engines.batch import Batch
from engines.errors import DeviceError
from engines.formats.pieces import whole
from engines.interface import HEAD_PART, LAID_OUT
from engines.offload.cache import ExpertCache
from engines.precision import AS_STORED, GgufType, Precision
from engines.select import open_model
from tests.engines.backends.test_conformance_attention import CACHES, HEADS, attended
from tests.support.conformance import assert_conforms, assert_rows_close, get, noise, put, random_matrix
from tests.support.families import family_model
from tests.support.ggml_rows import write_random_gguf
from tests.support.shards import Folder, Model, convert_whole, core_backend, load_shard, span

pytestmark = pytest.mark.skipif(not library.is_installed(), reason="the extra `ggml` is not installed")

FLASH_ATTENTION = ("flash_attn_ext", "flash_attn_ext_rows")


@pytest.fixture
def ggml():
    backend = GgmlBackend("cpu", 1)
    yield backend
    backend.release_memory()


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of some of ggml's functions."""
    counts = Counter()

    def count(name, function):
        monkeypatch.setattr(library.library(), name, lambda *given: counts.update([name]) or function(*given))

    for name in ("sched_graph_compute", "sched_alloc_graph", "tensor_set", "tensor_get", "buffer_free"):
        count(f"backend_{name}", getattr(library.library(), f"backend_{name}"))
    return counts


@pytest.fixture(params=list(KvAccess), ids=lambda access: access.name)
def access(request, monkeypatch):
    """Makes the CPU refuse what Vulkan does, or all flash attention, which it marks with a flag that ggml lacks."""
    for name in {KvAccess.ROW_LISTS: (), KvAccess.GATHERED: FLASH_ATTENTION[1:]}.get(
        request.param, FLASH_ATTENTION
    ):
        make = getattr(library.library(), name)

        def noted(*arguments, make=make):
            tensor = make(*arguments)
            library.fields(tensor).flags |= 1 << 20
            return tensor

        monkeypatch.setattr(library.library(), name, noted)
    monkeypatch.setattr(GgmlDevice, "supports", lambda _, tensor: not library.fields(tensor).flags >> 20)
    return request.param


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", ["grouped", "odd dim", "dim 80", "window and cap", "latent"])
def test_each_way_to_read_the_pages(ggml, access, kind, cache):
    exact, q8 = CACHES[cache]
    if kind == "grouped":
        assert ggml.ops.new_cache(HEADS[kind], 1, exact, q8).access is access
    assert_conforms(ggml, attended, HEADS[kind], q8, True, exact=exact)


def test_sequences_whose_copies_would_be_too_large_take_several_launches(ggml, access, monkeypatch):
    def decoded(ops, exact):
        heads = HEADS["grouped"]
        cache = ops.new_cache(heads, 5, exact)
        results = []
        for position, count in [(0, 7), (7, 1)]:
            batch = Batch(tuple(span(position, count, [4 - slot], slot=slot) for slot in range(5)))
            qkv = put(ops, noise(batch.rows, heads.qkv_width, seed=position), exact)
            results.append(get(ops, ops.attention(heads, batch)(qkv, cache)))
        return results

    monkeypatch.setattr(attention, "GATHER_TOKENS", 2 * attention.SHORT_CONTEXT)
    assert_conforms(ggml, decoded, exact=False)


def read_latents(ops, exact, unread, q8):
    heads = replace(HEADS["latent"], unread=unread)
    return [
        each.unflatten(1, (-1, heads.dim))[..., unread:].flatten(1)
        for each in attended(ops, exact, heads, q8)
    ]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("unread", [64, 8])
def test_latent_attention_leaves_out_the_rotated_part_of_its_values(ggml, access, unread, cache):
    exact, q8 = CACHES[cache]
    assert_conforms(ggml, read_latents, unread, q8, exact=exact)


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_a_decode_step_reuses_its_graph_with_one_submission_and_three_copies(tmp_path, ggml, calls, family):
    ring = Model(family_model(tmp_path, family), Precision.Q8).ring(ggml)
    ring.run([1] * 5, span(0, 5, wanted=1))
    ring.run([2], span(5, 1))
    calls.clear()
    for position in range(6, 46):
        ring.run([position], span(position, 1))
    assert calls == {"backend_sched_graph_compute": 40, "backend_tensor_set": 40, "backend_tensor_get": 80}


def test_logits_that_were_computed_ahead_are_given_only_for_their_own_frame(tiny, ggml):
    model = Model(tiny, Precision.F32)
    results = []
    for backend in (ggml, core_backend()):
        [shard] = model.ring(backend)
        first = shard.forward([1, 2, 3], Batch((span(0, 3),)))
        second = shard.forward([4, 5], Batch((span(3, 2),)))
        results.append(
            [torch.from_numpy(shard.logits(each)) for each in (first, second.take([1]), second, second)]
        )
    assert_rows_close(*results, 1e-4)


def test_many_small_graphs_are_kept_and_two_large(ggml, calls, monkeypatch):
    monkeypatch.setattr(programs, "KEPT_BYTES", 1 << 20)

    def built_for(*row_counts):
        calls.clear()
        for rows in row_counts:
            x = noise(rows, 8)
            assert get(ggml.ops, ggml.ops.scale(put(ggml.ops, x), 2)).equal(2 * x)
        return calls["backend_sched_alloc_graph"]

    small = range(1, 60)
    assert built_for(*small, *small) == len(small)
    assert built_for(50_000, 60_000, 50_000, 70_000, 50_000, *small) == 3
    assert built_for(60_000) == 1


def test_offloaded_experts_cut_a_frame_into_graphs_that_are_all_reused(tmp_path, ggml, calls):
    model = Model(family_model(tmp_path, "mixtral", num_hidden_layers=12), Precision.Q8)
    ring = model.ring(ggml, expert_cache=ExpertCache(1 << 22))
    for position in range(6):
        calls.clear()
        ring.run([position], span(position, 1))
    assert calls["backend_sched_graph_compute"] > 12
    assert not calls["backend_sched_alloc_graph"]


def test_weights_that_are_dropped_stay_until_their_product_has_run(ggml, calls):
    matrix = random_matrix(Precision.F32, 40, 64)
    x = noise(3, 64)
    linear = ggml.ops.linear(matrix)
    calls.clear()
    y = linear(put(ggml.ops, x))
    del linear
    gc.collect()
    assert not calls
    assert_rows_close([get(ggml.ops, y)], [x @ matrix.rows(torch.arange(40)).T], 1e-5)
    assert calls["backend_buffer_free"] == 1


def test_values_outlive_the_graph_that_made_them(ggml):
    ops = ggml.ops
    x = noise(3, 8)
    given = put(ops, x)
    doubled = ops.add(given, given)
    for _ in range(3):
        get(ops, ops.scale(put(ops, -x), 3))
    ggml.release_memory()
    assert get(ops, ops.add(doubled, given)).equal(2 * x + x)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ops, x: ops.take_rows(x, [3]),
        lambda ops, x: ops.take_rows(x, [-1]),
        lambda ops, x: ops.add(x, put(ops, noise(3, 5))),
        lambda ops, x: ops.concat_rows([x, put(ops, noise(3, 5))]),
        lambda ops, x: ops.linear(random_matrix(Precision.F32, 40, 64))(x),
    ],
)
def test_a_shape_that_would_abort_ggml_is_an_error_and_the_next_frame_runs(ggml, mistake):
    ops = ggml.ops
    with pytest.raises(ValueError, match=r"expected|can't join"):
        get(ops, mistake(ops, put(ops, noise(3, 8))))
    assert get(ops, ops.scale(put(ops, noise(3, 8)), 2)).equal(2 * noise(3, 8))


def test_a_failed_allocation_is_out_of_memory(ggml):
    with pytest.raises(MemoryError) as caught:
        ggml.ops.new_cache(HEADS["latent"], 1 << 40, exact=True)
    assert ggml.is_out_of_memory(caught.value)


def test_an_untested_build_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.import_module(library.PACKAGE), "__version__", "0.3.39")
    with pytest.raises(DeviceError, match=r"is 0\.3\.39, and only 0\.3\.38 has been tested"):
        library.library.__wrapped__()


@pytest.fixture(scope="module")
def mixed_gguf(tmp_path_factory):
    """A mixture whose tensors have many types, and rows that don't fill their last panel."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    folder = family_model(tmp_path_factory.mktemp("model"), "mixtral", **shape)
    kinds = itertools.cycle([GgufType.Q4_K, GgufType.Q6_K, GgufType.IQ4_XS, GgufType.Q5_0])
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_random_gguf(folder, path, lambda name: GgufType.Q4_K if "exps" in name else next(kinds))
    return open_model("model", Folder(path.parent)).engine


def laid_out(engine, name, **options):
    part = convert_whole(engine, name, AS_STORED)
    matrices = engine.lay_out(name, part, AS_STORED, GgmlBackend.layout, **options)
    return {key: whole(pieces) for key, pieces in matrices.items()}


@pytest.mark.parametrize("name", [HEAD_PART, "layer-1"])
def test_a_ggufs_own_bytes_are_the_layout(mixed_gguf, name):
    from_file = laid_out(mixed_gguf, name, offloaded=False, rereads=True)
    from_part = laid_out(mixed_gguf, name, offloaded=False, rereads=False)
    assert from_file.keys() == from_part.keys()
    assert f"embedding.0{LAID_OUT}" not in from_file
    for key, rows in from_file.items():
        assert rows.shape == from_part[key].shape
        assert rows[:-1].equal(from_part[key][:-1])
        assert rows[-1, :16].equal(from_part[key][-1, :16])


def test_offloaded_experts_stay_on_the_host_with_the_cores_results(mixed_gguf, ggml):
    def read(name):
        matrices = laid_out(mixed_gguf, name, offloaded=True, rereads=True)
        assert f"gate_up.0{LAID_OUT}" not in matrices
        return convert_whole(mixed_gguf, name, AS_STORED) | matrices

    cache = ExpertCache(1 << 20)
    results = []
    for backend, experts in ((ggml, cache), (core_backend(), None)):
        shard = load_shard(mixed_gguf, range(2), read, AS_STORED, 4, backend, experts)
        hidden = shard.forward(list(range(20)), Batch((span(0, 20),)))
        results.append([torch.from_numpy(shard.logits(hidden))])
    assert_rows_close(*results, 0.1, share=0.8)
    assert cache.misses
