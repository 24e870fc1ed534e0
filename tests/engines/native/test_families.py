"""A tiny random model of each family, split over three stages, against transformers."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engines.backends.devices import open_backend
from engines.batch import Batch
from engines.precision import Precision
from tests.support.families import FAMILIES, family_model
from tests.support.models import VOCAB, edit_config, reference, tiny_config
from tests.support.shards import Model, oracle_backend, span

TOKENS = random.Random(0).choices(range(VOCAB), k=100)  # past every window and RoPE threshold


def assert_gives(folder, expected, tokens=TOKENS):
    model = Model(folder, Precision.F32)
    assert model.engine.name == "native"
    cuts = [cut for cut in (1, 3) if cut in model.engine.config.cuts]
    for backend in (open_backend("cpu", 1), oracle_backend(), open_backend("cpu", 1, "torch")):
        torch.testing.assert_close(
            model.ring(backend, cuts=cuts).logits(tokens, 23), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_f32_gives_transformers_logits(tmp_path, family):
    assert_gives(family_model(tmp_path, family), reference(tmp_path)(torch.tensor([TOKENS])).logits[0])


def test_longrope_keeps_its_short_factors_up_to_the_threshold(tmp_path):
    folder = family_model(tmp_path, "phi3 longrope")
    assert_gives(folder, reference(folder)(torch.tensor([TOKENS[:32]])).logits[0], TOKENS[:32])


@pytest.mark.parametrize("family", [name for name in FAMILIES if " " not in name])
def test_keys_that_a_config_leaves_out_have_transformers_defaults(tmp_path, family):
    kept = (
        "model_type",
        "size",
        "heads",
        "num_hidden",
        "head_dim",
        "num_local",
        "num_experts",
        "window",
        "rank",
        "per_layer_config",
        "shared_layers",
        "double_wide",
        "k_eq_v",
        "n_routed",
        "first_k_dense",
        "group",
        "token",
    )

    def strip(config):
        uneven = ("layer_types",) if "per_layer_config" in config else ()  # the tensors' shapes follow it
        for key in [key for key in config if not any(word in key for word in kept + uneven)]:
            del config[key]

    edit_config(family_model(tmp_path, family), strip)
    assert_gives(tmp_path, reference(tmp_path)(torch.tensor([TOKENS])).logits[0])


def test_gemma_3_with_a_vision_tower_and_an_old_config(tmp_path):
    folder = family_model(tmp_path, "gemma3")

    def make_old(config):
        del config["rope_parameters"], config["layer_types"]
        config |= {"rope_theta": 900, "rope_local_base_freq": 70, "sliding_window_pattern": 2}
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}

    edit_config(folder, make_old)
    expected = reference(folder)(torch.tensor([TOKENS])).logits[0]
    tensors = {
        f"language_model.{name}": t.clone() for name, t in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.weight": torch.zeros(3)}, folder / "model.safetensors")
    edit_config(folder, lambda config: config.update(text_config=dict(config), model_type="gemma3"))
    assert_gives(folder, expected)


@pytest.mark.parametrize(("shared_layers", "cuts"), [(3, (1,)), (1, (1, 2)), (0, (1, 2, 3, 4, 5))])
def test_gemma_4_splits_wherever_no_state_is_shared_across(tmp_path, shared_layers, cuts):
    model = Model(family_model(tmp_path, "gemma4", num_kv_shared_layers=shared_layers), Precision.Q4)
    backend = open_backend("cpu", 1)
    assert model.engine.capabilities.cuts == cuts
    ring = model.ring(backend, cuts=cuts)
    assert torch.equal(ring.logits(TOKENS, chunk=33), model.ring(backend).logits(TOKENS))
    sent = ring[0].forward(TOKENS[:3], Batch((span(0, 3, wanted=0),)))
    assert (sent.rows, sent.width) == (3, model.engine.config.width + 5 * 32)
    for cut in range(cuts[-1] + 1, 6):
        with pytest.raises(ValueError, match=f"before layer {cut}: its layers share state"):
            model.ring(backend, cuts=[cut])


def test_gemma_4_with_the_keys_that_it_was_published_with(tmp_path):
    def publish(config):
        del config["per_layer_config"]
        config |= {
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
        }

    edit_config(family_model(tmp_path, "gemma4 large"), publish)
    assert_gives(tmp_path, reference(tmp_path)(torch.tensor([TOKENS])).logits[0])


def test_experts_saved_as_one_stack(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(transformers.MixtralConfig)).eval()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_gives(tmp_path, model(torch.tensor([TOKENS])).logits[0].detach())


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "granitemoe", "qwen2", "qwen3_moe", "phi3 longrope"])
def test_the_same_bits_in_any_split_chunk_or_instruction_set(tmp_path, open_core, family):
    model = Model(family_model(tmp_path, family), Precision.Q4)
    backend = open_core(2)
    whole = model.ring(
        open_core() if backend.kernels == "portable" else open_backend("cpu", 1), pages=8
    ).logits(TOKENS)
    assert torch.equal(model.ring(backend, cuts=[2], pages=8).logits(TOKENS, chunk=33), whole)
