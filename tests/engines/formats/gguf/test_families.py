import numpy as np
import pytest
import torch
from transformers import AutoConfig

from engines.errors import ModelError
from tests.support.families import family_model
from tests.support.ggufs import checkpoint_tensors, open_gguf, reference_of, write_gguf
from tests.support.models import random_model, save, tiny_config

ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 32.0, "rope_theta": 100.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [1.0, 2, 3, 4, 5, 6]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.1, "beta_fast": 2.0}},
    ),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 300.0}},
        },
    ),
    "phi3": ("phi3", {"sliding_window": 8}),
    "phi3 longrope": ("phi3", {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, **ORIGINAL}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 3, "tie_word_embeddings": True}),
}


def original(case, **changes):
    model_type, settings = CASES[case]
    settings = {"num_hidden_layers": 2} | settings | changes
    return random_model(tiny_config(lambda **values: AutoConfig.for_model(model_type, **values), **settings))


def convert(model, folder, **options):
    (folder / "gguf").mkdir()
    return open_gguf(write_gguf(save(model, folder / "source"), folder / "gguf" / "model.gguf", **options))


@pytest.mark.parametrize("case", CASES)
def test_tensors_and_logits_equal_the_originals(case, tmp_path):
    expected = original(case)
    model = convert(expected, tmp_path)
    tensors = checkpoint_tensors(tmp_path / "source")
    assert model.entries.keys() == tensors.keys()
    for name, tensor in tensors.items():
        torch.testing.assert_close(model.rows(name, 0, len(tensor)), tensor, rtol=0, atol=2e-7)
    assert model.config["model_type"] == expected.config.model_type
    actual = reference_of(model)
    for length in (12, 40):  # either side of longrope's switch
        tokens = torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(actual(tokens).logits, expected(tokens).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("case", "layers", "period"), [("gemma2", 46, 2), ("gemma3", 62, 6)])
def test_gemmas_unstored_settings_follow_from_its_depth(case, layers, period, tmp_path):
    unstored = {f"{case}.attention.scale": None, f"{case}.attention.sliding_window_pattern": None}
    small = {"hidden_size": 16, "intermediate_size": 2, "head_dim": 2, "num_hidden_layers": layers}
    config = convert(original(case, **small), tmp_path, metadata=unstored).config
    assert config["query_pre_attn_scalar"] == 16 // 4
    full = [layer for layer, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    assert full == list(range(period - 1, layers, period))


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("qwen3", "qwen3.rope.freq_base"),
        ("gemma3", "gemma3.rope.freq_base"),
        ("mixtral", "llama.rope.freq_base"),
        ("ministral3", "mistral3.rope.freq_base"),
        ("ministral3", "mistral3.rope.scaling.factor"),
        ("ministral3", "mistral3.rope.scaling.original_context_length"),
        ("ministral3", "mistral3.rope.scaling.yarn_log_multiplier"),
        ("ministral3", "mistral3.attention.temperature_scale"),
    ],
)
def test_a_missing_rope_key_is_never_guessed(tmp_path, family, key):
    source = family_model(tmp_path / "source", family, use_sliding_window=False)
    with pytest.raises(ModelError, match=f"has no {key}"):
        open_gguf(write_gguf(source, tmp_path / "model.gguf", metadata={key: None}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope.freq_base": None, "rope.global.freq_base": 1e6}, r"has no gemma3\.rope\.freq_base"),
        ({"rope.freq_base_swa": None, "rope.local.freq_base": 5e4}, r"rope\.local\.freq_base = 50000"),
    ],
)
def test_ollamas_own_names_for_ropes_bases_are_refused(tmp_path, keys, message):
    source = family_model(tmp_path / "source", "gemma3")
    metadata = {f"gemma3.{key}": value for key, value in keys.items()}
    with pytest.raises(ModelError, match=message):
        open_gguf(write_gguf(source, tmp_path / "model.gguf", metadata=metadata))


@pytest.mark.parametrize(("case", "architecture"), [("qwen2", "qwen2vl"), ("qwen3moe", "qwen3vlmoe")])
def test_a_vision_models_decoder_is_its_text_family(tmp_path, case, architecture):
    expected = convert(original(case), tmp_path).config
    keys = {f"{architecture}.rope.dimension_sections": [2, 3, 3, 0], f"{architecture}.n_deepstack_layers": 3}
    path = write_gguf(tmp_path / "source", tmp_path / "model.gguf", metadata=keys, architecture=architecture)
    expected["rope_parameters"]["mrope_section"] = [2, 3, 3]  # for images
    assert open_gguf(path).config == expected


def test_numbers_are_those_of_config_json(write):
    config = open_gguf(write(metadata={"llama.attention.head_count_kv": [2, 2]})).config
    assert (config["rms_norm_eps"], config["num_key_value_heads"]) == (1e-6, 2)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "architecture 'mamba' are not supported"),
        ("general.type", "adapter", "'adapter', not a model"),
        ("llama.attention.causal", False, "llama.attention.causal = False is not implemented"),
        ("llama.attention.max_alibi_bias", 8.0, "max_alibi_bias = 8.0 is not implemented"),
        ("llama.attention.scale", 0.5, "attention.scale = 0.5 is not implemented"),
        ("llama.attention.head_count_kv", [2, 4], "head_count_kv .* differs between layers"),
        ("llama.attention.value_length", 8, "value_length = 8 is not implemented"),
        ("llama.rope.dimension_count", 8, "dimension_count = 8 is not implemented"),
        ("llama.rope.scaling.type", "spiral", "'spiral' is not implemented"),
        ("llama.rope.scaling.type", "longrope", "needs both rope_factors_long"),
        ("llama.rope.scaling.attn_factor", 2.0, "attn_factor = 2.0 is not implemented"),
        ("llama.novelty", 1, "llama.novelty = 1 is not implemented"),
        ("llama.block_count", None, "has no llama.block_count"),
        ("llama.block_count", 2**30, "block_count .* must be a whole number"),
        ("llama.block_count", 1, "tensor blk.1.* is not implemented"),
        ("llama.feed_forward_length", 96, "has shape .* imply"),
    ],
)
def test_a_setting_that_cant_be_expressed_is_refused_by_name(write, key, value, message):
    with pytest.raises(ModelError, match=message):
        open_gguf(write(metadata={key: value}))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blk.0.attn_sinks.weight", np.ones(4)),
        ("blk.0.attn_q_norm.weight", np.ones(16)),
        ("blk.1.ffn_up.weight", None),
        ("rope_freqs.weight", np.ones(3)),
        ("rope_freqs.weight", np.zeros(8)),
    ],
)
def test_an_unknown_missing_or_wrong_tensor_is_refused_by_name(write, name, values):
    with pytest.raises(ModelError, match=name):
        open_gguf(write(tensors={name: values}))
