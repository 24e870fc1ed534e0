"""The config.json that transformers would need for a GGUF file's model."""

import math
from collections.abc import Mapping
from typing import Any

from engines.errors import ModelError
from engines.formats.gguf.deepseek import latent_attention, sigmoid_routing
from engines.formats.gguf.delta_net import delta_net_settings
from engines.formats.gguf.families import GgufFamily
from engines.formats.gguf.gemma4 import gemma4_settings
from engines.formats.gguf.header import Header
from engines.formats.gguf.metadata import Metadata
from engines.formats.gguf.rope import rope_parameters

MAX_LAYERS = 1024
MAX_EXPERTS = 1 << 16  # in all layers together
FULL = "full_attention"
SLIDING = "sliding_attention"
PARTLY_ROTATED = ("phi3", "glm4_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# Any key of the architecture that is neither read nor listed here is refused, since it may change the maths.
NEUTRAL_VALUES: dict[str, tuple[float, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (0, 1),  # softmax
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "nextn_predict_layers": (0,),
}
# These only describe tensors, which are checked themselves, or say how the model was made or is used.
WITHOUT_EFFECT = (
    "vocab_size",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "ssm.",
    "attention.layer_norm_epsilon",
    "pooling_type",
    "rope.scaling.finetuned",
    "tensor_data_layout",
)


def make_config(
    header: Header, family: GgufFamily, rope_tensors: Mapping[str, list[float]]
) -> dict[str, Any]:
    keys = header.metadata.under(header.metadata.text("general.architecture"))
    config = _sizes(keys, header, family)
    if family.latent:
        config |= latent_attention(keys)
    elif family.sigmoid_experts:
        config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in header.tensors
    if family.gemma4:
        config |= gemma4_settings(keys, header, config, rope_tensors)
    else:
        config |= _window(keys, family, config)
        config |= _rope(keys, family, config, rope_tensors)
        config |= _gemma(keys, family, config) if family.gemma else {"hidden_act": "silu"}
    if family.hybrid:
        config |= delta_net_settings(keys, header, family, config)
    if family.granite:
        config |= _granite(keys, config)
    if family.experts:
        config |= _experts(keys, header, family, config)
    if family.vision:
        keys.get("n_deepstack_layers")  # the layers to which an image's features are added
    for key in keys.unread():
        if key in NEUTRAL_VALUES:
            keys.require(key, *NEUTRAL_VALUES[key])
        elif not key.startswith(WITHOUT_EFFECT):
            keys.refuse(key)
    return config


def _sizes(keys: Metadata, header: Header, family: GgufFamily) -> dict[str, Any]:
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None:
        raise ModelError("the GGUF file has no tensor token_embd.weight")
    width = keys.count("embedding_length")
    heads = keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", max(width // heads, 1))
    if head_dim % 2:
        raise ModelError(f"the GGUF file's heads have {head_dim} dimensions, which RoPE can't pair")
    if not family.latent:
        keys.require("attention.value_length", head_dim)
    blocks = keys.count("block_count", most=MAX_LAYERS)
    # The last blocks may predict further tokens, and are left unread.
    may_predict = family.sigmoid_experts or family.hybrid
    unread = keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1) if may_predict else 0
    unused_width = 1 if family.hybrid and family.experts else None  # of a dense MLP, where no layer has one

    def of_first_layer(key: str, default: int | None = None) -> int:
        return keys.counts(key, blocks, default)[0] if family.gemma4 else keys.count(key, default)

    biased = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_down.bias"}
    return {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "vocab_size": embedding.shape[0],
        "hidden_size": width,
        "intermediate_size": of_first_layer("feed_forward_length", unused_width),
        "num_hidden_layers": blocks - unread,
        "num_attention_heads": heads,
        "num_key_value_heads": of_first_layer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    } | {switch: biased[switch] in header.tensors for switch in family.biases}


def _window(keys: Metadata, family: GgufFamily, config: Mapping[str, Any]) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    gemma2 = family.model_type == "gemma2"
    window = keys.count("attention.sliding_window", 4096 if gemma2 else 0, least=0)
    if family.gpt_oss:
        sliding = _pattern(keys, "attention.sliding_window_pattern", layers, 2)
        types = [SLIDING if slides else FULL for slides in sliding]
        return {"sliding_window": keys.count("attention.sliding_window"), "layer_types": types}
    if family.gemma:
        sliding = _pattern(keys, "attention.sliding_window_pattern", layers, 2 if gemma2 else 6)
        types = [SLIDING if window and slides else FULL for slides in sliding]
        # transformers builds Gemma's sliding mask even if no layer uses it.
        return {"sliding_window": window or config["max_position_embeddings"], "layer_types": types}
    if not 0 < window < config["max_position_embeddings"]:
        return {"sliding_window": None} if family.windowed else {}
    if not family.windowed:
        keys.refuse("attention.sliding_window")
    return {"sliding_window": window, "layer_types": [SLIDING] * layers}


def _pattern(keys: Metadata, key: str, layers: int, usual_period: int) -> list[bool]:
    """Returns a flag for each layer. The file lists them, or gives a period whose last layer has the flag off."""
    if not isinstance(keys.get(key, usual_period), int):
        return [bool(flag) for flag in keys.numbers(key, layers)]
    period = keys.count(key, usual_period, least=0)
    return [not period or (layer + 1) % period != 0 for layer in range(layers)]


def _rope(
    keys: Metadata, family: GgufFamily, config: Mapping[str, Any], tensors: Mapping[str, list[float]]
) -> dict[str, Any]:
    head_dim = config["head_dim"]
    context = config["max_position_embeddings"]
    usual = None if family.sigmoid_experts or family.hybrid else head_dim
    rotated = keys.count("rope.dimension_count", usual, most=head_dim)
    if rotated % 2 or (rotated < head_dim and family.model_type not in PARTLY_ROTATED):
        keys.refuse("rope.dimension_count")
    rope = rope_parameters(keys, family, tensors, rotated, context)
    if family.model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
        return {"rope_parameters": {FULL: rope, SLIDING: local}}
    keys.require("rope.freq_base_swa", rope["rope_theta"])
    if family.model_type in PARTLY_ROTATED:
        share = rotated / head_dim
        if int(head_dim * share) < rotated:
            share = math.nextafter(share, 1)
        return {
            "rope_parameters": rope | {"partial_rotary_factor": share},
            "partial_rotary_factor": share,
            "original_max_position_embeddings": rope.get("original_max_position_embeddings", context),
        }
    if family.model_type == "smollm3":  # despite the name, a 1 marks a layer with RoPE
        rotates = _pattern(keys, "attention.rope_pattern", config["num_hidden_layers"], 4)
        return {"rope_parameters": rope, "no_rope_layers": [int(flag) for flag in rotates]}
    return {"rope_parameters": rope}


def _gemma(keys: Metadata, family: GgufFamily, config: Mapping[str, Any]) -> dict[str, Any]:
    gemma2 = family.model_type == "gemma2"
    # Converters don't store this scalar. Only the 27B models, known by their depth, don't use head_dim.
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == (46 if gemma2 else 62):
        scalar = config["hidden_size"] // config["num_attention_heads"]
    scale = keys.optional_number("attention.scale")
    if scale:
        scalar = round(scale**-2)
        if not math.isclose(scalar, scale**-2, rel_tol=1e-5):
            keys.refuse("attention.scale")
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": scalar,
        "attn_logit_softcapping": keys.optional_number("attn_logit_softcapping", 50) if gemma2 else None,
        "final_logit_softcapping": keys.optional_number("final_logit_softcapping", 30 if gemma2 else None),
    }


def _granite(keys: Metadata, config: Mapping[str, Any]) -> dict[str, Any]:
    if not config["model_type"].endswith("moe"):
        keys.require("rope.scaling.finetuned", True)  # here false means that there is no RoPE at all
    return {
        "attention_multiplier": keys.optional_number("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.optional_number("embedding_scale") or 1.0,
        "residual_multiplier": keys.optional_number("residual_scale") or 1.0,
        "logits_scaling": keys.optional_number("logit_scale") or 1.0,
    }


def _experts(keys: Metadata, header: Header, family: GgufFamily, config: Mapping[str, Any]) -> dict[str, Any]:
    count = keys.count("expert_count", most=MAX_EXPERTS // config["num_hidden_layers"])
    used = keys.count("expert_used_count", most=count)
    if family.sigmoid_experts:
        return {"n_routed_experts": count, "num_experts_per_tok": used} | sigmoid_routing(keys, header)
    if family.model_type != "qwen3_moe" and not family.hybrid:
        return {"num_local_experts": count, "num_experts_per_tok": used}
    settings = {
        "num_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }
    if family.hybrid:
        settings["shared_expert_intermediate_size"] = keys.count("expert_shared_feed_forward_length")
    return settings
