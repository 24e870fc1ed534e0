import gguf
import pytest
import torch

from engines.formats.gguf.model import GgufModel
from tests.support.ggufs import checkpoint_tensors, open_gguf
from tests.support.shards import Folder

LAYER = "model.layers.1."


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("F32", torch.float32),
        ("F16", torch.float16),
        ("BF16", torch.bfloat16),
        ("Q8_0", torch.float32),
        ("Q4_0", torch.float32),
    ],
)
def test_any_rows_come_in_hugging_faces_order(source, write, kind, dtype):
    model = open_gguf(write(types=kind))
    tensors = checkpoint_tensors(source)
    assert model.file_type == kind.lower()
    for part in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj"):
        name = f"{LAYER}{part}.weight"
        ggml_type = gguf.GGMLQuantizationType[kind]
        assert (model.entries[name].dtype, model.entries[name].shape) == (kind, tensors[name].shape)
        stored = gguf.quantize(tensors[name].numpy(), ggml_type)
        raw = torch.from_numpy(stored.view("u1"))
        values = torch.from_numpy(gguf.dequantize(stored, ggml_type))
        for start, end in [(0, len(raw)), (0, 1), (3, 9), (15, 17), (7, 32), (16, 32), (31, 32), (5, 5)]:
            assert torch.equal(model.raw_rows(name, start, end), raw[start:end])
            rows = model.rows(name, start, end)
            assert rows.dtype == dtype
            assert torch.equal(rows.float(), values[start:end])


def test_rows_cost_only_the_heads_that_hold_them(write):
    files = Folder(write().parent)
    GgufModel(files).rows(f"{LAYER}self_attn.q_proj.weight", 17, 20)
    assert files.reads[-1][2] == 16 * 64 * 4


@pytest.mark.parametrize(("number", "name"), [(15, "q4_k_m"), (None, "q8_0"), (999, "q8_0")])
def test_the_file_type_is_the_named_or_the_commonest_one(write, number, name):
    assert open_gguf(write(types="Q8_0", metadata={"general.file_type": number})).file_type == name
