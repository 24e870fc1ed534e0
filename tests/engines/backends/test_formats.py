"""Each of GGUF's types against the `gguf` package's values, on every instruction set."""

import gguf
import pytest
import torch

from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.ops import Mixture
from engines.backends.sizes import packed_bytes
from engines.backends.torch.ops import TorchOps
from engines.backends.torch.packed_linear import _planes
from engines.formats.ggml import GGML_FORMATS, has_finite_scales
from tests.engines.backends.test_core import as_8_bit
from tests.support.ggml_rows import dequantized, ggml_matrix, random_ggml, with_scales
from tests.support.shards import OnTensors

CPU = torch.device("cpu")


@pytest.fixture(params=GGML_FORMATS)
def name(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def open_ops(open_core):
    return lambda threads=1: OnTensors(open_core(threads).ops)


def close(ours, expected, tolerance=1e-5):
    return (ours - expected).norm() < tolerance * expected.norm()


def test_every_value_is_kept(open_ops, name):
    raw = random_ggml(name, 70, 768)
    values = dequantized(name, raw)
    matrix = ggml_matrix(name, raw)
    assert torch.equal(matrix.rows(torch.arange(70)), values)
    assert torch.equal(open_ops().embedding(matrix, 1, True)(range(70)), values)


def test_a_product_is_right_and_has_the_same_bits_in_any_batch(open_ops, name):
    raw = random_ggml(name, 40, 512)
    matrix = ggml_matrix(name, raw)
    x = torch.randn(70, 512)
    add = torch.randn(70, 40)
    linear = open_ops(2).linear(matrix)
    y = linear(x)
    assert close(y, as_8_bit(x) @ dequantized(name, raw).T)
    assert torch.equal(linear(x, add), y + add)
    for rows in range(1, 10):
        assert torch.equal(open_ops().linear(matrix)(x[-rows:]), y[-rows:])


def test_instruction_sets_with_fused_multiply_add_agree_to_the_bit(arm, name):
    matrix = ggml_matrix(name, random_ggml(name, 40, 512))
    x = torch.randn(11, 512)
    expected = OnTensors(CoreOps("neon", 1, arm)).linear(matrix)(x)
    others = [CoreOps("portable", 1, arm), *(CoreOps(each, 1) for each in instruction_sets()[:-1])]
    for ops in others:
        assert torch.equal(OnTensors(ops).linear(matrix)(x), expected), ops.instruction_set


def test_the_largest_integers_do_not_overflow(open_ops, name):
    """Each row repeats one byte, so some have only the extreme level. Every input is extreme too."""
    length = random_ggml(name, 1, 256).shape[1]
    raw = with_scales(name, torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, length), torch.ones)
    x = torch.tensor([[127.0], [-127.0]]).repeat(3, 256)
    expected = (x.double() @ dequantized(name, raw).double().T).float()
    linear = open_ops().linear(ggml_matrix(name, raw))
    for rows in (1, 6):
        torch.testing.assert_close(linear(x[:rows]), expected[:rows], atol=0, rtol=1e-6)


def test_zeros_stay_zero_and_nans_stay_in_their_row(open_ops, name):
    x = torch.randn(3, 256)
    x[0] = 0
    x[1, 21] = torch.nan
    y = open_ops().linear(ggml_matrix(name, random_ggml(name, 32, 256)))(x)
    assert (y[0] == 0).all() and y[1].isnan().all() and y[2].isfinite().all()


def test_experts(open_ops, name):
    """Every row chooses the first expert, which so has more rows than one sweep of a matrix."""
    mixture = Mixture(3, 2, 256, True)
    stacks = [ggml_matrix(name, random_ggml(name, 3 * rows, 256, seed=rows)) for rows in (512, 256)]
    x = torch.randn(67, 256)
    logits = torch.randn(67, 3).clamp(max=1)
    logits[:, 0] = 2
    experts = open_ops(2).experts(mixture, *stacks)
    y = experts(x, logits.clone())
    assert close(y, TorchOps(CPU).experts(mixture, *stacks)(x, logits), 0.03)
    assert torch.equal(y[-1:], experts(x[-1:], logits[-1:]))


def test_mxfp4_keeps_its_smallest_and_largest_exponents(open_ops):
    raw = random_ggml("MXFP4", 5, 32)
    raw[:, 0] = torch.tensor([0, 1, 2, 128, 250])
    values = dequantized("MXFP4", raw)
    matrix = ggml_matrix("MXFP4", raw)
    assert torch.equal(matrix.rows(torch.arange(5)), values)
    assert torch.equal(open_ops().embedding(matrix, 1, True)(range(5)), values)


def test_torch_gives_the_product_and_the_plan_counts_its_packed_size(name):
    raw = random_ggml(name, 40, 512)
    matrix = ggml_matrix(name, raw)
    x = torch.randn(3, 512)
    assert close(TorchOps(CPU).expert_linear(matrix)(x), x @ dequantized(name, raw).T)
    planes = _planes(matrix, torch.arange(40), CPU, torch.bfloat16)
    assert sum(each.nbytes for plane in planes for each in plane) == packed_bytes(matrix.precision, 40, 512)


def test_a_scale_that_is_no_number_is_found(name):
    raw = random_ggml(name, 3, 512)
    assert has_finite_scales(GGML_FORMATS[name], raw)
    length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    with_scales(name, raw[2:, -length:], lambda shape: torch.full(shape, torch.nan))
    assert not has_finite_scales(GGML_FORMATS[name], raw)
