"""Gemma 4's settings, many of which differ between its layers."""

from collections.abc import Mapping
from typing import Any

from engines.errors import ModelError
from engines.formats.gguf.header import Header
from engines.formats.gguf.metadata import Metadata
from engines.formats.gguf.rope import FACTORS

FULL = "full_attention"
SLIDING = "sliding_attention"
STOPPED = 1e20  # a pair whose frequency is divided by more than this doesn't turn


def gemma4_settings(
    keys: Metadata, header: Header, sizes: Mapping[str, Any], rope_tensors: Mapping[str, list[float]]
) -> dict[str, Any]:
    layers = sizes["num_hidden_layers"]
    kinds = [
        SLIDING if slides else FULL for slides in keys.numbers("attention.sliding_window_pattern", layers)
    ]
    if kinds[-1] != FULL:
        keys.refuse("attention.sliding_window_pattern")
    dims = {FULL: sizes["head_dim"], SLIDING: keys.count("attention.key_length_swa")}
    keys.require("attention.value_length_swa", dims[SLIDING])
    keys.require("rope.dimension_count", dims[FULL])
    keys.require("rope.dimension_count_swa", dims[SLIDING])
    kv_heads = keys.counts("attention.head_count_kv", layers)
    widths = keys.counts("feed_forward_length", layers)
    settings = {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": kinds,
        "sliding_window": keys.count("attention.sliding_window"),
        "per_layer_config": {
            str(index): {"head_dim": dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, least=0, most=layers - 1),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", least=0),
        "vocab_size_per_layer_input": sizes["vocab_size"],
        "final_logit_softcapping": keys.optional_number("final_logit_softcapping"),
        "rope_parameters": {
            FULL: _proportional_rope(keys, rope_tensors, dims[FULL]),
            SLIDING: {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa")},
        },
    }
    experts = keys.count("expert_count", 0, least=0, most=1024)
    if not experts:
        return settings
    return settings | {
        "enable_moe_block": True,
        "num_experts": experts,
        "top_k_experts": keys.count("expert_used_count", most=experts),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
    }


def _proportional_rope(keys: Metadata, tensors: Mapping[str, list[float]], dim: int) -> dict[str, Any]:
    if tensors.keys() != {FACTORS}:
        raise ModelError(f"Gemma 4 needs the tensor {FACTORS}, and no other for RoPE")
    factors = tensors[FACTORS]
    turning = factors.count(1)
    if not turning or 2 * len(factors) != dim or not all(factor > STOPPED for factor in factors[turning:]):
        raise ModelError(f"{FACTORS} must hold {dim // 2} numbers: ones, and then those that stop a pair")
    share = (2 * turning + 0.5) / dim  # it is rounded down to pairs
    return {
        "rope_type": "proportional",
        "partial_rotary_factor": share,
        "rope_theta": keys.number("rope.freq_base"),
    }
