"""Gives an mmproj's tensors transformers' names and shapes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf.header import Header
from engines.formats.gguf.tensors import FLOATS, QUANTIZED, GgufTensor

PATCHES = "v.patch_embd.weight"
SECOND_PATCHES = "v.patch_embd.weight.1"  # Qwen's kernel for a video's second frame
SOFT_NORM = "mm.soft_emb_norm.weight"
# An audio encoder, and a copy of one row of the decoder's embedding.
UNREAD = ("a.", "mm.a.", "v.token_embd.")

_NAME = re.compile(r"(?:(?P<stack>v\.blk|v\.deepstack)\.(?P<index>\d{1,4})\.)?(?P<rest>.+)", re.DOTALL)


def _layers(prefix: str, **modules: str) -> dict[str, str]:
    return {f"v.blk.{stored}": f"{prefix}.{{}}.{own}" for stored, own in modules.items()}


def _siglip(tower: str) -> dict[str, str]:
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    } | _layers(
        f"{tower}.encoder.layers",
        ln1="layer_norm1",
        ln2="layer_norm2",
        attn_q="self_attn.q_proj",
        attn_k="self_attn.k_proj",
        attn_v="self_attn.v_proj",
        attn_out="self_attn.out_proj",
        ffn_up="mlp.fc1",
        ffn_down="mlp.fc2",
    )


# transformers' names, by GGUF's without a layer's number. A key is a whole name, or a module's without its suffix.
IDEFICS3 = _siglip("vision_model") | {"mm.model.fc": "connector.modality_projection.proj"}
GEMMA3 = _siglip("vision_tower") | {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
PIXTRAL = {
    "v.patch_embd": "vision_tower.patch_conv",
    "v.pre_ln": "vision_tower.ln_pre",
    "mm.input_norm": "multi_modal_projector.norm",
    "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
    "mm.1": "multi_modal_projector.linear_1",
    "mm.2": "multi_modal_projector.linear_2",
} | _layers(
    "vision_tower.transformer.layers",
    ln1="attention_norm",
    ln2="ffn_norm",
    attn_out="attention.o_proj",
    **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
)
QWEN = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    "v.deepstack.norm": "visual.deepstack_merger_list.{}.norm",
    "v.deepstack.fc1": "visual.deepstack_merger_list.{}.linear_fc1",
    "v.deepstack.fc2": "visual.deepstack_merger_list.{}.linear_fc2",
} | _layers(
    "visual.blocks",
    ln1="norm1",
    ln2="norm2",
    attn_qkv="attn.qkv",
    attn_out="attn.proj",
    ffn_up="mlp.linear_fc1",
    ffn_down="mlp.linear_fc2",
)
_CLIPPED = _layers(  # each of these has its bounds, and its weight inside `linear`
    "vision_tower.encoder.layers",
    attn_out="self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
)
GEMMA4 = {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    "mm.input_projection": "embed_vision.embedding_projection",
    **_CLIPPED,
    **{f"{stored}.weight": f"{own}.linear.weight" for stored, own in _CLIPPED.items()},
} | _layers(
    "vision_tower.encoder.layers",
    ln1="input_layernorm",
    ln2="pre_feedforward_layernorm",
    attn_post_norm="post_attention_layernorm",
    ffn_post_norm="post_feedforward_layernorm",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
)


@dataclass(frozen=True)
class EncoderTensor:
    """One of transformers' tensors. Each of its rows is made from the same row of the stored ones."""

    entry: TensorInfo
    stored: tuple[GgufTensor, ...]
    arrange: Callable[..., Tensor] = lambda rows: rows

    def rows(self, files: Files, start: int, end: int) -> Tensor:
        return self.arrange(*(each.rows(files, start, end) for each in self.stored))


def deepstack_layers(header: Header) -> list[int]:
    matches = filter(None, map(_NAME.fullmatch, header.tensors))
    return sorted({int(match["index"]) for match in matches if match["stack"] == "v.deepstack"})


def name_tensors(header: Header, modules: Mapping[str, str]) -> dict[str, EncoderTensor]:
    """Refuses a tensor that the family doesn't have. The encoder checks later that none is missing."""
    deepstack = deepstack_layers(header)
    swapped = _has_swapped_mlps(header)
    named = {}
    for name, entry in header.tensors.items():
        if name.startswith(UNREAD) or (name == SECOND_PATCHES and modules is QWEN):
            continue
        is_quantized = entry.dtype in QUANTIZED and len(entry.shape) > 1
        if not (entry.dtype in FLOATS or is_quantized) or (name == SOFT_NORM and entry.dtype != "F32"):
            raise ModelError(f"{name} is {entry.dtype}, which can't be read")
        meant = _unswapped(name) if swapped else name
        named[_own_name(meant, modules, deepstack)] = _tensor(name, header, modules)
    return named


def _has_swapped_mlps(header: Header) -> bool:
    """Says whether `ffn_down` is the matrix that widens, as early converters had it for SigLIP."""
    down = header.tensors.get("v.blk.0.ffn_down.weight")
    return down is not None and down.shape[0] != header.metadata.count("clip.vision.embedding_length")


def _unswapped(name: str) -> str:
    return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")


def _own_name(name: str, modules: Mapping[str, str], deepstack: list[int]) -> str:
    match = _NAME.fullmatch(name)
    key = name
    index = 0
    if match and match["stack"]:
        key = f"{match['stack']}.{match['rest']}"
        index = int(match["index"])
        if match["stack"] == "v.deepstack":  # GGUF numbers a merger by the layer that feeds it
            index = deepstack.index(index)
    module, _, suffix = key.rpartition(".")
    if key in modules:
        return modules[key].format(index)
    if module in modules:
        return f"{modules[module].format(index)}.{suffix}"
    raise ModelError(f"its tensor {name} is not implemented")


def _tensor(name: str, header: Header, modules: Mapping[str, str]) -> EncoderTensor:
    """Undoes what the converter did to the tensor."""
    entry = header.tensors[name]
    stored = GgufTensor(entry, plus_one=name == SOFT_NORM)
    if name == PATCHES and modules is QWEN:
        second = header.tensors.get(SECOND_PATCHES)
        if second is None or (second.shape, second.dtype) != (entry.shape, entry.dtype):
            raise ModelError(f"{SECOND_PATCHES} is missing, or is not like {PATCHES}")
        joined = replace(entry, shape=(*entry.shape[:2], 2, *entry.shape[2:]))
        return EncoderTensor(joined, (stored, GgufTensor(second)), lambda *frames: torch.stack(frames, dim=2))
    if name == PATCHES and modules is GEMMA4 and len(entry.shape) == 4:
        outputs, channels, height, width = entry.shape
        flat = replace(entry, shape=(outputs, height * width * channels))
        return EncoderTensor(flat, (stored,), lambda rows: rows.permute(0, 2, 3, 1).flatten(1))
    if name.endswith(("_min", "_max")) and entry.shape == (1,):
        return EncoderTensor(replace(entry, shape=()), (stored,))
    if name.endswith(("attn_q.weight", "attn_k.weight")) and modules is PIXTRAL:
        heads = header.metadata.count("clip.vision.attention.head_count")
        if entry.shape[0] % (2 * heads):
            raise ModelError(f"{name} has {entry.shape[0]} rows, which {heads} heads can't share in pairs")
        stored = replace(stored, head_rows=entry.shape[0] // heads)
    return EncoderTensor(entry, (stored,))
