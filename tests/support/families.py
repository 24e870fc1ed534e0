"""A tiny model of each native family, with every setting that tells it from the others turned on."""

import copy

import transformers

from tests.support.models import VOCAB, random_model, save, tiny_config


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SLIDING = "sliding_attention"
TRAINED = {"original_max_position_embeddings": 32}
WINDOW = {"sliding_window": 20}
UPPER_WINDOWS = {**WINDOW, "use_sliding_window": True, "max_window_layers": 2}
GEMMA = {**WINDOW, "head_dim": 24, "query_pre_attn_scalar": 10}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}

ROUTED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "initializer_range": 0.1,
}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 24}
DEEPSEEK = ROUTED | LATENT | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 2}
GEMMA4 = WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 4.0, "pad_token_id": 0}
GEMMA4 |= {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, "full_attention"] * 2,
    "initializer_range": 0.05,
}
LARGE_GEMMA4 = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL_GEMMA4 = GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
HYBRID = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6, "initializer_range": 0.1}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 48}
HYBRID_MOE = HYBRID | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID_MOE |= {"shared_expert_intermediate_size": 96}
HYBRID_ROPE = rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)

FAMILIES = {
    "llama": ("Llama", {}),
    "llama tied": ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama odd sizes": ("Llama", {"hidden_size": 44, "head_dim": 10, "intermediate_size": 50}),
    "llama linear": ("Llama", rope("linear", factor=4.0)),
    "llama dynamic": ("Llama", rope("dynamic", factor=4.0)),
    "llama 3": ("Llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "llama yarn": ("Llama", rope("yarn", factor=16.0, **TRAINED)),
    "llama tuned yarn": (
        "Llama",
        rope("yarn", factor=16.0, beta_fast=4.0, truncate=False, mscale=2.0, mscale_all_dim=0.5, **TRAINED),
    ),
    "mistral": ("Mistral", WINDOW),
    "ministral": ("Ministral", {**WINDOW, "head_dim": 24, "layer_types": ["full_attention", *[SLIDING] * 3]}),
    "ministral3": (
        "Ministral3",
        rope("yarn", factor=16.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1, **TRAINED)
        | {"head_dim": 32},
    ),
    "qwen2": ("Qwen2", UPPER_WINDOWS),
    "qwen3": ("Qwen3", {**UPPER_WINDOWS, "head_dim": 32, "attention_bias": False}),
    "gemma2": ("Gemma2", {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("Gemma3Text", {**GEMMA, "num_hidden_layers": 7}),
    "gemma4": ("Gemma4Text", SMALL_GEMMA4 | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}),
    "gemma4 inputs alone": ("Gemma4Text", SMALL_GEMMA4),
    "gemma4 large": ("Gemma4Text", LARGE_GEMMA4 | {"hidden_size_per_layer_input": 0}),
    "gemma4 moe": ("Gemma4Text", LARGE_GEMMA4 | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("Gemma4UnifiedText", LARGE_GEMMA4),
    "phi3": ("Phi3", WINDOW),
    "phi3 longrope": ("Phi3", {**TRAINED, **rope("longrope", partial_rotary_factor=0.75, **FACTORS)}),
    "smollm3": ("SmolLM3", {**WINDOW, "use_sliding_window": True, "no_rope_layer_interval": 2}),
    "granite": ("Granite", GRANITE),
    "mixtral": ("Mixtral", {**WINDOW, "num_local_experts": 5}),
    "qwen3_moe": ("Qwen3Moe", {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}),
    "qwen3_moe mixed": (
        "Qwen3Moe",
        {"num_experts": 9, "moe_intermediate_size": 32, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "qwen3_5": ("Qwen3_5Text", HYBRID | HYBRID_ROPE),
    "qwen3_5 odd sizes": (
        "Qwen3_5Text",
        HYBRID
        | {"linear_key_head_dim": 10, "linear_value_head_dim": 21, "linear_num_value_heads": 2}
        | {"layer_types": ["full_attention", "linear_attention"] * 2, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": ("Qwen3_5MoeText", HYBRID_MOE | HYBRID_ROPE),
    "qwen3_next": ("Qwen3Next", HYBRID_MOE),
    "glm4_moe": (
        "Glm4Moe",
        ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    ),
    "glm4_moe air": ("Glm4Moe", ROUTED | {"head_dim": 32, "attention_bias": True}),
    "glm4_moe_lite": ("Glm4MoeLite", ROUTED | LATENT | rope("default")),
    "deepseek_v3": (
        "DeepseekV3",
        DEEPSEEK | rope("yarn", factor=16.0, mscale=1.0, mscale_all_dim=1.0, **TRAINED),
    ),
    "deepseek_v3 plain queries": (
        "DeepseekV3",
        DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "deepseek_v3 halves": ("DeepseekV3", DEEPSEEK | {"rope_interleave": False, "kv_lora_rank": 20}),
    "gpt_oss": (
        "GptOss",
        rope("yarn", factor=32.0, truncate=False, **TRAINED)
        | {
            **WINDOW,
            "head_dim": 24,
            "num_local_experts": 6,
            "intermediate_size": 64,
            "initializer_range": 0.1,
        },
    ),
    "granitemoe": ("GraniteMoe", {**GRANITE, "intermediate_size": 40}),
}
FAMILIES["gpt_oss clamped"] = ("GptOss", FAMILIES["gpt_oss"][1] | {"swiglu_limit": 0.8, "swiglu_alpha": 1.2})


AXES = rope("default", mrope_section=[2, 3, 3])
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
# By the wrapper's `model_type`, which comes first in the name.
MULTIMODAL = {
    "gemma3": FAMILIES["gemma3"],
    "gemma4": FAMILIES["gemma4"],
    "gemma4_unified": FAMILIES["gemma4_unified"],
    "idefics3": FAMILIES["llama"],
    "internvl": FAMILIES["qwen3"],
    "llava": FAMILIES["llama"],
    "llava olmo2": ("Olmo2", {}),
    "llava_next": FAMILIES["mistral"],
    "llava_onevision": FAMILIES["qwen2"],
    "mistral3": ("Ministral3", FAMILIES["ministral3"][1] | {"tie_word_embeddings": True}),
    "mistral3 small": ("Mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2_vl": ("Qwen2VLText", AXES),
    "qwen2_5_vl": ("Qwen2_5_VLText", AXES),
    "qwen3_5": FAMILIES["qwen3_5"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe"],
    "qwen3_vl": ("Qwen3VLText", AXES | {"head_dim": 16}),
    "qwen3_vl_moe": ("Qwen3VLMoeText", AXES | EXPERTS),
    "smolvlm": FAMILIES["llama"],
}
TOWER = {"hidden_size": 16, "embed_dim": 16, "intermediate_size": 16, "out_hidden_size": 64}
TOWER |= {"num_hidden_layers": 1, "depth": 1, "num_attention_heads": 2, "num_heads": 2}


def _config(name, settings):
    return tiny_config(getattr(transformers, f"{name}Config"), **copy.deepcopy(settings))


def family_model(folder, family, **changes):
    name, settings = FAMILIES[family]
    return save(random_model(_config(name, settings | changes)), folder)


def multimodal_model(folder, name):
    text = _config(*MULTIMODAL[name]).to_dict()
    kind = transformers.CONFIG_MAPPING[name.split()[0]]
    tower = kind().vision_config  # Gemma 4 may do without
    if tower:
        tower = {key: TOWER.get(key, value) for key, value in tower.to_dict().items()}
    tied = text.get("tie_word_embeddings", False)
    config = kind(text_config=text, vision_config=tower, tie_word_embeddings=tied)
    return save(random_model(config, kind=transformers.AutoModelForImageTextToText), folder)
