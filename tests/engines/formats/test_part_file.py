"""The file of a part, against the `safetensors` package and the checksum's description."""

import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from engines.formats.part_file import ALIGNMENT, CHUNK, DamagedPart, map_part, write_part
from engines.formats.pieces import Pieces


def written(path, tensors):
    with path.open("wb") as file:
        write_part(file, tensors)
    return path


def test_pieces_and_uneven_tensors_come_back_from_both_readers(tmp_path):
    generator = torch.Generator().manual_seed(0)
    stack = torch.randint(256, (3, CHUNK - ALIGNMENT), dtype=torch.uint8, generator=generator)
    tensors = {"odd": torch.arange(3).bfloat16(), "scalar": torch.tensor(2.0), "norm": torch.arange(32.0)}
    path = written(tmp_path / "part", tensors | {"stack": Pieces(tuple(stack.shape), iter(stack))})
    mapped = map_part(path, verify=True)
    for found in (mapped, load_file(path)):
        torch.testing.assert_close(found, tensors | {"stack": stack}, atol=0, rtol=0)
    assert mapped["stack"].data_ptr() % ALIGNMENT == 0


def test_the_checksum_is_the_documented_one(tmp_path):
    path = written(tmp_path / "part", {"b": torch.zeros(2, 3), "a": torch.zeros(1)})
    with safe_open(path, "pt") as file:
        checksum = zlib.crc32(b"a 0 [1]" + bytes(4) + b"b 4 [2, 3]" + bytes(24))
        assert file.metadata() == {"ringlet_format": "1", "crc32": str(checksum)}


def test_any_flipped_bit_or_changed_length_is_noticed(tmp_path):
    path = written(tmp_path / "part", {"a": torch.ones(2, 3), "b": torch.ones(5, dtype=torch.uint8)})
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for data in [*flipped, b"", sound[:5], sound[:-1], sound + b" "]:
        path.write_bytes(data)
        with pytest.raises(DamagedPart):
            map_part(path, verify=True)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"a": torch.ones(1)}, None, "its format is None"),
        ({"a": torch.ones(1)}, {"ringlet_format": "2"}, "its format is 2"),
        ({"a": torch.ones(1, dtype=torch.int32)}, {"ringlet_format": "1"}, "is I32"),
        ({"a": torch.ones(0)}, {"ringlet_format": "1"}, r"shape \[0\]"),
        ({}, {"ringlet_format": "1"}, "no tensors"),
    ],
)
def test_another_safetensors_file_is_not_a_part(tmp_path, tensors, metadata, message):
    save_file(tensors, tmp_path / "part", metadata)
    with pytest.raises(DamagedPart, match=message):
        map_part(tmp_path / "part", verify=False)
