"""The GPU path: on the CPU always, and on each GPU that there is."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from engines.backends.ops import Heads
from engines.backends.quantize import to_blocks
from engines.backends.sizes import packed_bytes
from engines.backends.torch import batched_attention, device_ops, nibbles, packed_linear
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.backends.torch.ops import TorchOps
from engines.backends.torch.packed_linear import PackedLinear, _planes
from engines.batch import Batch
from engines.formats.matrix import Matrix
from engines.precision import GgufType, Precision
from tests.support.conformance import random_matrix
from tests.support.shards import oracle_backend, span

HEADS = Heads(6, 2, 32, 0.2)
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in TorchBackend.devices() if name != "cpu"]


@pytest.fixture(params=["cpu", *GPUS])
def ops(request):
    torch.manual_seed(0)
    return DeviceOps(torch.device(request.param))


def linear_error(ops, precision, outputs=100, inputs=70, rows=5):
    matrix = Matrix(precision, outputs, inputs, to_blocks(precision, torch.randn(outputs, inputs)))
    x = torch.randn(rows, inputs).to(ops.activation_dtype(precision is Precision.F32))
    expected = x.float() @ matrix.rows(torch.arange(outputs)).T
    return (ops.linear(matrix)(x.to(ops.device)).cpu() - expected).norm() / expected.norm()


def attention_error(ops, heads=HEADS):
    """Two frames that mix prompts and single tokens, on a cache full of NaN."""
    plain = TorchOps(ops.device)
    pages = [range(start, 60, 4) for start in range(4)]
    frames = [
        Batch(tuple(span(0, count, own) for count, own in zip([40, 3, 1, 90], pages, strict=True))),
        Batch((span(40, 1, pages[0]), span(3, 50, pages[1]), span(1, 1, pages[2]), span(90, 1, pages[3]))),
    ]
    caches = [each.new_cache(heads, 60, True).fill_(torch.nan) for each in (ops, plain)]
    errors = []
    for batch in frames:
        qkv = torch.randn(batch.rows, heads.qkv_width).to(ops.device)
        errors.append(
            ops.attention(heads, batch)(qkv, caches[0]) - plain.attention(heads, batch)(qkv, caches[1])
        )
    return torch.cat(errors).abs().max()


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_the_plan_counts_the_packed_size(ops, precision):
    matrix = Matrix(precision, 100, 70, to_blocks(precision, torch.randn(100, 70)))
    planes = _planes(matrix, torch.arange(100), ops.device, torch.bfloat16)
    assert sum(tensor.nbytes for plane in planes for tensor in plane) == packed_bytes(precision, 100, 70)


@pytest.mark.parametrize("heads", [HEADS, Heads(6, 2, 32, 0.2, window=7, cap=2)])
def test_attention_within_a_small_working_space(ops, monkeypatch, caplog, heads):
    monkeypatch.setattr(batched_attention, "GATHER_TOKENS", 64)
    monkeypatch.setattr(batched_attention, "SCORE_PAIRS", 700)
    assert attention_error(ops, heads) < 1e-4
    assert not caplog.records


def test_many_streams_take_one_call(ops, monkeypatch):
    cache = ops.new_cache(HEADS, 128, True).zero_()
    calls = []
    fused = batched_attention.scaled_dot_product_attention
    monkeypatch.setattr(
        batched_attention, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    batch = Batch(tuple(span(i, 1, range(4 * i, 128)) for i in range(32)))
    ops.attention(HEADS, batch)(torch.randn(32, HEADS.qkv_width).to(ops.device), cache)
    assert len(calls) == 1


def missing(*_):
    raise NotImplementedError("no such kernel here")


def ones(_, x):
    return x.new_ones(len(x), 100)


@pytest.mark.parametrize(("broken", "reason"), [(missing, "no such kernel"), (ones, "result is wrong")])
def test_a_packed_matmul_that_fails_its_check_steps_aside(ops, monkeypatch, caplog, broken, reason):
    monkeypatch.setattr(PackedLinear, "packed", broken)
    assert linear_error(ops, Precision.Q4) < 0.01
    assert reason in caplog.text


class Turing(TorchFunctionMode):
    """Packing raises, and its failed launch makes the next operation raise too."""

    pending = False

    def __torch_function__(self, function, types, arguments=(), options=None):
        was_pending = self.pending
        self.pending = "int4pack" in function.__name__
        if was_pending or self.pending:
            raise RuntimeError("CUDA error: named symbol not found")
        return function(*arguments, **options or {})


def test_a_failed_launch_does_not_escape_the_check(ops, caplog):
    with Turing():
        assert linear_error(ops, Precision.Q4) < 0.01
    assert "named symbol not found" in caplog.text


def test_the_packed_matmul_is_never_launched_before_ampere(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(RuntimeError, match="compute capability"):
        PackedLinear(random_matrix(Precision.Q4, 32, 32), torch.device("cuda:0"), torch.float32)


def test_running_out_of_memory_in_a_check_condemns_no_kernel(ops, monkeypatch, caplog):
    def exhausted(*_):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(PackedLinear, "packed", exhausted)
    with pytest.raises(RuntimeError, match="out of memory"):
        linear_error(ops, Precision.Q4)
    assert not caplog.records


@pytest.mark.parametrize("form", [Precision.Q4, Precision.Q8, GgufType.Q4_K, GgufType.Q6_K])
@pytest.mark.parametrize("outputs", [20, 200])
def test_a_prompt_takes_the_dense_product(ops, monkeypatch, caplog, form, outputs):
    monkeypatch.setattr(packed_linear, "DENSE_WEIGHTS", 128 * 256)
    matrix = random_matrix(form, outputs, 250 if isinstance(form, Precision) else 256)
    linear = ops.linear(matrix)
    monkeypatch.setattr(PackedLinear, "packed", missing)
    x = torch.randn(300, matrix.inputs).to(ops.activation_dtype(False))
    expected = x.float() @ matrix.rows(torch.arange(outputs)).T
    assert (linear(x.to(ops.device)).cpu() - expected).norm() < 0.015 * expected.norm()
    assert not caplog.records
    with pytest.raises(NotImplementedError):
        linear(x[:8].to(ops.device))


def test_nibbles_in_cudas_kind_of_tiles_are_unpacked(monkeypatch):
    def in_tiles(values, device):
        tiles = values.view(-1, 8, values.shape[1] // 32, 4, 4, 2).permute(0, 2, 1, 4, 5, 3)
        return (tiles[..., ::2] << 4 | tiles[..., 1::2]).contiguous().flatten(2).view(torch.int32)

    monkeypatch.setattr(nibbles, "pack", in_tiles)
    monkeypatch.setattr(nibbles, "_places", nibbles._places.__wrapped__)
    values = torch.randint(16, (160, 96), dtype=torch.uint8)
    for rows in (range(128), range(64, 128), range(128, 160)):
        assert torch.equal(nibbles.unpack(in_tiles(values, None), rows, 96), values[rows.start : rows.stop])


def test_prompts_stay_packed_if_the_dense_product_fails_its_check(ops, monkeypatch, caplog):
    monkeypatch.setattr(PackedLinear, "dense", ones)
    assert linear_error(ops, Precision.Q4, rows=300) < 0.01
    assert "for prompts" in caplog.text


def test_a_long_prompt_gathers_its_kv_once(ops, monkeypatch):
    heads = Heads(2, 1, 8, 0.3)
    cache = ops.new_cache(heads, 2048, True).normal_()
    gathered = []
    real = batched_attention.from_stored
    monkeypatch.setattr(
        batched_attention,
        "from_stored",
        lambda rows, *rest: gathered.append(rows.shape[:2]) or real(rows, *rest),
    )
    batch = Batch((span(32768 - 70, 70, range(2048)),))
    qkv = torch.randn(70, heads.qkv_width).to(ops.device)
    actual = ops.attention(heads, batch)(qkv, cache)
    assert gathered == [(1, 32768)]
    torch.testing.assert_close(actual, TorchOps(ops.device).attention(heads, batch)(qkv, cache))


def test_attention_that_is_wrong_only_past_1024_positions_steps_aside(ops, monkeypatch, caplog):
    fused = batched_attention.scaled_dot_product_attention

    def forgetful(q, keys, values, mask, scale):
        if q.shape[2] <= 8 and keys.shape[2] >= 1024:
            return fused(q, keys[:, :, 512:], values[:, :, 512:], mask[..., 512:], scale=scale)
        return fused(q, keys, values, mask, scale=scale)

    monkeypatch.setattr(batched_attention, "scaled_dot_product_attention", forgetful)
    ops.new_cache(HEADS, 1, False)
    assert "batched attention" in caplog.text


def test_attention_that_fails_its_check_steps_aside(ops, monkeypatch, caplog):
    monkeypatch.setattr(
        device_ops, "batched_attention", lambda *_: lambda qkv, cache: qkv[:, :192] * torch.nan
    )
    assert attention_error(ops) < 1e-4
    assert "batched attention" in caplog.text


def test_a_page_of_bf16_is_not_taken_for_f16():
    backend = oracle_backend()
    page = backend.read_page(torch.ones(2, 8, dtype=torch.bfloat16), 0, 2)
    with pytest.raises(ValueError, match="float16"):
        backend.write_page(torch.ones(2, 8, dtype=torch.float16), 0, 2, memoryview(page))
