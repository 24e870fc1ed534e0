"""llama.cpp's file for an image encoder, as a checkpoint with the config that transformers would need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engines.errors import ModelError
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf import mmproj_tensors as names
from engines.formats.gguf.header import Header, read_header
from engines.formats.gguf.metadata import Metadata

Config = dict[str, Any]


def _siglip(keys: Metadata) -> Config:
    return {
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": keys.count("attention.head_count"),
        "image_size": keys.count("image_size"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }


def _idefics3(keys: Metadata, header: Header, decoder: Mapping[str, Any]) -> Config:
    return {"vision_config": _siglip(keys), "scale_factor": keys.count("projector.scale_factor")}


def _gemma3(keys: Metadata, header: Header, decoder: Mapping[str, Any]) -> Config:
    across = keys.count("image_size") // keys.count("patch_size") // keys.count("projector.scale_factor", 4)
    return {"vision_config": _siglip(keys) | {"vision_use_head": False}, "mm_tokens_per_image": across**2}


def _pixtral(keys: Metadata, header: Header, decoder: Mapping[str, Any]) -> Config:
    heads = keys.count("attention.head_count")
    tower = {
        "model_type": "pixtral",
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": heads,
        "head_dim": keys.count("embedding_length") // heads,
        "image_size": keys.count("image_size"),
        "hidden_act": "silu" if header.metadata.flag("clip.use_silu", False) else "gelu",
    }
    return {
        "vision_config": tower,
        "spatial_merge_size": keys.count("spatial_merge_size"),  # Pixtral 12B has none, and is another family
        "multimodal_projector_bias": "mm.1.bias" in header.tensors,
    }


def _qwen(keys: Metadata, header: Header, decoder: Mapping[str, Any]) -> Config:
    tower = {
        "depth": keys.count("block_count"),
        "num_heads": keys.count("attention.head_count"),
        "spatial_merge_size": keys.count("spatial_merge_size", 2),
        "out_hidden_size": decoder["hidden_size"],
        "num_position_embeddings": (keys.count("image_size") // keys.count("patch_size")) ** 2,
        "deepstack_visual_indexes": names.deepstack_layers(header),
    }
    rope = {"rope_type": "default", "mrope_section": decoder["rope_parameters"].get("mrope_section")}
    return {"vision_config": tower, "text_config": {"rope_parameters": rope}}


def _gemma4(keys: Metadata, header: Header, decoder: Mapping[str, Any]) -> Config:
    """No key says whether an image's rows see each other. They do in the models without per-layer inputs."""
    heads = keys.count("attention.head_count")
    positions = header.tensors.get("v.position_embd.weight")
    if positions is None or len(positions.shape) != 3:
        raise ModelError("it has no table of positions for each axis, v.position_embd.weight")
    tower = {
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": keys.count("embedding_length") // heads,
        "rms_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "pooling_kernel_size": keys.count("projector.scale_factor", 3),
        "position_embedding_size": positions.shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in header.tensors,
        "standardize": "v.std_bias" in header.tensors,
    }
    text = {
        "use_bidirectional_attention": None if decoder["hidden_size_per_layer_input"] else "vision",
        "pad_token_id": decoder["pad_token_id"] or 0,
    }
    return {"vision_config": tower, "text_config": text}


@dataclass(frozen=True)
class _Projector:
    model_type: str
    decoders: tuple[str, ...]  # the types of the models that it goes with
    settings: Callable[[Metadata, Header, Mapping[str, Any]], Config]
    modules: Mapping[str, str]


# By `projector_type`. Qwen3.5's encoder is Qwen3-VL's without DeepStack.
PROJECTORS = {
    "gemma3": _Projector("gemma3", ("gemma3_text",), _gemma3, names.GEMMA3),
    "gemma4v": _Projector("gemma4", ("gemma4_text",), _gemma4, names.GEMMA4),
    "idefics3": _Projector("idefics3", ("llama",), _idefics3, names.IDEFICS3),
    "pixtral": _Projector("mistral3", ("llama", "mistral", "ministral3"), _pixtral, names.PIXTRAL),
    "qwen3vl_merger": _Projector(
        "qwen3_vl", ("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"), _qwen, names.QWEN
    ),
}


class Mmproj:
    """Implements `Checkpoint`. Making one raises ModelError unless it goes with the decoder of that config."""

    def __init__(self, files: Files, decoder: Mapping[str, Any]) -> None:
        header = read_header(files)
        keys = header.metadata.under("clip.vision")
        projector = _projector_of(header.metadata, decoder)
        own = projector.settings(keys, header, decoder)
        tower = {
            "hidden_size": keys.count("embedding_length"),
            "intermediate_size": keys.count("feed_forward_length"),
            "patch_size": keys.count("patch_size"),
        }
        # Of the decoder's settings, a projector reads only the first two. The rest keep transformers' checks quiet.
        text = {name: decoder[name] for name in ("hidden_size", "rms_norm_eps")}
        text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        self.config: Config = own | {
            "model_type": projector.model_type,
            "vision_config": tower | own["vision_config"],
            "text_config": text | own.get("text_config", {}),
        }
        self._files = files
        self._tensors = names.name_tensors(header, projector.modules)
        self.entries: dict[str, TensorInfo] = {name: each.entry for name, each in self._tensors.items()}

    def rows(self, name: str, start: int, end: int, keep: bool = False) -> Tensor:
        return self._tensors[name].rows(self._files, start, end)

    def raw_rows(self, name: str, start: int, end: int) -> Tensor:
        raise NotImplementedError("an encoder's matrices are never kept in GGUF's types")


def _projector_of(metadata: Metadata, decoder: Mapping[str, Any]) -> _Projector:
    # A file that also has an audio encoder names a type for each.
    kind = metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", ""))
    if kind not in PROJECTORS:
        raise ModelError(f"its projector is of type {kind[:80]!r}, and not one of {', '.join(PROJECTORS)}")
    projector = PROJECTORS[kind]
    width = metadata.count("clip.vision.projection_dim")
    if decoder["model_type"] not in projector.decoders or width != decoder["hidden_size"]:
        raise ModelError(f"it is another model's, of type {projector.model_type} and width {width}")
    return projector
