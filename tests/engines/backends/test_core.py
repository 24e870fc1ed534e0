"""Each C operation against its torch twin, on every instruction set."""

import random
import sys
import threading

import numpy as np
import pytest
import torch

from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.ops import Heads, Mixture, Rotary
from engines.backends.quantize import quantize, to_blocks
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch
from engines.formats.matrix import Matrix
from engines.precision import Precision
from tests.support.emulated import Emulated
from tests.support.shards import OnTensors, span

TWIN = TorchOps(torch.device("cpu"))
HEADS = [Heads(4, 4, 64, 0.125), Heads(9, 3, 16, 0.25), Heads(2, 1, 100, 0.1), Heads(6, 2, 8, 0.3)]
HEADS += [Heads(2, 2, 32, 0.2, window, cap) for window, cap in [(1, 0), (2, 5), (20, 0), (70, 3)]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def open_ops(open_core):
    return lambda threads=1: OnTensors(open_core(threads).ops)


def matrix(precision, outputs, inputs):
    return Matrix(precision, outputs, inputs, to_blocks(precision, torch.randn(outputs, inputs)))


def as_8_bit(x):
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    largest = groups.abs().amax(2, keepdim=True)
    return ((groups * (torch.tensor(127.0) / largest)).round() * (largest / 127)).flatten(1)[:, : x.shape[1]]


def test_the_core_is_built():
    assert instruction_sets()[-1] == "portable"


def test_arm_chooses_neon_only_with_the_dot_product(arm, arm_driver):
    assert instruction_sets(arm) == ["neon", "portable"]
    old = Emulated(arm_driver, cpu="cortex-a72")
    assert instruction_sets(old) == ["portable"]
    old.close()


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 64, 96), (7, 33, 50), (70, 95, 17), (13, 5, 300)]
)
def test_linear(open_ops, precision, rows, outputs, inputs):
    weights = matrix(precision, outputs, inputs)
    x = torch.randn(rows, inputs)
    add = torch.randn(rows, outputs)
    expected = TWIN.linear(weights)(as_8_bit(x) if precision.quantized else x)
    linear = open_ops().linear(weights)
    torch.testing.assert_close(linear(x), expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(linear(x, add), linear(x) + add)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q4])
def test_experts(open_ops, precision, normalize):
    mixture = Mixture(6, 2, 20, normalize)
    x = torch.randn(9, 50)
    logits = torch.randn(9, 6)
    logits[:, 3] = -9  # nobody chooses it, so it is never read
    stacks = matrix(precision, 6 * 64, 50), matrix(precision, 6 * 64, 20)
    expected = TWIN.experts(mixture, *stacks)(x, logits)
    stacks[0].blocks[6:8] = 255
    experts = open_ops(2).experts(mixture, *stacks)
    y = experts(x, logits.clone())
    assert (y - expected).norm() < (0.02 if precision.quantized else 1e-5) * y.norm()
    assert torch.equal(y, torch.cat([experts(x[i : i + 1], logits[i : i + 1]) for i in range(9)]))


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_extreme_integers_do_not_overflow(open_ops, precision):
    signs = torch.tensor([1.0, -1.0]).repeat(16)[:, None].expand(32, 64)
    weights = Matrix(precision, 32, 64, to_blocks(precision, signs))
    x = signs[:2].contiguous()
    torch.testing.assert_close(open_ops().linear(weights)(x), x @ signs.T, atol=0, rtol=1e-3)


@pytest.mark.parametrize("precision", Precision)
def test_zeros_stay_zero_and_nans_stay_in_their_row(open_ops, precision):
    x = torch.randn(3, 64)
    x[0] = 0
    x[1, 5] = torch.nan
    y = open_ops().linear(matrix(precision, 32, 64))(x)
    assert (y[0] == 0).all() and y[1].isnan().all() and y[2].isfinite().all()


@pytest.mark.parametrize("precision", Precision)
def test_a_rows_bits_do_not_depend_on_the_batch_or_the_threads(open_ops, precision):
    weights = matrix(precision, 200, 100)
    x = torch.randn(131, 100)
    alone = open_ops().linear(weights)
    expected = torch.cat([alone(row) for row in x.split(1)])
    for threads in (1, 2, 5):
        linear = open_ops(threads).linear(weights)
        for rows in (2, 3, 5, 8, 9, 64, 131):
            assert torch.equal(linear(x[:rows]), expected[:rows])


@pytest.mark.parametrize("width", [2, 16, 100, 576])
def test_norm_and_activation(open_ops, width):
    core = open_ops(3)
    x = 5 * torch.randn(20, width)
    weight = torch.randn(width).numpy()
    x[0, 0] = 200
    x[1, 0] = -200
    torch.testing.assert_close(core.rms_norm(weight, 1e-5)(x), TWIN.rms_norm(weight, 1e-5)(x))
    for gelu in (False, True):
        torch.testing.assert_close(core.gate(x, gelu), TWIN.gate(x, gelu), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(core.soft_cap(x.clone(), 30), TWIN.soft_cap(x, 30))
    first = weight[None, : width // 2]
    torch.testing.assert_close(core.head_norms(first, 1e-5)(x.clone()), TWIN.head_norms(first, 1e-5)(x))


@pytest.mark.parametrize("heads", HEADS[:6])
def test_rope(open_ops, heads):
    batch = Batch((span(0, 3), span(8000, 9)))
    rotary = Rotary(tuple(torch.rand(heads.dim // 2 - heads.window).tolist()), 1.2)
    qkv = torch.randn(12, heads.qkv_width)
    expected = TWIN.rope(heads, rotary, batch)(qkv.clone())
    torch.testing.assert_close(open_ops(2).rope(heads, rotary, batch)(qkv), expected)


def attend_in_chunks(ops, heads, exact, sequences, seed):
    """Feeds the sequences in random chunks, on scattered pages of a cache full of NaN."""
    rng = random.Random(seed)
    pages = rng.sample(range(40), 40)
    cache = ops.new_cache(heads, 40, exact).fill_(torch.nan)
    done = [0] * len(sequences)
    outs = [[] for _ in sequences]
    while sum(done) < sum(map(len, sequences)):
        live = [i for i, qkv in enumerate(sequences) if done[i] < len(qkv)]
        counts = {i: min(rng.choice([1, 1, 3, 16, 45]), len(sequences[i]) - done[i]) for i in live}
        batch = Batch(tuple(span(done[i], n, pages[10 * i :]) for i, n in counts.items()))
        out = ops.attention(heads, batch)(
            torch.cat([sequences[i][done[i] :][:n] for i, n in counts.items()]), cache
        )
        for (i, n), piece in zip(counts.items(), out.split(list(counts.values())), strict=True):
            outs[i].append(piece)
            done[i] += n
    return torch.cat([piece for pieces in outs for piece in pieces])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("heads", HEADS)
def test_attention_is_right_and_the_same_however_it_is_chunked(open_ops, heads, exact):
    sequences = [2 * torch.randn(length, heads.qkv_width) for length in (150, 1, 65)]
    out = attend_in_chunks(open_ops(), heads, exact, sequences, seed=0)
    torch.testing.assert_close(out, attend_in_chunks(TWIN, heads, exact, sequences, 0), atol=5e-5, rtol=1e-4)
    assert torch.equal(out, attend_in_chunks(open_ops(3), heads, exact, sequences, seed=1))


def test_values_beyond_f16_saturate(open_ops):
    core = open_ops()
    heads = Heads(1, 1, 16, 1.0)
    out = core.attention(heads, Batch((span(0, 1),)))(
        torch.full((1, 48), 1e6), core.new_cache(heads, 1, False)
    )
    assert (out == 65504).all()


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_quantizing_gives_the_twins_bytes(open_ops, precision):
    weights = torch.randn(96, 128) * torch.logspace(-9, 2, 96)[:, None]
    weights[3] = 0
    weights[90, :32] = torch.tensor([1.0, -1.0]).repeat(16)
    assert torch.equal(open_ops(2).quantize(precision, weights), quantize(precision, weights))


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("scale", [1, 50**0.5])
def test_an_embedding_gives_the_twins_bits(open_ops, precision, scale):
    weights = torch.randn(70, 50) * torch.logspace(-7, 2, 70)[:, None]  # some scales are subnormal in f16
    table = Matrix(precision, 70, 50, to_blocks(precision, weights))
    tokens = random.Random(0).choices(range(70), k=200)
    expected = TWIN.embedding(table, scale, True)(tokens)
    assert torch.equal(open_ops().embedding(table, scale, True)(tokens), expected)


def test_the_pool_survives_many_small_jobs_on_more_threads_than_cores():
    weights = matrix(Precision.Q4, 2048, 32)  # the least that is shared out
    x = torch.randn(1, 32).numpy()
    expected = CoreOps(instruction_sets()[0], 1).linear(weights)(x)
    linear = CoreOps(instruction_sets()[0], 7).linear(weights)
    assert all(np.array_equal(linear(x), expected) for _ in range(3000))


def test_only_a_long_operation_lets_another_thread_in():
    linear = CoreOps("portable", 1).linear(matrix(Precision.F32, 64, 64))
    short = np.ones((1, 64), np.float32)
    long = np.ones((4096, 64), np.float32)
    go = threading.Event()
    ran = []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the GIL changes hands only when it is let go of
    try:
        other.start()
        go.set()
        for _ in range(5000):
            linear(short)
        assert not ran
        assert any(linear(long) is not None and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("x", [torch.zeros(1, 31), torch.zeros(1, 32).double(), torch.zeros(32, 2).T])
def test_an_array_of_the_wrong_kind_never_reaches_a_kernel(x):
    with pytest.raises(ValueError, match="expected contiguous f32"):
        CoreOps("portable", 1).linear(matrix(Precision.F32, 32, 32))(x.numpy())


def test_every_operation_refuses_arrays_of_the_wrong_shape():
    ops = CoreOps("portable", 1)
    heads = Heads(2, 1, 8, 1.0)
    batch = Batch((span(0, 2),))
    mixture = Mixture(2, 1, 16, True)
    stacks = matrix(Precision.Q8, 64, 32), matrix(Precision.Q8, 64, 16)

    def ones(*shape):
        return np.ones(shape, np.float32)

    calls = [
        lambda: ops.linear(matrix(Precision.Q4, 32, 32))(ones(2, 32), ones(1, 32)),
        lambda: ops.rms_norm(ones(8), 1e-5)(ones(2, 9)),
        lambda: ops.head_norms(ones(3, 8), 1e-5)(ones(2, 16)),
        lambda: ops.gate(ones(2, 7), False),
        lambda: ops.rope(heads, Rotary((1.0,) * 4), batch)(ones(1, 32)),
        lambda: ops.rope(heads, Rotary((1.0,) * 5), batch)(ones(2, 32)),
        lambda: ops.attention(heads, batch)(ones(3, 32), ops.new_cache(heads, 1, True)),
        lambda: ops.experts(mixture, *stacks)(ones(2, 32), ones(2, 3)),
        lambda: ops.route(mixture, ones(2, 1)),
        lambda: ops.mix(ones(3, 8), ones(2, 2)),
        lambda: ops.quantize(Precision.Q4, ones(31, 32)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"expected|wider than"):
            call()


@pytest.mark.parametrize(
    "bad", [span(40, 1, [4, 0, 1]), span(40, 1, [0, -1, 1]), span(40, 1, [0, 1]), span(-3, 5), span(0, 0)]
)
def test_attention_checks_spans_and_pages_itself(bad):
    ops = CoreOps("portable", 1)
    heads = Heads(2, 1, 8, 1.0)
    cache = ops.new_cache(heads, 4, True)
    with pytest.raises(ValueError, match="a span"):
        ops.attention(heads, Batch((bad,)))(np.ones((bad.count, 32), np.float32), cache)
    assert not cache.any()
