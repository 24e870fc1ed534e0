import pytest
import torch

from engines.backends.quantize import to_blocks
from engines.formats.ggml import GGML_FORMATS, row_bytes
from engines.formats.matrix import Matrix
from engines.formats.to_ggml import to_ggml
from engines.precision import Precision
from tests.support.ggml_rows import dequantized, ggml_matrix, random_ggml


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_a_ggufs_rows_come_back_byte_for_byte(name):
    raw = random_ggml(name, 37, 512)
    assert raw.shape[1] == row_bytes(GGML_FORMATS[name], 512)
    assert to_ggml(ggml_matrix(name, raw))[:37].equal(raw)


@pytest.mark.parametrize(("name", "form"), [("Q4_0", Precision.Q4), ("Q8_0", Precision.Q8)])
def test_our_own_quantized_blocks_keep_their_values(name, form):
    weights = torch.randn(37, 70, generator=torch.Generator().manual_seed(0))
    matrix = Matrix(form, 37, 70, to_blocks(form, weights))
    assert dequantized(name, to_ggml(matrix))[:37, :70].equal(matrix.rows(torch.arange(37)))
