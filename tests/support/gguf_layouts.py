"""GGUF files of the families whose tensors llama.cpp's converter cuts up or transposes, with its keys."""

import re
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, get_tensor_name_map

from tests.support.ggufs import write_file
from tests.support.models import reference


def has_own_writer(family):
    return family.split()[0] in WRITERS


def write_family_gguf(folder, path, types="F32", metadata=None, tensors=None, edit=dict):
    """The names are those that the `gguf` package maps Hugging Face's to. `edit` may change the tensors."""
    model = reference(folder)
    config = model.config
    architecture, own_keys, rearrange = WRITERS[config.model_type.removesuffix("_text")]
    names = get_tensor_name_map(architecture, config.num_hidden_layers)
    weights = {}
    for name, tensor in model.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            for piece, values in rearrange(name, tensor.numpy(), config).items():
                stored = names.get_name(piece, try_suffixes=(".weight", ".bias")) or piece
                weights[stored] = values
    prefix = MODEL_ARCH_NAMES[architecture]
    keys = {
        f"{prefix}.{key}": value for key, value in (_common_keys(config.to_dict()) | own_keys(config)).items()
    }
    return write_file(Path(folder), path, prefix, keys, edit(weights) | (tensors or {}), types, metadata)


def _common_keys(config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.type"] = "yarn"
        keys["rope.scaling.factor"] = rope["factor"]
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def _gpt_oss_keys(config):
    return {
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.intermediate_size,
    }


def _gpt_oss_tensors(name, values, config):
    match = re.fullmatch(r"(.+\.experts)\.(\w+)_proj(_bias)?", name)
    if not match:
        return {f"{name}.weight" if name.endswith("sinks") else name: values}
    experts, projection, bias = match.groups()
    pieces = {"down": values} if projection == "down" else {"gate": values[..., ::2], "up": values[..., 1::2]}
    if bias:
        return {f"{experts}.{piece}_proj.bias": each for piece, each in pieces.items()}
    return {f"{experts}.{piece}_proj.weight": each.swapaxes(1, 2) for piece, each in pieces.items()}


def _routing_keys(config):
    return {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob or None,
        "leading_dense_block_count": getattr(config, "first_k_dense_replace", 1),
    }


def _glm_keys(config):
    return _routing_keys(config) | {"expert_gating_func": 2, "rope.dimension_count": config.head_dim // 2}


def _deepseek_keys(config):
    strength = config.rope_parameters.get("mscale_all_dim")
    return _routing_keys(config) | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.scaling.yarn_log_multiplier": strength and 0.1 * strength,
    }


def _deepseek_tensors(name, values, config):
    if name.endswith("experts.gate_up_proj"):
        halves = zip(("gate", "up"), np.split(values, 2, axis=1), strict=True)
        return {name.replace("gate_up_proj", f"{half}_proj.weight"): each for half, each in halves}
    if name.endswith("kv_b_proj.weight"):
        by_head = values.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(by_head, [config.qk_nope_head_dim], axis=1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
    return {
        re.sub("down_proj$", "down_proj.weight", name).replace("correction_bias", "correction.bias"): values
    }


def _gemma4_keys(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    doubled = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
    dims = {"": layers[-1].head_dim, "_swa": layers[0].head_dim}
    names = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {name + suffix: dim for name in names for suffix, dim in dims.items()} | {
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "feed_forward_length": [config.intermediate_size * (2 if each else 1) for each in doubled],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def _gemma4_tensors(name, values, config):
    if name == "model.norm.weight":
        pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        return {name: values, "rope_freqs.weight": np.where(np.arange(pairs) < pairs // 4, 1, 1e30)}
    name = re.sub(r"model\.layers(.+)router\.scale", r"blk\1ffn_gate_inp.scale", name)
    name = re.sub(r"model\.layers(.+)router\.per_expert_scale", r"blk\1ffn_down_exps.scale", name)
    return {name if name.endswith((".weight", ".scale")) else f"{name}.weight": values}


def _hybrid_keys(config):
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "full_attention_interval": 4,
        "rope.dimension_count": config.head_dim // 4,
        "rope.dimension_sections": None if config.model_type == "qwen3_next" else [2, 1, 1, 0],
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
    }


def _hybrid_tensors(name, values, config):
    if name.endswith("A_log"):
        return {name: -np.exp(values)}
    if name.endswith("dt_bias"):
        return {name.replace("dt_bias", "dt_proj.bias"): values}
    if name.endswith("conv1d.weight"):
        return {name: values[:, 0]}
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return {name: values + 1}
    if name.endswith("qkvz.weight"):
        by_head = values.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        keys = 2 * config.linear_key_head_dim
        kinds = [*np.split(by_head[:, :keys], 2, axis=1), *np.split(by_head[:, keys:], 2, axis=1)]
        *qkv, z = (np.concatenate(kind) for kind in kinds)
        block = f"blk.{name.split('.')[2]}"
        return {f"{block}.attn_qkv.weight": np.concatenate(qkv), f"{block}.attn_gate.weight": z}
    return _deepseek_tensors(name, values, config)


def _qwen3_5_tensors(name, values, config):
    """Every key head's first value head comes before any second one."""
    if "linear_attn" in name and not name.endswith("norm.weight"):
        heads = config.linear_num_value_heads
        each = 1 if re.search(r"A_log|dt_bias|_[ab]\.weight", name) else config.linear_value_head_dim
        axis = 1 if "out_proj" in name else 0
        tiled = np.arange(heads * each).reshape(config.linear_num_key_heads, -1, each).swapaxes(0, 1).ravel()
        before = values.shape[axis] - len(tiled)
        values = values.take([*range(before), *(before + tiled)], axis)
    return _hybrid_tensors(name, values, config)


WRITERS = {
    "qwen3_5": (MODEL_ARCH.QWEN35, _hybrid_keys, _qwen3_5_tensors),
    "qwen3_5_moe": (MODEL_ARCH.QWEN35MOE, _hybrid_keys, _qwen3_5_tensors),
    "qwen3_next": (MODEL_ARCH.QWEN3NEXT, _hybrid_keys, _hybrid_tensors),
    "gemma4": (MODEL_ARCH.GEMMA4, _gemma4_keys, _gemma4_tensors),
    "deepseek_v3": (MODEL_ARCH.DEEPSEEK2, _deepseek_keys, _deepseek_tensors),
    "glm4_moe": (MODEL_ARCH.GLM4_MOE, _glm_keys, _deepseek_tensors),
    "glm4_moe_lite": (MODEL_ARCH.DEEPSEEK2, _deepseek_keys, _deepseek_tensors),
    "gpt_oss": (MODEL_ARCH.GPT_OSS, _gpt_oss_keys, _gpt_oss_tensors),
}
