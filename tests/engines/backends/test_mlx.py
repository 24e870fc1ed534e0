"""What is particular to MLX. The conformance suite compares each of its operations with the oracle's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from engines.backends.delta_net import DeltaHeads
from engines.backends.low_rank import Patch, Update
from engines.backends.mlx.backend import MlxBackend
from engines.backends.mlx.layout import LAYOUT
from engines.backends.mlx.sizes import SUPPORTED
from engines.backends.ops import Heads, Mixture
from engines.backends.sizes import CORE, MLX, kv_token_bytes, matrix_bytes, q8_token_bytes
from engines.batch import PAGE_TOKENS, Batch
from engines.errors import DeviceError
from engines.formats.pieces import whole
from engines.precision import FORMATS, GgufType, Precision
from tests.support.backends import opened
from tests.support.conformance import F16, F32, ORACLE, assert_rows_close, get, noise, put, random_matrix
from tests.support.families import family_model
from tests.support.shards import Model, core_backend, span

mx = pytest.importorskip("mlx.core")

HELD = [form for form in FORMATS if form in SUPPORTED]
ROUNDED_SCALES = (GgufType.Q4_K, GgufType.Q5_K, GgufType.IQ4_XS)  # a scale is a product, which f16 rounds
HEADS = Heads(4, 2, 64, 0.125)


@pytest.fixture
def mlx():
    return opened("mlx", "cpu")


@pytest.fixture
def like_metal():
    """The operations with Metal's 16-bit products, on the CPU device."""
    from engines.backends.mlx.arithmetic import CPU_ARITHMETIC
    from engines.backends.mlx.ops import MlxOps

    return MlxOps(replace(CPU_ARITHMETIC, half=True), core_backend)


def count_calls(monkeypatch, owner, name):
    calls = []
    real = getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def memory_in_use():
    mx.synchronize()
    return mx.get_active_memory()


def weights_on(ops, matrix):
    return get(ops, ops.linear(matrix)(put(ops, torch.eye(matrix.inputs)))).T


def test_the_backend_is_there_without_mlx():
    code = """
import sys
sys.modules["mlx"] = None
from engines.backends.mlx.backend import MlxBackend
print(MlxBackend.devices(), MlxBackend.layout.name)
MlxBackend("cpu", 1)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.stdout == "[] mlx-1\n"
    assert result.stderr.endswith("DeviceError: MLX is not installed\n")


def test_an_unusable_mlx_says_why(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(mx.fast, "gated_delta_update")
        with pytest.raises(DeviceError, match="too old"):
            MlxBackend.devices()
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    with pytest.raises(DeviceError, match="installed, but it can't be loaded"):
        MlxBackend.devices()


def test_it_refuses_a_device_that_it_lacks():
    with pytest.raises(DeviceError, match="no device 'cuda:0'; it sees cpu"):
        MlxBackend("cuda:0", 1)
    with pytest.raises(DeviceError, match="not an accelerator"):
        MlxBackend.describe("cpu")


def test_metal_is_described_and_its_memory_is_wired(mlx, monkeypatch):
    """MLX's answers are those of a Mac."""
    gpu = {"device_name": "Apple M2", "max_recommended_working_set_size": 12 << 30}
    limits = {}
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_count", lambda _: 1)
    monkeypatch.setattr(mx, "device_info", lambda _: gpu)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 1 << 30)
    monkeypatch.setattr(mx, "set_default_device", lambda device: limits.update(device=device))
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.update(wired=size))
    monkeypatch.setattr(mx, "set_memory_limit", lambda size: limits.update(memory=size))
    monkeypatch.setattr(mx, "set_cache_limit", lambda size: limits.update(cache=size))
    seen = MlxBackend.describe("mps")
    assert (seen.name, seen.free, seen.total) == ("mps", 11 << 30, 12 << 30)
    assert (seen.description, seen.uuid) == ("Apple M2", None)
    assert MlxBackend("mps", 1).kernels == "metal"
    assert limits == {"device": mx.gpu, "wired": 12 << 30, "memory": 12 << 30, "cache": 768 << 20}
    with ThreadPoolExecutor(1) as thread, pytest.raises(DeviceError, match="mps and cpu at once"):
        thread.submit(MlxBackend, "mps", 1).result()


def test_it_recognises_metals_failed_allocations(mlx):
    for text in (
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[malloc] Unable to allocate 4096 bytes.",
        "[METAL] Command buffer execution failed: Insufficient Memory.",
    ):
        assert mlx.is_out_of_memory(RuntimeError(text))
    assert mlx.is_out_of_memory(MemoryError())
    assert not mlx.is_out_of_memory(RuntimeError("[METAL] Command buffer execution failed: Internal Error."))


def test_it_is_measured_on_a_thread_of_its_own():
    with ThreadPoolExecutor(1) as thread:
        speed = thread.submit(lambda: MlxBackend("cpu", 1).measure()).result()
    assert min(speed.q4, speed.q8, speed.dense, speed.prompt, speed.layer_seconds) > 0


@pytest.mark.parametrize("form", HELD)
def test_a_format_keeps_its_values(mlx, form):
    matrix = random_matrix(form, 40, 256)
    stored = matrix.rows(torch.arange(40))
    held = weights_on(mlx.ops, matrix)
    error = (held - stored).norm() / stored.norm()
    if form is GgufType.Q6_K:  # its own step is 1/64 of the range, which is an error of 1/64
        assert 0 < error < 1 / 64 / 3
    elif form in ROUNDED_SCALES:
        assert error < 1e-3
    else:
        assert torch.equal(held, stored)


@pytest.mark.parametrize("form", HELD)
def test_a_matrix_takes_the_memory_that_is_planned(mlx, form):
    matrix = random_matrix(form, 70, 512)
    planned = matrix_bytes(form, 70, 512, MLX)
    assert LAYOUT.of(matrix).nbytes == planned
    mlx.release_memory()
    before = memory_in_use()
    loaded = mlx.ops.linear(matrix)
    assert memory_in_use() - before == pytest.approx(planned, rel=0.01)
    del loaded
    assert memory_in_use() == before


@pytest.mark.parametrize("form", FORMATS)
def test_the_planned_memory_would_hold_a_matrix_that_falls_back(form):
    planned = matrix_bytes(form, 70, 512, MLX)
    stored = matrix_bytes(form, 70, 512, CORE)
    assert planned >= stored if form in SUPPORTED else planned == stored


def test_a_format_without_a_form_is_refused(mlx):
    assert not mlx.supports(GgufType.Q2_K)
    with pytest.raises(ValueError, match="no form for Q2_K"):
        mlx.ops.linear(random_matrix(GgufType.Q2_K, 32, 256))


def test_an_expert_of_a_stored_layout_is_read_from_it(mlx):
    stack = random_matrix(GgufType.Q5_0, 40, 64, count=3)
    laid_out = replace(stack, blocks=torch.zeros_like(stack.blocks), laid_out=whole(LAYOUT.pieces(stack)))
    expected = stack.unstack(3, 40)[1].rows(torch.arange(40))
    assert torch.equal(weights_on(mlx.ops, laid_out.unstack(3, 40)[1]), expected)


@pytest.mark.parametrize("form", [Precision.Q4, Precision.Q8, GgufType.MXFP4, Precision.BF16])
def test_metals_products_take_rows_far_outside_f16(like_metal, form):
    matrix = random_matrix(form, 40, 64)
    sizes = torch.tensor([1e-9, 1, 1e9, 0])[:, None]
    linear = like_metal.linear(matrix)
    x = noise(4, 64) * sizes
    actual = get(like_metal, linear(put(like_metal, x), put(like_metal, sizes.expand(4, 40))))
    expected = ORACLE.ops.linear(matrix)(x) + sizes
    assert_rows_close(actual.split(1), expected.split(1), F16)


@pytest.mark.parametrize("rows", [3, 40])
def test_metals_experts_and_adapters(like_metal, rows):
    def run(ops):
        mixture = Mixture(experts=5, chosen=2, mlp_width=24, normalize=True)
        gate_up = random_matrix(Precision.Q4, 48, 64, count=5)
        experts = ops.experts(mixture, gate_up, random_matrix(Precision.Q8, 64, 24, count=5))
        (update,) = ops.low_ranks([Update(64, [Patch(8, noise(4, 64) / 8, noise(50, 4), 0.5)])], False)
        x = put(ops, noise(rows, 64) * 3)
        y = experts(x, put(ops, noise(rows, 5)))
        return [get(ops, ops.add_low_ranks(x, y, [(update, ops.row_shares({2: 1, 0: 0.5}, rows))]))]

    assert_rows_close(run(like_metal), run(ORACLE.ops), F16)


@pytest.mark.parametrize("q8", [False, True])
@pytest.mark.parametrize(
    "heads",
    [
        Heads(14, 2, 64, 0.125),  # five queries are too many for one call of the kernel for decode
        replace(HEADS, window=20),
        replace(HEADS, cap=2),
        Heads(3, 1, 288, 0.05, keys_are_values=True),
    ],
)
def test_metals_attention(like_metal, heads, q8):
    def run(ops):
        cache = ops.new_cache(heads, 8, False, q8)
        sinks = ops.constant(noise(heads.queries).numpy())
        results = []
        for seed, spans in enumerate(
            [
                (span(0, 40, [1, 2, 3]), span(0, 17, [6, 0])),
                (span(40, 5, [1, 2, 3]), span(17, 5, [6, 0])),
                (span(45, 1, [1, 2, 3]),),
            ]
        ):
            batch = Batch(spans)
            qkv = put(ops, noise(batch.rows, heads.qkv_width, seed=seed), False)
            results.append(get(ops, ops.attention(heads, batch)(qkv, cache, sinks)))
        return results

    assert_rows_close(run(like_metal), run(ORACLE.ops), F16)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe"])
def test_a_frame_is_evaluated_once(mlx, monkeypatch, tmp_path, family):
    from engines.backends.mlx.ops import MlxOps

    shard, _ = Model(family_model(tmp_path, family), Precision.Q8).ring(mlx, cuts=[3])
    evaluations = count_calls(monkeypatch, mx, "eval")
    routes = count_calls(monkeypatch, MlxOps, "route")
    shard.forward([1] * 21, Batch((span(0, 20, wanted=1), span(0, 1, [5], slot=1))))
    assert (len(evaluations), len(routes)) == (1, 0)


@pytest.mark.parametrize(("exact", "q8"), [(True, False), (False, False), (False, True)])
def test_kv_takes_the_planned_memory_and_is_never_copied_whole(mlx, exact, q8):
    ops = mlx.ops
    pages = 512
    mlx.release_memory()
    before = memory_in_use()
    cache = ops.new_cache(HEADS, pages, exact, q8)
    size = pages * PAGE_TOKENS * (q8_token_bytes(HEADS) if q8 else kv_token_bytes(HEADS, exact))
    assert memory_in_use() - before == pytest.approx(size, rel=0.01)
    mx.reset_peak_memory()
    for position in range(14, 19):
        for own_pages in ([3, 4], [9, 7]):
            attend = ops.attention(HEADS, Batch((span(position, 1, own_pages),)))
            ops.download(attend(put(ops, noise(1, HEADS.qkv_width)), cache))
            mx.synchronize()
        mlx.write_page(cache, 20, pages, memoryview(mlx.read_page(cache, 3, pages)))
    assert mx.get_peak_memory() - before < 1.2 * size


def test_sequences_that_decode_share_one_call(mlx, monkeypatch):
    ops = mlx.ops
    calls = count_calls(monkeypatch, mx.fast, "scaled_dot_product_attention")
    spans = [span(3 + 4 * slot, 1, range(4 * slot, 99), slot=slot) for slot in range(12)]
    spans.insert(5, span(0, 30, [50, 49]))
    ops.attention(HEADS, Batch(tuple(spans)))(
        put(ops, noise(42, HEADS.qkv_width)), ops.new_cache(HEADS, 51, True)
    )
    assert sorted(call[0].shape for call in calls) == [(1, 4, 30, 64), (12, 4, 1, 64)]


@pytest.mark.parametrize("window", [0, 70])
def test_a_long_prompt_is_tiled_but_gathers_its_kv_once(mlx, monkeypatch, window):
    from engines.backends.mlx import attention
    from engines.backends.mlx.kv_cache import KvCache

    heads = replace(HEADS, window=window)

    def run(ops):
        attend = ops.attention(heads, Batch((span(0, 150, range(9, -1, -1)),)))
        return [get(ops, attend(put(ops, noise(150, heads.qkv_width)), ops.new_cache(heads, 10, True)))]

    monkeypatch.setattr(attention, "SCORE_PAIRS", 192 * 40)
    calls = count_calls(monkeypatch, mx.fast, "scaled_dot_product_attention")
    gathers = count_calls(monkeypatch, KvCache, "gather")
    assert_rows_close(run(mlx.ops), run(ORACLE.ops), F32)
    assert (len(calls), len(gathers)) == (4, 1)


def test_chunks_of_the_delta_rule_stay_accurate_when_every_key_is_the_same(mlx):
    """With full strength and no decay, that is the worst case for inverting a chunk's matrix."""
    heads = DeltaHeads(keys=1, values=2, key_dim=16, value_dim=8, epsilon=1e-6)
    qkvz = noise(140, heads.qkvz_width)
    qkvz[:, : 2 * heads.key_width] = noise(heads.key_width).repeat(2)

    def run(ops):
        taps = ops.constant(np.repeat(np.float32([0, 0, 0, 1]), heads.channels))
        constants = (taps, ops.constant(np.zeros(4, np.float32)), ops.constant(np.ones(8, np.float32)))
        recur = ops.delta_net(heads, Batch((span(0, 140),)))
        strengths = put(ops, torch.full((140, 4), 9.0))
        return [get(ops, recur(put(ops, qkvz), strengths, ops.new_cells(heads, 1), *constants))]

    assert_rows_close(run(mlx.ops), run(ORACLE.ops), 10 * F32)
