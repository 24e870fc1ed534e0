"""The settings of latent attention and of sigmoid routing, which DeepSeek V3 and GLM have."""

from typing import Any

from gguf import ExpertGatingFuncType

from engines.formats.gguf.header import Header
from engines.formats.gguf.metadata import Metadata


def latent_attention(keys: Metadata) -> dict[str, Any]:
    rotated = keys.count("rope.dimension_count")
    # In newer files the plain keys describe the latent, and these the heads.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.get("attention.value_length")
    return {
        "q_lora_rank": keys.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}", least=rotated + 1) - rotated,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "head_dim": rotated,
        "rope_interleave": True,
    }


def sigmoid_routing(keys: Metadata, header: Header) -> dict[str, Any]:
    """DeepSeek V2 has the same architecture, but routes by softmax. It has no bias for the choice."""
    biased = any(name.endswith("exp_probs_b.bias") for name in header.tensors)
    usual = ExpertGatingFuncType.SIGMOID if biased else ExpertGatingFuncType.SOFTMAX
    if keys.count("expert_gating_func", int(usual), least=0) != ExpertGatingFuncType.SIGMOID:
        keys.refuse("expert_gating_func")
    return {
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count", least=0),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": keys.optional_number("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "n_group": keys.count("expert_group_count", 1, least=0) or 1,
        "topk_group": keys.count("expert_group_used_count", 1, least=0) or 1,
    }
