import contextlib
import random
import struct

import pytest
import torch

from engines.errors import ModelError
from engines.formats.gguf.header import READ_AHEAD, read_header
from engines.formats.gguf.model import GgufModel
from tests.support.ggufs import checkpoint_tensors, open_gguf

NAME = "model.gguf"


class Memory:
    """One file, which may claim to go on with zeros."""

    def __init__(self, data, size=0):
        self.data = bytes(data)
        self.sizes = {NAME: size or len(data)}
        self.reads = []

    def read(self, name, offset, length, keep=False):
        assert 0 <= offset < offset + length <= self.sizes[name]
        assert length < 100_000_000
        self.reads.append((offset, length, keep))
        return bytearray(self.data[offset : offset + length].ljust(length, b"\0"))


def header_length(data):
    return min(entry.offset for entry in read_header(Memory(data)).tensors.values())


def test_a_large_header_takes_a_few_kept_reads_and_weights_are_not_kept(write):
    data = write(metadata={"general.tags": [f"token {n}" for n in range(100_000)]}).read_bytes()
    files = Memory(data, size=2**32)
    model = GgufModel(files)
    assert len(files.reads) <= 6
    assert all(keep for _, _, keep in files.reads)
    assert sum(length for _, length, _ in files.reads) <= header_length(data) + READ_AHEAD
    model.rows("model.norm.weight", 0, 4)
    assert not files.reads[-1][2]


@pytest.mark.parametrize("options", [{"split_max_tensors": 8}, {"metadata": {"general.alignment": 256}}])
def test_split_and_realigned_files_give_the_same_tensors(source, write, options):
    model = open_gguf(write(**options))
    for name, tensor in checkpoint_tensors(source).items():
        assert torch.equal(model.rows(name, 0, len(tensor)), tensor)


def test_a_split_file_needs_each_part_in_its_place(write):
    first, second, third = sorted(write(split_max_tensors=8).parent.iterdir())
    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match="should be part 3 of 3, but holds part 2"):
        open_gguf(first)
    third.unlink()
    with pytest.raises(ModelError, match=r"in 3 file\(s\), but there are 2"):
        open_gguf(first)


def start(version=3, tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"tjgg", "older than GGUF"),
        (start(version=1), "version 1"),
        (start(version=4), "version 4"),
        (start(version=3 << 24), "big-endian"),
        (start(tensors=2**40), "claims 1099511627776 tensors"),
        (start() + struct.pack("<Q", 2**32), "a name of 4294967296 bytes"),
        (start() + KEY + struct.pack("<IQ", 8, 2**32), "header is over"),
        (start() + KEY + struct.pack("<IIQ", 9, 8, 2**30), "header is over"),
        (start() + KEY + struct.pack("<IIQ", 9, 6, 2**63), "runs past its end"),
        (start() + KEY + struct.pack("<IIQ", 9, 9, 1), "values of type 9"),
        (start(tensors=1, keys=0) + KEY + struct.pack("<IQI", 1, 32, 999), "unknown GGML type 999"),
        (start(tensors=1, keys=0) + KEY + struct.pack("<IQI", 1, 33, 2), "can't be Q4_0"),
    ],
)
def test_a_bad_header_in_a_huge_file_is_refused_after_one_read(data, message):
    files = Memory(data, size=2**36)
    with pytest.raises(ModelError, match=message):
        GgufModel(files)
    assert len(files.reads) == 1


def test_a_file_cut_anywhere_is_refused(write):
    data = write(types="Q4_0").read_bytes()
    rng = random.Random(0)
    for cut in [*range(30), *rng.sample(range(header_length(data)), 200), len(data) // 2, len(data) - 32]:
        with pytest.raises(ModelError, match=r"cut short|not a GGUF file"):
            GgufModel(Memory(data[:cut]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from dequantizing bytes that aren't weights
def test_a_damaged_header_gives_a_model_or_a_model_error(write):
    data = write(types="Q4_0").read_bytes()
    rng = random.Random(0)
    length = header_length(data)
    for _ in range(1000):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(rng.choice([1000, length]))  # the settings come first
            patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(13)]), bytes(4), b"\xff" * 8])
            damaged[at : at + len(patch)] = patch
        with contextlib.suppress(ModelError):
            model = GgufModel(Memory(damaged))
            model.rows(rng.choice(list(model.entries)), 1, 5)
            model.text_files()


def test_a_key_of_any_type_gives_a_model_or_a_model_error(write):
    header = read_header(Memory(write().read_bytes()))
    optional = ["split.count", "tokenizer.ggml.merges", "llama.rope.scaling.factor", "llama.expert_count"]
    rng = random.Random(0)
    for key in [*header.metadata.unread(), *optional]:
        for value in rng.sample([0, -1, 2**31 - 1, float("nan"), True, "x", ["x"], [1, 2], [0.5]], 2):
            if key != "general.architecture":
                with contextlib.suppress(ModelError):
                    open_gguf(write(metadata={key: value})).text_files()
