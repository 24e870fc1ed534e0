"""Writes a Hugging Face checkpoint as a GGUF file, laid out as llama.cpp's converter does it."""

import copy
import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engines.formats.gguf.model import GgufModel
from tests.support.shards import Folder

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"ministral3": "mistral3"}
INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
}


def write_gguf(folder, path, types="F32", metadata=None, tensors=None, architecture=None, **options):
    """`types` is the matrices' type (F32, F16, BF16, Q8_0 or Q4_0), or a function from GGUF's name to it.

    `metadata` and `tensors` replace keys and tensors by GGUF's names; a None removes one. `options` go to
    `gguf.GGUFWriter`: with `split_max_tensors` the parts lie beside `path`, and the first is returned.
    Settings that the converter drops, such as Mistral's window, are written too.
    """
    folder, config = Path(folder), AutoConfig.from_pretrained(folder)
    architecture = architecture or ARCHITECTURES.get(config.model_type, config.model_type)
    rope_keys, rope_tensors = _rope(config)
    keys = {f"{architecture}.{key}": value for key, value in (_settings(config) | rope_keys).items()}
    weights = _weights(folder, config, architecture) | rope_tensors | (tensors or {})
    return write_file(folder, path, architecture, keys, weights, types, metadata, **options)


def write_file(folder, path, architecture, keys, weights, types, metadata, **options):
    """Writes those keys and tensors, with the folder's tokenizer."""
    keys = keys | _tokenizer(folder, AutoConfig.from_pretrained(folder).vocab_size)
    if isinstance(types, str):
        keys["general.file_type"] = int(
            gguf.LlamaFileType["ALL_F32" if types == "F32" else f"MOSTLY_{types}"]
        )

    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (keys | (metadata or {})).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.kv_data[0].pop(key, None)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in weights.items():
        if values is not None:
            kind = _type_of(name, values, types)
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def checkpoint_tensors(folder):
    """As f32, with every family's experts under the names that `GgufModel` gives them."""
    tensors = {}
    for file in sorted(Path(folder).glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            name = name.replace("block_sparse_moe", "mlp")
            name = re.sub(r"router(\.layer)?\.weight", "gate.weight", name)
            for short, part in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
                name = name.replace(f".{short}.", f".{part}_proj.")
            if tensor.dim() < 3:
                tensors[name] = tensor.float()
                continue
            parts = ("down",) if re.search("output_linear|down_proj", name) else ("gate", "up")
            for expert, matrices in enumerate(tensor.float()):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{name.partition('.mlp.')[0]}.mlp.experts.{expert}.{part}_proj.weight"] = matrix
    return tensors


def _type_of(name, values, types):
    if values.ndim == 1 or "ffn_gate_inp" in name or "conv1d" in name or name.endswith(".bias"):
        return gguf.GGMLQuantizationType.F32
    kind = gguf.GGMLQuantizationType[types if isinstance(types, str) else types(name)]
    return gguf.GGMLQuantizationType.F16 if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _weights(folder, config, architecture):
    gemma = architecture.startswith("gemma")
    modules = MODULES | ({"post_attention_layernorm": "post_attention_norm"} if gemma else {})
    heads = {"self_attn.q_proj": config.num_attention_heads, "self_attn.k_proj": config.num_key_value_heads}
    weights, experts = {}, {}
    for name, tensor in checkpoint_tensors(folder).items():
        values = tensor.numpy()
        layer, module, kind = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(\w+)", name).groups()
        if module in heads and architecture in INTERLEAVED:
            order = np.arange(len(values)).reshape(heads[module], 2, -1).transpose(0, 2, 1).ravel()
            values = values[order]
        if gemma and module.endswith("norm"):
            values = values + 1
        expert = re.search(r"\.(\d+)", module)
        module = modules[module.replace(expert[0], "") if expert else module]
        stored_name = f"blk.{layer}.{module}.{kind}" if layer else f"{module}.{kind}"
        if expert:
            experts.setdefault(stored_name, {})[int(expert[1])] = values
        else:
            weights[stored_name] = values
    return weights | {name: np.stack([each[i] for i in sorted(each)]) for name, each in experts.items()}


def _settings(config):
    keys = {key: getattr(config, name, None) for key, name in KEYS.items()}
    if config.model_type.startswith("gemma"):
        keys["attention.scale"] = config.query_pre_attn_scalar**-0.5
        keys["attention.sliding_window_pattern"] = [
            kind == "sliding_attention" for kind in config.layer_types
        ]
        keys["attn_logit_softcapping"] = config.attn_logit_softcapping or 0.0
        keys["final_logit_softcapping"] = config.final_logit_softcapping or 0.0
    if config.model_type == "ministral3":
        keys["attention.temperature_scale"] = config.rope_parameters["llama_4_scaling_beta"]
    if config.model_type == "smollm3":
        keys["attention.rope_pattern"] = [bool(flag) for flag in config.no_rope_layers]
    return keys


def _rope(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    keys, tensors = {"freq_base": float(rope["rope_theta"]), "dimension_count": rotated}, {}
    if local := config.rope_parameters.get("sliding_attention"):
        keys["freq_base_swa"] = float(local["rope_theta"])
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    if kind not in ("default", "llama3", "longrope"):
        keys |= {"scaling.type": kind, "scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        keys["scaling.original_context_length"] = original
        if config.model_type == "ministral3":
            keys["scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        else:
            keys["scaling.yarn_attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1]
        keys |= {f"scaling.yarn_{name}": rope.get(name) for name in ("beta_fast", "beta_slow", "truncate")}
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, rotated, 2) / rotated)
        tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config)[0].numpy()
    if kind == "longrope":
        stretch = rope.get("factor") or config.max_position_embeddings / original
        usual = math.sqrt(1 + math.log(stretch) / math.log(original))
        keys["scaling.original_context_length"] = original
        keys["scaling.attn_factor"] = rope.get("attention_factor") or usual
        tensors = {f"rope_factors_{end}.weight": np.array(rope[f"{end}_factor"]) for end in ("long", "short")}
    return {f"rope.{key}": value for key, value in keys.items()}, tensors


def tokenizer_keys(path, pre="gpt-2", vocab_size=None):
    """The tokens and merges of a byte-level tokenizer.json."""
    tokenizer = json.loads(Path(path).read_bytes())
    known = {number: (text, gguf.TokenType.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        known[token["id"]] = (token["content"], kind)
    listed = [known.get(n, (f"[PAD{n}]", gguf.TokenType.UNUSED)) for n in range(vocab_size or len(known))]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [text for text, _ in listed],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in listed],
        "tokenizer.ggml.merges": merges or None,
    }


def _tokenizer(folder, vocab_size):
    keys = tokenizer_keys(folder / "tokenizer.json", vocab_size=vocab_size)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    bos, eos = (keys["tokenizer.ggml.tokens"].index(settings[f"{role}_token"]) for role in ("bos", "eos"))
    stops = json.loads((folder / "generation_config.json").read_bytes()).get("eos_token_id")
    others = [stop for stop in stops if stop != eos] if isinstance(stops, list) else []
    ids = {"bos": bos, "eos": eos} | dict(zip(("eot", "eom"), others, strict=False))
    keys |= {f"tokenizer.ggml.{role}_token_id": number for role, number in ids.items()}
    return keys | {"tokenizer.chat_template": settings.get("chat_template")}


def open_gguf(path):
    """The file, or the parts of a split one, must be alone in its folder."""
    return GgufModel(Folder(Path(path).parent))


def reference_of(model):
    """transformers' model with a GgufModel's config and values."""
    config = copy.deepcopy(model.config)
    factors = config["rope_parameters"].pop("factors", None)
    if factors:
        config["rope_parameters"]["rope_type"] = "default"
    result = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config), attn_implementation="eager", dtype=torch.float32
    )
    values = {name: model.rows(name, 0, entry.shape[0]).float() for name, entry in model.entries.items()}
    for name, parameter in result.eval().requires_grad_(False).named_parameters():
        name = re.sub(r"router(\.layer)?\.weight", "gate.weight", name.replace("block_sparse_moe", "mlp"))
        if parameter.dim() < 3:
            parameter.copy_(values.pop(name))
            continue
        experts, _, fused = name.rpartition(".")
        for expert, matrix in enumerate(parameter):
            parts = fused.split("_")[:-1]
            matrix.copy_(torch.cat([values.pop(f"{experts}.{expert}.{part}_proj.weight") for part in parts]))
    assert not values
    if factors:
        result.model.rotary_emb.inv_freq /= torch.tensor(factors)
    return result
