import contextlib
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save, save_file

from engines.errors import ModelError
from engines.formats.checkpoint import Safetensors, read_header
from engines.precision import Precision
from engines.select import engine_for
from tests.support.shards import Folder, convert_whole

NORM = "model.norm.weight"


def engine(tiny, files):
    return engine_for(json.loads((tiny / "config.json").read_text()), Safetensors(files))


def test_rows_equal_the_safetensors_packages(tiny):
    checkpoint = Safetensors(Folder(tiny))
    for name, tensor in load_file(tiny / "model.safetensors").items():
        assert torch.equal(checkpoint.rows(name, 3, 9), tensor[3:9])


def test_a_part_reads_only_its_own_tensors(tiny):
    files = Folder(tiny)
    convert_whole(engine(tiny, files), "layer-2", Precision.Q4)
    own = [t for name, t in load_file(tiny / "model.safetensors").items() if ".layers.2." in name]
    assert sum(length for _, _, length in files.reads[2:]) == sum(tensor.nbytes for tensor in own)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"no tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: torch.ones(63)}), r"shape \[63\]"),
        (lambda tensors: tensors.update({NORM: torch.ones(64, dtype=torch.int8)}), "is I8"),
        (lambda tensors: tensors[NORM].fill_(torch.nan), "not finite"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, change, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(tiny / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        convert_whole(engine(tiny, Folder(tmp_path)), "head", Precision.F32)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file_is_refused_before_any_weights_are_read(tiny, tmp_path, keep):
    (tmp_path / "model.safetensors").write_bytes((tiny / "model.safetensors").read_bytes()[:keep])
    with pytest.raises(ModelError, match="cut short" if keep else "is empty"):
        Safetensors(Folder(tmp_path))


def test_pickled_weights_are_never_opened(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"anything")
    with pytest.raises(ModelError, match="only safetensors"):
        Safetensors(Folder(tmp_path))


@given(st.lists(st.tuples(st.integers(0, 130), st.sampled_from(b'0189-."[]{},\0\xff')), max_size=4))
def test_a_damaged_header_gives_a_model_error_or_entries_inside_the_file(changes):
    data = bytearray(save({"a": torch.zeros(2, 3), "b": torch.zeros(4)}))
    for index, byte in changes:
        data[index] = byte
    with contextlib.suppress(ModelError):
        entries, _ = read_header("file", len(data), lambda at, length: data[at : at + length])
        assert all(8 <= e.offset <= e.offset + e.length <= len(data) for e in entries.values())
