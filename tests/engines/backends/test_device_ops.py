"""The GPU path: on the CPU always, and on each GPU that there is."""

import pytest
import torch

from engines.backends.devices import accelerator_names
from engines.backends.ops import Heads
from engines.backends.quantize import to_blocks
from engines.backends.sizes import packed_bytes
from engines.backends.torch import batched_attention, device_ops
from engines.backends.torch.device_ops import DeviceOps
from engines.backends.torch.ops import TorchOps
from engines.backends.torch.packed_linear import _planes
from engines.batch import Batch
from engines.formats.matrix import Matrix
from engines.precision import Precision
from tests.support.shards import oracle_backend, span

HEADS = Heads(6, 2, 32, 0.2)
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in accelerator_names() or ["gpu"]]


@pytest.fixture(params=["cpu", *GPUS])
def ops(request):
    torch.manual_seed(0)
    return DeviceOps(torch.device(request.param))


def linear_error(ops, precision, outputs=100, inputs=70):
    matrix = Matrix(precision, outputs, inputs, to_blocks(precision, torch.randn(outputs, inputs)))
    x = torch.randn(5, inputs).to(ops.activation_dtype(precision is Precision.F32))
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


def test_attention_within_a_small_working_space(ops, monkeypatch):
    monkeypatch.setattr(batched_attention, "GATHER_TOKENS", 64)
    monkeypatch.setattr(batched_attention, "SCORE_PAIRS", 700)
    assert attention_error(ops) < 1e-4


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


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (missing, "no such kernel"),
        (lambda m, d, t: lambda x: x.new_ones(len(x), m.outputs), "result is wrong"),
    ],
)
def test_a_packed_matmul_that_fails_its_check_steps_aside(ops, monkeypatch, caplog, broken, reason):
    monkeypatch.setattr(device_ops, "packed_linear", broken)
    assert linear_error(ops, Precision.Q4) < 0.01
    assert reason in caplog.text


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
