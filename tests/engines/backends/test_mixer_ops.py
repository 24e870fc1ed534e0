"""Sinks, latent and borrowed KV, sigmoid routing and clamped experts, on each instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engines.backends.ops import Clamp, ExpertVectors, Heads, Mixture
from engines.backends.quantize import to_blocks
from engines.backends.routing import ExpertRunner
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch
from engines.formats.matrix import Matrix
from engines.precision import Precision
from tests.support.shards import OnTensors, core_backend, span

ORACLE = TorchOps(torch.device("cpu"))
BATCHES = [
    Batch((span(0, 70, [4, 0, 2, 6, 1]), span(0, 3, [3]))),
    Batch((span(70, 1, [4, 0, 2, 6, 1]), span(3, 1, [3]))),
]
HEADS = [Heads(4, 2, 24, 0.2, window=20), Heads(3, 1, 576, 0.04, keys_are_values=True)]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def stack(precision, count, outputs, inputs):
    blocks = torch.cat([to_blocks(precision, noise(outputs, inputs, seed=seed) / 3) for seed in range(count)])
    return Matrix(precision, 32 * len(blocks), inputs, blocks)


def attended(ops, heads, exact):
    """Each batch with sinks, and then other queries that borrow the same cache."""
    cache = ops.new_cache(heads, 8, exact)
    borrowing = replace(heads, borrows_kv=True)
    outs = []
    for batch in BATCHES:
        sinks = 3 * noise(1, heads.queries)
        outs.append(ops.attention(heads, batch)(noise(batch.rows, heads.qkv_width), cache, sinks))
        outs.append(ops.attention(borrowing, batch)(noise(batch.rows, borrowing.qkv_width, seed=1), cache))
    return torch.cat(outs)


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("exact", [True, False])
def test_attention_on_the_core(open_core, heads, exact):
    actual = attended(OnTensors(open_core(2).ops), heads, exact)
    torch.testing.assert_close(actual, attended(ORACLE, heads, exact), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "mixture",
    [
        Mixture(12, 3, 40, True, clamp=Clamp(1.5, 1.702)),
        Mixture(12, 3, 40, True, sigmoid=True, groups=4, chosen_groups=2),
        Mixture(12, 2, 40, False, sigmoid=True, gelu=True),
    ],
)
def test_experts_whole_and_one_at_a_time(open_core, mixture):
    choice_bias = noise(12, seed=2).numpy() - 1 if mixture.sigmoid else None
    vectors = ExpertVectors(
        choice_bias, noise(12, seed=3).numpy(), noise(12, 80).numpy(), noise(12, 48).numpy()
    )
    stacks = stack(Precision.F32, 12, 80, 48), stack(Precision.F32, 12, 48, 40)
    x = noise(30, 48, seed=4)
    logits = noise(30, 12, seed=5)
    ops = open_core(2).ops
    whole = ops.experts(mixture, *stacks, vectors)(x.numpy(), logits.numpy().copy())
    expected = ORACLE.experts(mixture, *stacks, vectors)(x, logits)
    torch.testing.assert_close(torch.from_numpy(whole), expected, atol=1e-4, rtol=1e-5)

    matrices = list(zip(stacks[0].unstack(12, 80), stacks[1].unstack(12, 48), strict=True))
    choices, weights = ops.route(mixture, logits.numpy(), vectors)
    runner = ExpertRunner(ops, mixture, vectors)
    outputs = runner.run(x.numpy(), choices, lambda expert: list(map(ops.linear, matrices[expert])))
    assert np.array_equal(ops.mix(outputs, weights), whole)


@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q8])
def test_each_head_goes_through_its_own_matrix(open_core, precision):
    matrix = stack(precision, 3, 40, 20)
    ops = OnTensors(open_core(2).ops)
    x = noise(5, 60)
    pairs = zip(matrix.unstack(3, 40), x.chunk(3, dim=1), strict=True)
    expected = torch.cat([ops.linear(one)(head.contiguous()) for one, head in pairs], dim=1)
    assert torch.equal(ops.head_linear(matrix, 3, 40)(x), expected)
    assert (ORACLE.head_linear(matrix, 3, 40)(x) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "mixture",
    [
        Mixture(6, 2, 8, True, sigmoid=True, groups=4),
        Mixture(6, 2, 8, True, sigmoid=True, groups=0, chosen_groups=0),
        Mixture(6, 2, 8, True, groups=2),
        Mixture(2000, 2, 8, True, sigmoid=True),
    ],
)
def test_routing_that_the_core_lacks_is_refused(mixture):
    with pytest.raises(ValueError, match=r"groups|not implemented"):
        core_backend().ops.route(mixture, noise(1, mixture.experts).numpy())
