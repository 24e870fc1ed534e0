"""An mmproj gives the encoder that the checkpoint does, and a faulty one costs only images."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engines.errors import ModelError, ReadError
from engines.formats.pieces import whole
from engines.select import open_model
from tests.support.mmproj import write_decoder, write_mmproj
from tests.support.shards import Folder
from tests.support.vision import seeing_model


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    folder = seeing_model(tmp_path_factory.mktemp("mmproj") / "seer", "idefics3")
    write_decoder(folder, folder.with_name("decoder") / "seer.gguf")
    return folder


def vision_with(seer, mmproj):
    return open_model("seer", Folder(seer.with_name("decoder")), mmproj=Folder(mmproj.parent)).vision


def tensors_of(vision):
    return {name: whole(tensor) for name, tensor in vision.encoder(exact=True).convert().items()}


def swapped(tensors):
    other = {"up": "down", "down": "up"}
    names = {name: name.split(".") for name in tensors}
    return {
        ".".join(
            f"ffn_{other[part[4:]]}" if part.startswith("ffn_") else part for part in names[name]
        ): values
        for name, values in tensors.items()
    }


def with_audio(tensors):
    return tensors | {"a.blk.0.ln1.weight": np.ones(4, np.float32), "mm.a.fc.weight": np.ones(4, np.float32)}


@pytest.mark.parametrize("edit", [dict, swapped, with_audio])
def test_the_encoder_has_the_checkpoints_bytes(seer, tmp_path, edit):
    expected = tensors_of(open_model("seer", Folder(seer)).vision)
    got = tensors_of(vision_with(seer, write_mmproj(seer, tmp_path / "mmproj.gguf", edit=edit)))
    assert got.keys() == expected.keys()
    assert all(torch.equal(got[name], expected[name]) for name in expected)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_smaller_types_are_widened(seer, tmp_path, kind):
    expected = tensors_of(open_model("seer", Folder(seer)).vision)
    got = tensors_of(vision_with(seer, write_mmproj(seer, tmp_path / "mmproj.gguf", kind)))
    for name, tensor in expected.items():
        torch.testing.assert_close(
            got[name].view(torch.float32), tensor.view(torch.float32), atol=0.02, rtol=0
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"clip.projector_type": "ldp"}}, "its projector is of type 'ldp'"),
        (
            {"metadata": {"clip.projector_type": "gemma3"}},
            "it is another model's, of type gemma3 and width 64",
        ),
        ({"metadata": {"clip.vision.projection_dim": 576}}, "it is another model's"),
        ({"metadata": {"clip.vision.image_size": 1 << 30}}, "its image encoder's sizes can't be right"),
        ({"metadata": {"clip.vision.patch_size": None}}, "the GGUF file has no clip.vision.patch_size"),
        (
            {"edit": lambda all: all | {"v.class_embd": np.ones(4, np.float32)}},
            "its tensor v.class_embd is not",
        ),
    ],
)
def test_one_that_cant_be_used_says_why(seer, tmp_path, options, message):
    reason = vision_with(seer, write_mmproj(seer, tmp_path / "mmproj.gguf", **options))
    assert reason.startswith(f"mmproj.gguf can't be used: {message}")


@pytest.mark.parametrize("name", ["mistral3", "qwen3_vl", "gemma3", "gemma4"])
def test_a_damaged_header_never_stops_the_model(tmp_path, name):
    seer = seeing_model(tmp_path / "seer", name)
    write_decoder(seer, tmp_path / "decoder/seer.gguf")
    path = write_mmproj(seer, tmp_path / "mmproj/mmproj.gguf")
    sound = path.read_bytes()
    rng = random.Random(0)
    refusals = 0
    for _ in range(150):
        damaged = bytearray(sound)
        damaged[rng.randrange(rng.choice([700, 3000]))] = rng.choice([0, 1, 255, rng.randrange(256)])
        path.write_bytes(damaged)
        vision = vision_with(seer, path)
        refusals += isinstance(vision, str)
        assert isinstance(vision, str) or vision.memory(False, "core") > 0
    assert refusals > 30


def test_a_missing_tensor_is_named_when_the_encoder_loads(seer, tmp_path):
    def without_projector(tensors):
        return {name: values for name, values in tensors.items() if not name.startswith("mm.")}

    vision = vision_with(seer, write_mmproj(seer, tmp_path / "mmproj.gguf", edit=without_projector))
    with pytest.raises(ModelError, match="no tensor connector"):
        vision.encoder(exact=True)


def test_one_that_is_out_of_reach_is_not_taken_for_a_faulty_one(seer):
    def read(*_, **__):
        raise ReadError("the hub is away")

    away = SimpleNamespace(sizes={"mmproj.gguf": 1000}, read=read)
    with pytest.raises(ReadError):
        open_model("seer", Folder(seer.with_name("decoder")), mmproj=away)
