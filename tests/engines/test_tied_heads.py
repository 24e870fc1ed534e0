"""However a checkpoint stores its embedding and its output matrix, the logits are transformers'."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engines.errors import ModelError
from engines.formats.checkpoint import Safetensors
from engines.hf.engine import HfEngine
from engines.native.config import read_config
from engines.native.engine import NativeEngine
from engines.precision import Precision
from tests.support.families import family_model
from tests.support.models import VOCAB, edit_config, reference, tiny_llama
from tests.support.shards import Folder, Model, convert_whole, core_backend

TOKENS = random.Random(0).choices(range(VOCAB), k=20)
EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
STORAGES = {
    "both": lambda tensors: tensors,
    "two copies": lambda tensors: tensors | {OUTPUT: tensors[EMBEDDING].clone()},
    "embedding": lambda tensors: {name: t for name, t in tensors.items() if name != OUTPUT},
    "output": lambda tensors: {name: t for name, t in tensors.items() if name != EMBEDDING},
}


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def stored(folder, family, storage, flag):
    edit_tensors(family_model(folder, family, tie_word_embeddings=False), STORAGES[storage])
    edit_config(folder, lambda config: config.pop("tie_word_embeddings"))
    if flag is not None:
        edit_config(folder, lambda config: config.update(tie_word_embeddings=flag))
    return folder


def on_engine(folder, engine):
    model = Model(folder, Precision.F32)
    if engine == "transformers":
        model.engine = HfEngine(json.loads((folder / "config.json").read_text()), Safetensors(Folder(folder)))
    assert model.engine.name == engine
    return model


def assert_same_logits(model, expected):
    actual = model.ring(core_backend(), cuts=[2]).logits(TOKENS)
    torch.testing.assert_close(actual, expected(torch.tensor([TOKENS])).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize(
    ("family", "storage", "flag"),
    [
        *(("llama", storage, True) for storage in STORAGES),
        ("llama", "both", None),
        ("gemma3", "both", None),
        ("gemma3", "output", None),
    ],
)
def test_each_way_of_storing_them_gives_transformers_logits(tmp_path, engine, family, storage, flag):
    folder = stored(tmp_path, family, storage, flag)
    assert_same_logits(on_engine(folder, engine), reference(folder))


@pytest.mark.parametrize("engine", [HfEngine, lambda config, files: NativeEngine(read_config(config), files)])
@pytest.mark.parametrize(("storage", "missing"), [("embedding", OUTPUT), ("output", EMBEDDING)])
@pytest.mark.parametrize("flag", [False, None])
def test_an_untied_matrix_that_is_missing_is_refused_by_name(tmp_path, engine, storage, missing, flag):
    folder = stored(tmp_path, "llama", storage, flag)  # transformers would fill it with noise
    with pytest.raises(ModelError, match=f"no tensor {missing}"):
        engine(json.loads((folder / "config.json").read_text()), Safetensors(Folder(folder)))


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize(("storage", "inner"), [("embedding", False), ("both", True), ("both", False)])
def test_a_wrapper_ties_whatever_its_text_config_says(tmp_path, engine, storage, inner):
    text = json.loads((family_model(tmp_path, "gemma3") / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text | {"tie_word_embeddings": inner}, vision_config=vision, tie_word_embeddings=False
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.pop("tie_word_embeddings"))
    if storage == "embedding":
        edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if OUTPUT not in name})
    assert_same_logits(on_engine(tmp_path, engine), reference(tmp_path))


def test_a_decoder_saved_without_its_wrapper_loads(tmp_path):
    folder = stored(tmp_path, "llama", "embedding", True)
    edit_tensors(folder, lambda tensors: {name.removeprefix("model."): t for name, t in tensors.items()})
    assert_same_logits(on_engine(folder, "native"), reference(folder))


@pytest.mark.parametrize(
    ("storage", "flag", "name", "matrices"),
    [
        ("embedding", True, "head", {"embedding.0"}),
        ("two copies", True, "head", {"embedding.0"}),
        ("both", False, "head", {"embedding.0", "output.0"}),
        ("both", True, "head-untied", {"embedding.0", "output.0"}),
    ],
)
def test_only_a_head_that_the_release_stored_wrongly_has_a_new_name(tmp_path, storage, flag, name, matrices):
    engine = Model(stored(tmp_path, "llama", storage, flag), Precision.Q8).engine
    head = convert_whole(engine, "head", Precision.Q8)
    assert (engine.stored_name("head"), engine.stored_name("layer-0")) == (name, "layer-0")
    assert head.keys() == {"norm", *matrices}
    assert engine.footprint(Precision.Q8, 1, "core").head == sum(tensor.nbytes for tensor in head.values())


def test_copies_that_differ_only_where_they_were_not_sampled_are_refused(tmp_path):
    def change_one_row(tensors):
        tensors[OUTPUT] = tensors[EMBEDDING].clone()
        tensors[OUTPUT][100] += 1
        return tensors

    edit_tensors(tiny_llama(tmp_path, vocab_size=2000, tie_word_embeddings=True), change_one_row)
    with pytest.raises(ModelError, match="set tie_word_embeddings to false"):
        Model(tmp_path, Precision.F32).part("head")
