"""Writes a tiny model that sees as llama.cpp's converter does: a GGUF of its decoder, and an mmproj."""

import re
import shutil

import gguf
import numpy as np
import transformers

from tests.support.gguf_layouts import has_own_writer, write_family_gguf
from tests.support.ggufs import write_gguf

PROJECTORS = {"idefics3": "idefics3", "gemma3": "gemma3", "gemma4": "gemma4v", "mistral3": "pixtral"}
# The published names, which the `gguf` package knows, and GGUF's for those that the converter names itself.
RENAMED = {
    "idefics3": {"^": "model."},
    "gemma3": {r"^vision_tower\.": "vision_tower.vision_model.", "_weight$": ".weight"},
    "mistral3": {r"^multi_modal_projector\.linear_": "mm."},
    "gemma4": {
        r"^vision_tower\.encoder\.": "vision_model.model.",
        "^(vision_tower|embed_vision)": r"model.\1",
        r"\.linear\.": ".",
        "_table$": "_table.weight",
    },
    "qwen": {
        r"^visual\.merger\.linear_fc1": "mm.0",
        r"^visual\.merger\.linear_fc2": "mm.2",
        r"^visual\.merger\.norm": "v.post_ln",
        r"^visual\.deepstack_merger_list\.(\d)\.(linear_)?": r"v.deepstack.\1.",
    },
}
SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")


def _load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)


def write_decoder(folder, path):
    whole = _load(folder)
    config = whole.config.text_config
    options = {}
    if config.model_type == "qwen3_vl_text":
        sections = [*config.rope_parameters.pop("mrope_section"), 0]
        options = {"architecture": "qwen3vl", "metadata": {"qwen3vl.rope.dimension_sections": sections}}
        config = transformers.Qwen3Config(**config.to_dict() | {"model_type": "qwen3"})
    config.tie_word_embeddings = whole.config.tie_word_embeddings
    decoder = transformers.AutoModelForCausalLM.from_config(config)
    inner = whole.model.text_model if whole.config.model_type == "idefics3" else whole.model.language_model
    decoder.model.load_state_dict(inner.state_dict())
    decoder.lm_head.load_state_dict(whole.lm_head.state_dict())
    text = folder.with_name(f"{folder.name}-text")
    decoder.save_pretrained(text)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, text)
    path.parent.mkdir(exist_ok=True)
    write = write_family_gguf if has_own_writer(config.model_type.removesuffix("_text")) else write_gguf
    return write(text, path, **options)


def write_mmproj(folder, path, matrices="F32", metadata=None, edit=dict):
    """`metadata` replaces keys, where a None removes one. `edit` may change the tensors."""
    whole = _load(folder)
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in (_keys(whole.config) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in edit(_tensors(whole)).items():
        is_matrix = values.ndim == 2 and values.shape[1] % 32 == 0
        kind = gguf.GGMLQuantizationType[matrices if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _keys(config):
    kind = config.model_type
    tower = config.vision_config.to_dict()
    scale_factors = {"idefics3": 2, "gemma3": 2, "gemma4": tower.get("pooling_kernel_size")}
    vision = {
        "projection_dim": config.text_config.hidden_size,
        "image_size": tower.get("image_size") or int(tower.get("num_position_embeddings", 1) ** 0.5) * 4,
        "patch_size": tower["patch_size"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": tower.get("depth") or tower["num_hidden_layers"],
        "attention.head_count": tower.get("num_heads") or tower["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor": scale_factors.get(kind),
        "spatial_merge_size": None if kind in scale_factors else 2,
    }
    type_key = "clip.vision.projector_type" if kind == "gemma4" else "clip.projector_type"
    keys = {"general.type": "mmproj", type_key: PROJECTORS.get(kind, "qwen3vl_merger"), "clip.use_gelu": True}
    return keys | {f"clip.vision.{key}": value for key, value in vision.items()}


def _tensors(whole):
    kind = whole.config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    tensors = {}
    for name, tensor in whole.model.state_dict().items():
        if name.startswith(("language_model.", "text_model.")):
            continue
        for pattern, replacement in RENAMED.get(kind, RENAMED["qwen"]).items():
            name = re.sub(pattern, replacement, name)
        stored = names.get_name(name, try_suffixes=SUFFIXES) or name
        tensors |= _converted(stored, np.atleast_1d(tensor.numpy()), kind)
    return tensors


def _converted(name, values, kind):
    if name == "v.patch_embd.weight" and values.ndim == 5:
        return {name: values[:, :, 0], f"{name}.1": values[:, :, 1]}
    if name == "v.patch_embd.weight" and kind == "gemma4":
        return {name: np.moveaxis(values.reshape(-1, 4, 4, 3), 3, 1)}
    if name.endswith(("attn_q.weight", "attn_k.weight")) and kind == "mistral3":
        return {name: values[np.arange(len(values)).reshape(2, 2, -1).swapaxes(1, 2).ravel()]}
    return {name: values + 1 if name == "mm.soft_emb_norm.weight" else values}
