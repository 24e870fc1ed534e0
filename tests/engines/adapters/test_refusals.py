"""What isn't implemented, or isn't for this base, is refused by name."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from engines.adapters.config import read_config
from engines.adapters.names import same_base
from engines.adapters.peft import WEIGHTS, Peft
from engines.adapters.sites import layer_bytes
from engines.errors import ModelError
from engines.native.config import read_config as read_base
from engines.precision import Precision
from tests.support.adapters import edit_config, random_adapter
from tests.support.shards import Folder, Model, core_backend

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return random_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "it")


def test_every_default_of_peft_is_accepted_and_means_the_same():
    theirs = LoraConfig()
    ours = read_config(json.loads(json.dumps(theirs.to_dict())))
    assert ours == read_config({"peft_type": "LORA"})
    assert (ours.r, ours.lora_alpha) == (theirs.r, theirs.lora_alpha)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("layer_replication", [[0, 2], [1, 4]]),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("an_option_of_next_year", {"on": True}),
        ("r", 0),
        ("r", "8"),
        ("lora_alpha", float("nan")),
        ("use_rslora", "no"),
        ("rank_pattern", ["q_proj"]),
        ("layers_to_transform", "all"),
    ],
)
def test_an_option(folder, key, value):
    with pytest.raises(ModelError, match=rf"adapter_config.json.* {key}\b"):
        Peft(Folder(edit_config(folder, **{key: value})))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 4}, r"has shape \[8, \d+\], but adapter_config.json gives it rank 4"),
        ({"alpha_pattern": {"(": 1}}, "can't be used"),
        ({"target_modules": "(?au).*_proj"}, "can't be used"),
        ({"target_modules": ["c_attn"]}, "no weights for the modules"),
    ],
)
def test_a_config_that_does_not_fit_its_weights(folder, changes, message):
    with pytest.raises(ModelError, match=message):
        Peft(Folder(edit_config(folder, **changes)))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{QUERIES}.lora_magnitude_vector", torch.ones(64), "lora_magnitude_vector is not implemented"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(8, 9), "lora_embedding_A is not"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(8, 64), "LoRA on lm_head is not"),
        ("model.layers.0.mlp.experts.3.up_proj.lora_A.weight", torch.ones(8, 64), "experts.3.up_proj is not"),
        (f"{QUERIES}.lora_B.weight", None, "q_proj has no lora_B"),
        (f"{QUERIES}.lora_A.weight", torch.ones(8, 64, dtype=torch.int8), "lora_A is I8"),
        (
            f"{QUERIES}.lora_A.weight",
            torch.full((8, 64), torch.nan),
            "q_proj.a holds values that are not finite",
        ),
    ],
)
def test_a_tensor(folder, name, tensor, message):
    tensors = load_file(folder / WEIGHTS) | {name: tensor}
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / WEIGHTS)
    with pytest.raises(ModelError, match=message):
        Peft(Folder(edit_config(folder, target_modules="all-linear"))).part(0)


def test_a_file_that_is_cut_short_or_pickled(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        Peft(Folder(folder))
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    files = Folder(folder)
    with pytest.raises(ModelError, match=r"adapter_model\.bin is a pickle"):
        Peft(files)
    assert {name for name, *_ in files.reads} == {"adapter_config.json"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "it adapts layer 3"),
        ({"num_key_value_heads": 4}, "k_proj in layer 3 is 32 by 64, and the model's is 64 by 64"),
        ({"model_type": "mixtral"}, "layer 3 has no mlp.down_proj"),
    ],
)
def test_a_base_of_another_shape(tiny, original, changes, message):
    config = read_base(json.loads((tiny / "config.json").read_text()) | changes)
    with pytest.raises(ModelError, match=f"another base: .*{message}"):
        layer_bytes(config.lora_sites, 3, Peft(Folder(original)).shapes(3))


def test_the_counted_bytes_are_those_held(tiny, original):
    peft = Peft(Folder(original))
    model = Model(tiny, Precision.Q8)
    held = model.ring(core_backend())[0].adapters.prepare([(0, peft.part(0))])
    size = sum(update.arrays[0].nbytes for update in held.values())
    assert 0 <= size - model.engine.lora_bytes(0, peft.shapes(0)) <= 4 * 256  # the headers


@pytest.mark.parametrize(
    ("recorded", "name", "folder", "same"),
    [
        ("", "anything", "", True),
        ("org/Model-1B-Instruct", "org/Model-1B-Instruct", "", True),
        ("org/Model-1B", "org/Model-1B-Instruct", "", False),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2-7B", "", False),
        ("org/Model-1.5B", "org/Model-15B", "", False),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "meta-llama/Llama-3.1-8B-Instruct", "", True),
        ("Qwen/Qwen3-4B", "someone/Qwen_Qwen3-4B-GGUF:Q4_K_M", "", True),
        ("Qwen/Qwen3-4B", "qwen3-4b.Q8_0", "/models", True),
        ("C:\\models\\tiny\\", "tiny", "/srv/tiny", True),
        ("org/Model", "12fd25f7", "/hub/models--org--Model/snapshots/12fd25f7", True),
        ("/hub/models--org--Model/snapshots/12fd25f7", "org/Other", "", False),
        ("/runs/1/tiny", "other", "/runs/1/other", False),
    ],
)
def test_a_base_of_another_name(recorded, name, folder, same):
    assert same_base(recorded, (name, folder)) == same
