import pytest
import torch

from engines.backends.quantize import to_blocks
from engines.formats.matrix import Matrix
from engines.precision import Precision


def round_trip(precision, weights):
    return Matrix(precision, *weights.shape, to_blocks(precision, weights)).rows(torch.arange(len(weights)))


@pytest.mark.parametrize(("precision", "error"), list(zip(Precision, [0, 0.002, 0.006, 0.09], strict=True)))
def test_rows_come_back_within_the_precision(precision, error):
    weights = torch.randn(70, 100, generator=torch.Generator().manual_seed(0))
    assert (round_trip(precision, weights) - weights).norm() <= error * weights.norm()


def test_the_documented_q4_layout():
    weights = torch.zeros(32, 32)
    weights[1, 8] = -8
    weights[1, 13] = 3
    block = to_blocks(Precision.Q4, weights)[0, 0]
    assert block[:64].view(torch.float16)[1] == 1
    assert block[64 + 128 + 4 :][:4].tolist() == [0x80, 0xB8, 0x88, 0x88]


def test_blocks_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="expected blocks"):
        Matrix(Precision.Q8, 64, 32, to_blocks(Precision.Q8, torch.zeros(32, 32)))
