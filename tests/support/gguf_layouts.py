"""GGUF files of the families whose tensors llama.cpp's converter cuts up or transposes, with its keys."""

import re
from pathlib import Path

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, get_tensor_name_map

from tests.support.ggufs import write_file
from tests.support.models import reference


def has_own_writer(family):
    return family.split()[0] in WRITERS


def write_family_gguf(folder, path, types="F32", metadata=None, tensors=None):
    """The names are those that the `gguf` package maps Hugging Face's to."""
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
    return write_file(Path(folder), path, prefix, keys, weights | (tensors or {}), types, metadata)


def _common_keys(config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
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


WRITERS = {
    "gpt_oss": (MODEL_ARCH.GPT_OSS, _gpt_oss_keys, _gpt_oss_tensors),
}
