"""The low-rank update on every instruction set, against plain arithmetic."""

import pytest
import torch

from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.low_rank import Patch, Update, lora_dtype
from engines.backends.torch.ops import TorchOps
from tests.support.shards import OnTensors

CPU = torch.device("cpu")


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("inputs", "pieces"),
    [(64, [(0, 64, 16)]), (33, [(3, 17, 1), (20, 5, 7), (40, 50, 18)]), (1100, [(0, 2100, 33)])],
)
def test_it_adds_to_its_own_rows_and_outputs_with_the_same_bits_in_any_batch(
    open_core, inputs, pieces, exact
):
    torch.manual_seed(0)
    patches = [Patch(at, torch.randn(r, inputs), torch.randn(n, r), 1 / r) for at, n, r in pieces]
    outputs = pieces[-1][0] + pieces[-1][1] + 2
    shares = {row: row / 9 - 1 for row in range(25) if row % 4}
    x = torch.randn(25, inputs)
    start = torch.randn(25, outputs)
    update = torch.zeros(outputs, inputs, dtype=torch.float64)
    for patch in patches:
        a, b = (matrix.to(lora_dtype(exact)).double() for matrix in (patch.a, patch.b))
        update[patch.first : patch.first + len(b)] = patch.scale * b @ a
    expected = start + torch.tensor([shares.get(row, 0) for row in range(25)])[:, None] * (
        x.double() @ update.T
    )

    def run(ops, *batches):
        y = start.clone()
        low_rank = ops.low_ranks([Update(outputs, patches)] * 2, exact)[1]
        return ops.add_low_ranks(x, y, [(low_rank, ops.row_shares(batch, 25)) for batch in batches])

    y = run(OnTensors(open_core(3).ops), shares)
    for result in (y, run(TorchOps(CPU), shares)):
        torch.testing.assert_close(result, expected.float(), atol=1e-4, rtol=1e-5)
    assert torch.equal(
        y, run(OnTensors(open_core().ops), *(dict([*shares.items()][i::11]) for i in range(11)))
    )
    assert torch.equal(y[::4], start[::4]) and torch.equal(y[:, -2:], start[:, -2:])
    if "portable" not in (open_core().kernels, instruction_sets()[0]):
        assert torch.equal(y, run(OnTensors(CoreOps(instruction_sets()[0], 1)), shares))


def test_nothing_out_of_bounds_reaches_the_core():
    ops = OnTensors(CoreOps(instruction_sets()[0], 1))
    patch = Patch(4, torch.ones(2, 8), torch.ones(8, 2), 1)
    with pytest.raises(ValueError, match="11 outputs"):
        Update(11, [patch])
    with pytest.raises(ValueError, match="some of 2 rows"):
        ops.row_shares({2: 1}, 2)
    term = ops.low_ranks([Update(12, [patch])], True)[0], ops.row_shares({2: 1}, 3)
    with pytest.raises(ValueError, match="doesn't fit 2 rows"):
        ops.add_low_ranks(torch.ones(2, 8), torch.ones(2, 12), [term])
