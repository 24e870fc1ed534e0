"""Each C operation against its torch twin, on every instruction set."""

import random

import gguf
import pytest
import torch

from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.ops import Heads, Mixture, Rotary
from engines.backends.quantize import quantize, to_blocks
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch
from engines.formats.ggml import GGML_FORMATS, from_ggml
from engines.formats.matrix import Matrix
from engines.precision import Precision
from tests.support.emulated import Emulated
from tests.support.shards import random_ggml, span

TWIN = TorchOps(torch.device("cpu"))
HEADS = [Heads(4, 4, 64, 0.125), Heads(9, 3, 16, 0.25), Heads(2, 1, 100, 0.1), Heads(6, 2, 8, 0.3)]
HEADS += [Heads(2, 2, 32, 0.2, window, cap) for window, cap in [(1, 0), (2, 5), (20, 0), (70, 3)]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
def test_linear(open_core, precision, rows, outputs, inputs):
    weights, x, add = (
        matrix(precision, outputs, inputs),
        torch.randn(rows, inputs),
        torch.randn(rows, outputs),
    )
    expected = TWIN.linear(weights)(as_8_bit(x) if precision.quantized else x)
    linear = open_core().linear(weights)
    torch.testing.assert_close(linear(x), expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(linear(x, add), linear(x) + add)


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_ggufs_types_keep_their_values(open_core, name):
    raw, x = random_ggml(name, 40, 512), torch.randn(11, 512)
    values = torch.from_numpy(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[name]))
    weights = Matrix(GGML_FORMATS[name], 40, 512, from_ggml(GGML_FORMATS[name], raw))
    assert torch.equal(weights.rows(torch.arange(40)), values)
    y = open_core(2).linear(weights)(x)
    assert (y - as_8_bit(x) @ values.T).norm() < 1e-5 * y.norm()
    assert torch.equal(y, torch.cat([open_core().linear(weights)(row) for row in x.split(1)]))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q4])
def test_experts(open_core, precision, normalize):
    mixture, x, logits = Mixture(6, 2, 20, normalize), torch.randn(9, 50), torch.randn(9, 6)
    logits[:, 3] = -9  # nobody chooses it, so it is never read
    stacks = matrix(precision, 6 * 64, 50), matrix(precision, 6 * 64, 20)
    expected = TWIN.experts(mixture, *stacks)(x, logits)
    stacks[0].blocks[6:8] = 255
    experts = open_core(2).experts(mixture, *stacks)
    y = experts(x, logits.clone())
    assert (y - expected).norm() < (0.02 if precision.quantized else 1e-5) * y.norm()
    assert torch.equal(y, torch.cat([experts(x[i : i + 1], logits[i : i + 1]) for i in range(9)]))


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_extreme_integers_do_not_overflow(open_core, precision):
    signs = torch.tensor([1.0, -1.0]).repeat(16)[:, None].expand(32, 64)
    weights, x = Matrix(precision, 32, 64, to_blocks(precision, signs)), signs[:2].contiguous()
    torch.testing.assert_close(open_core().linear(weights)(x), x @ signs.T, atol=0, rtol=1e-3)


@pytest.mark.parametrize("precision", Precision)
def test_zeros_stay_zero_and_nans_stay_in_their_row(open_core, precision):
    x = torch.randn(3, 64)
    x[0], x[1, 5] = 0, torch.nan
    y = open_core().linear(matrix(precision, 32, 64))(x)
    assert (y[0] == 0).all() and y[1].isnan().all() and y[2].isfinite().all()


@pytest.mark.parametrize("precision", Precision)
def test_a_rows_bits_do_not_depend_on_the_batch_or_the_threads(open_core, precision):
    weights, x = matrix(precision, 200, 100), torch.randn(131, 100)
    alone = open_core().linear(weights)
    expected = torch.cat([alone(row) for row in x.split(1)])
    for threads in (1, 2, 5):
        linear = open_core(threads).linear(weights)
        for rows in (2, 3, 5, 8, 9, 64, 131):
            assert torch.equal(linear(x[:rows]), expected[:rows])


@pytest.mark.parametrize("width", [2, 16, 100, 576])
def test_norm_and_activation(open_core, width):
    core, x, weight = open_core(3), 5 * torch.randn(20, width), torch.randn(width)
    x[0, 0], x[1, 0] = 200, -200
    torch.testing.assert_close(core.rms_norm(x, weight, 1e-5), TWIN.rms_norm(x, weight, 1e-5))
    for gelu in (False, True):
        torch.testing.assert_close(core.gate(x, gelu), TWIN.gate(x, gelu), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(core.soft_cap(x.clone(), 30), TWIN.soft_cap(x, 30))
    first = weight[None, : width // 2]
    torch.testing.assert_close(core.norm_heads(x.clone(), first, 1e-5), TWIN.norm_heads(x, first, 1e-5))


@pytest.mark.parametrize("heads", HEADS[:6])
def test_rope(open_core, heads):
    batch, rotary = (
        Batch((span(0, 3), span(8000, 9))),
        Rotary(tuple(torch.rand(heads.dim // 2 - heads.window).tolist()), 1.2),
    )
    qkv = torch.randn(12, heads.qkv_width)
    expected = TWIN.rope(heads, rotary, batch)(qkv.clone())
    torch.testing.assert_close(open_core(2).rope(heads, rotary, batch)(qkv), expected)


def attend_in_chunks(ops, heads, exact, sequences, seed):
    """Feeds the sequences in random chunks, on scattered pages of a cache full of NaN."""
    rng = random.Random(seed)
    pages = rng.sample(range(40), 40)
    cache = ops.new_cache(heads, 40, exact).fill_(torch.nan)
    done, outs = [0] * len(sequences), [[] for _ in sequences]
    while live := [i for i, qkv in enumerate(sequences) if done[i] < len(qkv)]:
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
def test_attention_is_right_and_the_same_however_it_is_chunked(open_core, heads, exact):
    sequences = [2 * torch.randn(length, heads.qkv_width) for length in (150, 1, 65)]
    out = attend_in_chunks(open_core(), heads, exact, sequences, seed=0)
    torch.testing.assert_close(out, attend_in_chunks(TWIN, heads, exact, sequences, 0), atol=5e-5, rtol=1e-4)
    assert torch.equal(out, attend_in_chunks(open_core(3), heads, exact, sequences, seed=1))


def test_values_beyond_f16_saturate(open_core):
    core, heads = open_core(), Heads(1, 1, 16, 1.0)
    out = core.attention(heads, Batch((span(0, 1),)))(
        torch.full((1, 48), 1e6), core.new_cache(heads, 1, False)
    )
    assert (out == 65504).all()


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_quantizing_gives_the_twins_bytes(open_core, precision):
    weights = torch.randn(96, 128) * torch.logspace(-9, 2, 96)[:, None]
    weights[3], weights[90, :32] = 0, torch.tensor([1.0, -1.0]).repeat(16)
    assert torch.equal(open_core(2).quantize(precision, weights), quantize(precision, weights))


def test_the_pool_survives_many_small_jobs_on_more_threads_than_cores():
    weights, x = matrix(Precision.Q4, 512, 32), torch.randn(1, 32)
    expected = CoreOps(instruction_sets()[0], 1).linear(weights)(x)
    linear = CoreOps(instruction_sets()[0], 7).linear(weights)
    assert all(torch.equal(linear(x), expected) for _ in range(3000))


@pytest.mark.parametrize("x", [torch.zeros(1, 31), torch.zeros(1, 32).double(), torch.zeros(32, 2).T])
def test_a_tensor_of_the_wrong_kind_never_reaches_c(x):
    with pytest.raises(ValueError, match="expected contiguous f32"):
        CoreOps("portable", 1).linear(matrix(Precision.F32, 32, 32))(x)
