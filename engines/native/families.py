"""How each family differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from engines.formats.config_json import ConfigJson


def _never(settings: ConfigJson, layer: int) -> bool:
    return False


def _always(settings: ConfigJson, layer: int) -> bool:
    return True


def _upper_layers(settings: ConfigJson, layer: int) -> bool:
    return layer >= settings.count("max_window_layers", 28, least=0)


def _in_pattern(settings: ConfigJson, layer: int) -> bool:
    return (layer + 1) % settings.count("sliding_window_pattern") != 0


def _without_rope(settings: ConfigJson, layer: int) -> bool:
    if settings.get("no_rope_layers"):
        return not settings.items("no_rope_layers", layer + 1)[layer]  # despite its name, 1 means RoPE
    return (layer + 1) % settings.count("no_rope_layer_interval", 4) == 0


@dataclass(frozen=True)
class Family:
    """The features in which a family differs from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that config.json leaves out
    # Whether a layer has the window, unless `layer_types` says.
    slides: Callable[[ConfigJson, int], bool] = _never
    skips_rope: Callable[[ConfigJson, int], bool] = _never
    qkv_bias: bool = False
    head_norms: bool = False  # queries and keys are normed, head by head
    query_scalar: bool = False  # scores are scaled by `query_pre_attn_scalar`, not by a head's dimensions
    norm_offset: float = 0  # norms multiply by this plus their weight
    post_norms: bool = False  # a norm follows each block too
    gelu: bool = False  # the MLP's activation is tanh's GELU, not SiLU
    scales_embedding: bool = False  # by the square root of the width
    soft_caps: bool = False  # config.json may cap the attention scores and the logits
    multipliers: bool = False  # config.json scales the embedding, the scores, the residuals and the logits
    experts: bool = False  # MLPs are mixtures, unless config.json lists them as dense
    always_normalizes: bool = False  # the chosen experts' weights sum to 1, whatever `norm_topk_prob` says
    sinks: bool = False  # each head's softmax has one more score, which is learned and has no value
    clamped_experts: bool = False  # they have biases and a clamped activation
    latent_attention: bool = False
    optional_head_norms: bool = False  # `use_qk_norm` says whether it has them
    no_output_bias: bool = False  # `attention_bias` is only for queries, keys and values
    sigmoid_experts: bool = (
        False  # routed by sigmoid and by group, beside shared ones, after dense first layers
    )
    unscaled_scores: bool = False
    value_norms: bool = False  # values are normed head by head, with no weight
    uneven_heads: bool = False  # full layers have heads of their own size, and the last layer is one of them
    shares_kv: bool = False  # the last `num_kv_shared_layers` read the KV of earlier ones
    layer_inputs: bool = False  # config.json may give each layer an embedding of the token
    scales_layers: bool = False  # a weight multiplies each layer's output
    parallel_experts: bool = False  # config.json may put a mixture beside each MLP
    query_growth: bool = False  # queries grow with each trained length that their position has passed
    delta_net: bool = False  # the layers between its full ones have a gated delta net
    projects_by_head: bool = False  # the delta net's inputs come key head by key head
    gated_attention: bool = False  # a sigmoid gates each of attention's outputs
    gated_shared_expert: bool = False  # beside the routed experts, with a weight of its own for each row
    # Release 70dc826 runs its safetensors on the transformers engine, with other parts and other state.
    was_on_transformers: bool = False

    def multiplier(self, settings: ConfigJson, key: str, otherwise: float = 1.0) -> float:
        return settings.number(key, 1) if self.multipliers else otherwise

    def cap(self, settings: ConfigJson, key: str) -> float:
        return settings.number(key, 0) if self.soft_caps else 0


# A multimodal model's config.json may leave out even the sizes.
_SIZES_OF_7B = {"vocab_size": 32_000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA = {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "max_position_embeddings": 2048}
_MISTRAL = _LLAMA | {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_WINDOWED_MISTRAL = _MISTRAL | _SIZES_OF_7B | {"intermediate_size": 14_336, "sliding_window": 4096}
_QWEN = _LLAMA | {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_MINISTRAL3 = _MISTRAL | {
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1_000_000,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}
_QWEN2_VL = _QWEN | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
}
_QWEN3_VL = _LLAMA | {"rope_theta": 500_000, "max_position_embeddings": 128_000}
_GEMMA = _LLAMA | {
    "vocab_size": 256_000,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "max_position_embeddings": 8192,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}
_SMOLLM3 = _QWEN | {
    "rope_theta": 2_000_000,
    "num_key_value_heads": 4,
    "sliding_window": None,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_GPT_OSS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "sliding_window_pattern": 2,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7,
    "swiglu_alpha": 1.702,
}
_GLM4_MOE = _LLAMA | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_GLM4_MOE_LITE = _GLM4_MOE | {
    "max_position_embeddings": 202_752,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_interleave": True,
}
_DEEPSEEK_V3 = _GLM4_MOE_LITE | {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_DEEPSEEK_FEATURES = Family(
    latent_attention=True, experts=True, sigmoid_experts=True, was_on_transformers=True
)
_GEMMA_FEATURES = Family(
    slides=_in_pattern,
    query_scalar=True,
    norm_offset=1,
    post_norms=True,
    gelu=True,
    scales_embedding=True,
    soft_caps=True,
)
_GEMMA4 = _GEMMA | {
    "vocab_size": 262_144,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "global_head_dim": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1_000_000,
        },
    },
}
_GEMMA4_FEATURES = Family(
    slides=_in_pattern,
    head_norms=True,
    post_norms=True,
    gelu=True,
    scales_embedding=True,
    soft_caps=True,
    always_normalizes=True,
    unscaled_scores=True,
    value_norms=True,
    uneven_heads=True,
    shares_kv=True,
    scales_layers=True,
    was_on_transformers=True,
)
_QWEN3_NEXT = _LLAMA | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
_HYBRID_QWEN = Family(
    head_norms=True, norm_offset=1, delta_net=True, gated_attention=True, was_on_transformers=True
)
_HYBRID_QWEN_MOE = replace(_HYBRID_QWEN, experts=True, gated_shared_expert=True)

FAMILIES = {
    "llama": Family(_LLAMA | _SIZES_OF_7B | {"intermediate_size": 11_008}),
    "mistral": Family(_WINDOWED_MISTRAL, _always),
    "ministral": Family(_WINDOWED_MISTRAL, _always, was_on_transformers=True),
    "ministral3": Family(_MINISTRAL3, _always, query_growth=True, was_on_transformers=True),
    "mixtral": Family(
        _MISTRAL | _EXPERTS | {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000}, _always, experts=True
    ),
    "qwen2": Family(_QWEN, _upper_layers, qkv_bias=True),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _upper_layers, head_norms=True),
    "qwen3_moe": Family(_QWEN | {"num_experts_per_tok": 8}, _always, head_norms=True, experts=True),
    "qwen3_next": replace(_HYBRID_QWEN_MOE, defaults=_QWEN3_NEXT, projects_by_head=True),
    "qwen3_5_text": replace(
        _HYBRID_QWEN, defaults=_QWEN3_NEXT | {"num_key_value_heads": 4, "intermediate_size": 12_288}
    ),
    "qwen3_5_moe_text": replace(
        _HYBRID_QWEN_MOE,
        defaults=_QWEN3_NEXT | {"num_experts": 256, "num_experts_per_tok": 8},
        always_normalizes=True,
    ),
    "qwen2_vl_text": Family(_QWEN2_VL, _upper_layers, qkv_bias=True),
    "qwen3_vl_text": Family(_QWEN3_VL | {"head_dim": 128}, head_norms=True),
    "qwen3_vl_moe_text": Family(
        _QWEN3_VL | {"num_experts_per_tok": 4}, head_norms=True, experts=True, always_normalizes=True
    ),
    "gemma2": replace(_GEMMA_FEATURES, defaults=_GEMMA2),
    "gemma3_text": replace(_GEMMA_FEATURES, defaults=_GEMMA3, head_norms=True),
    "gemma4_text": replace(
        _GEMMA4_FEATURES,
        defaults=_GEMMA4 | {"hidden_size_per_layer_input": 256},
        layer_inputs=True,
        parallel_experts=True,
    ),
    "gemma4_unified_text": replace(
        _GEMMA4_FEATURES, defaults=_GEMMA4 | {"max_position_embeddings": 262_144, "sliding_window": 1024}
    ),
    "phi3": Family(_LLAMA | {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, _always),
    "smollm3": Family(_SMOLLM3, _without_rope, skips_rope=_without_rope),
    "granite": Family(_LLAMA, multipliers=True),
    "granitemoe": Family(_LLAMA | _EXPERTS, multipliers=True, experts=True),
    "deepseek_v3": replace(_DEEPSEEK_FEATURES, defaults=_DEEPSEEK_V3),
    "glm4_moe_lite": replace(_DEEPSEEK_FEATURES, defaults=_GLM4_MOE_LITE),
    "glm4_moe": Family(
        _GLM4_MOE | {"partial_rotary_factor": 0.5},
        optional_head_norms=True,
        no_output_bias=True,
        experts=True,
        sigmoid_experts=True,
        was_on_transformers=True,
    ),
    "gpt_oss": Family(
        _GPT_OSS,
        _in_pattern,
        experts=True,
        always_normalizes=True,
        sinks=True,
        clamped_experts=True,
        was_on_transformers=True,
    ),
}
