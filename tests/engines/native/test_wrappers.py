"""The text part of a multimodal checkpoint, against transformers' whole model on text alone."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from engines.errors import ModelError
from engines.native.wrappers import WRAPPERS
from engines.precision import Precision
from engines.select import open_model
from tests.support.families import MULTIMODAL, multimodal_model
from tests.support.models import VOCAB, edit_config
from tests.support.shards import Folder, Model, core_backend

TOKENS = random.Random(0).choices(range(VOCAB), k=70)


def expected_logits(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    return model(input_ids=torch.tensor([TOKENS])).logits[0].detach()


def assert_gives(folder, expected, engine="native"):
    model = Model(folder, Precision.F32)
    assert model.engine.name == engine
    logits = model.ring(core_backend()).logits(TOKENS, chunk=30)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_every_wrapper_is_tested():
    assert {name.split()[0] for name in MULTIMODAL} >= WRAPPERS.keys()


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_part_gives_the_whole_models_logits(tmp_path, name):
    folder = multimodal_model(tmp_path, name)
    assert_gives(folder, expected_logits(folder), "transformers" if name == "llava olmo2" else "native")


def test_qwen2_vl_with_its_settings_at_the_top_as_it_was_published(tmp_path):
    def flatten(config):
        config |= config.pop("text_config") | {"model_type": "qwen2_vl"}
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}

    edit_config(multimodal_model(tmp_path, "qwen2_vl"), flatten)
    assert_gives(tmp_path, expected_logits(tmp_path))


def test_qwen3_vls_experts_by_input_as_they_were_published(tmp_path):
    expected = expected_logits(multimodal_model(tmp_path, "qwen3_vl_moe"))
    for _ in range(2):  # one layout and then the other
        tensors = load_file(tmp_path / "model.safetensors")
        turned = {
            name: (t.mT if ".experts." in name else t).contiguous().clone() for name, t in tensors.items()
        }
        save_file(turned, tmp_path / "model.safetensors")
        assert_gives(tmp_path, expected)


@pytest.mark.parametrize(
    ("name", "engine"), [("gemma4", "transformers"), ("qwen3_5", "transformers"), ("mistral3", "native")]
)
def test_only_what_the_release_ran_on_transformers_can_stay_there(tmp_path, name, engine):
    files = Folder(multimodal_model(tmp_path, name))
    assert open_model(name, files, on_transformers=True).engine.name == engine
    assert open_model(name, files).engine.capabilities.replaces_transformers == (engine == "transformers")


def test_a_model_whose_prompt_attends_both_ways_is_refused(tmp_path):
    edit_config(multimodal_model(tmp_path, "gemma3"), lambda config: config.update(model_type="paligemma"))
    with pytest.raises(ModelError, match="paligemma is not a text generator"):
        Model(tmp_path, Precision.F32)
