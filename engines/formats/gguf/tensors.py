"""Gives a GGUF file's tensors Hugging Face's names, and reads them with Hugging Face's order and meaning."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import gguf.quants
import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf.families import GgufFamily

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTIZED = {kind.name for kind in gguf.GGMLQuantizationType if hasattr(gguf.quants, kind.name)} - {"BF16"}


@dataclass(frozen=True)
class GgufTensor:
    """Where a tensor lies in the file, and what the converter did to it that reading must undo."""

    entry: TensorInfo
    head_rows: int = 0  # if not 0, each run of so many rows has its two halves interleaved
    plus_one: bool = False  # the converter added 1 to it, as it does to Gemma's norms

    def raw_rows(self, files: Files, start: int, end: int) -> Tensor:
        entry = self.entry
        run = self.head_rows or 1
        row_bytes = entry.length // entry.shape[0]
        if not 0 <= start <= end <= entry.shape[0]:
            raise IndexError(f"rows {start} to {end} of {entry.shape[0]}")
        if start == end:
            return torch.empty(0, row_bytes, dtype=torch.uint8)
        first = start - start % run
        last = end + -end % run
        data = files.read(entry.file, entry.offset + first * row_bytes, (last - first) * row_bytes)
        rows = torch.frombuffer(data, dtype=torch.uint8).view(-1, row_bytes)
        if self.head_rows:
            rows = rows.view(-1, run // 2, 2, row_bytes).transpose(1, 2).reshape(-1, row_bytes)
        if self.plus_one:
            rows = (rows.view(torch.float32) - 1).view(torch.uint8)
        return rows[start - first : end - first]

    def rows(self, files: Files, start: int, end: int) -> Tensor:
        raw = self.raw_rows(files, start, end)
        shape = (end - start, *self.entry.shape[1:])
        if self.entry.dtype in FLOATS:
            return raw.view(FLOATS[self.entry.dtype]).view(shape)
        if start == end:
            return torch.empty(shape)
        kind = gguf.GGMLQuantizationType[self.entry.dtype]
        return torch.from_numpy(gguf.quants.dequantize(raw.numpy(), kind))


@dataclass(frozen=True)
class _Expected:
    stored_name: str
    name: str  # with {} for an expert's number
    shape: tuple[int, ...]
    head_rows: int = 0


def name_tensors(
    tensors: Mapping[str, TensorInfo], family: GgufFamily, config: Mapping[str, Any]
) -> dict[str, GgufTensor]:
    """Returns the tensors by Hugging Face's names. The file must have just those that the config implies."""
    expected = {tensor.stored_name: tensor for tensor in _model(family, config)}
    unknown = tensors.keys() - expected.keys()
    if unknown:
        raise ModelError(f"the GGUF file's tensor {min(unknown)} is not implemented for {family.model_type}")
    named = {}
    for stored_name, tensor in expected.items():
        entry = tensors.get(stored_name)
        if entry is None:
            raise ModelError(f"the GGUF file has no tensor {stored_name}")
        if entry.shape != tensor.shape:
            raise ModelError(
                f"{stored_name} has shape {list(entry.shape)}, but the model's settings imply {list(tensor.shape)}"
            )
        plus_one = family.gemma and stored_name.endswith("norm.weight")
        readable = entry.dtype in FLOATS or (entry.dtype in QUANTIZED and len(entry.shape) > 1)
        if not readable or (plus_one and entry.dtype != "F32"):
            raise ModelError(f"{stored_name} is {entry.dtype}, which can't be read")
        if len(entry.shape) < 3:
            named[tensor.name] = GgufTensor(entry, tensor.head_rows, plus_one)
            continue
        length = entry.length // entry.shape[0]
        for expert in range(entry.shape[0]):
            part = replace(entry, shape=entry.shape[1:], offset=entry.offset + expert * length, length=length)
            named[tensor.name.format(expert)] = GgufTensor(part)
    return named


def _model(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[_Expected]:
    width = config["hidden_size"]
    vocab = config["vocab_size"]
    yield _Expected("token_embd.weight", "model.embed_tokens.weight", (vocab, width))
    yield _Expected("output_norm.weight", "model.norm.weight", (width,))
    if not config["tie_word_embeddings"]:
        yield _Expected("output.weight", "lm_head.weight", (vocab, width))
    layer = [*_norms(family, config), *_attention(family, config), *_mlp(family, config)]
    for index in range(config["num_hidden_layers"]):
        for tensor in layer:
            stored_name = f"blk.{index}.{tensor.stored_name}"
            name = f"model.layers.{index}.{tensor.name}"
            yield _Expected(stored_name, name, tensor.shape, tensor.head_rows)


def _module(
    stored_name: str, name: str, *shape: int, bias: bool = False, head_rows: int = 0
) -> Iterator[_Expected]:
    yield _Expected(f"{stored_name}.weight", f"{name}.weight", shape, head_rows)
    if bias:
        yield _Expected(f"{stored_name}.bias", f"{name}.bias", shape[:1], head_rows)


def _norms(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[_Expected]:
    width = config["hidden_size"]
    yield from _module("attn_norm", "input_layernorm", width)
    if family.gemma:
        yield from _module("post_attention_norm", "post_attention_layernorm", width)
        yield from _module("ffn_norm", "pre_feedforward_layernorm", width)
        yield from _module("post_ffw_norm", "post_feedforward_layernorm", width)
    else:
        yield from _module("ffn_norm", "post_attention_layernorm", width)


def _attention(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[_Expected]:
    width = config["hidden_size"]
    dim = config["head_dim"]
    bias = config.get("attention_bias", False)
    queries = config["num_attention_heads"] * dim
    keys = config["num_key_value_heads"] * dim
    yield from _module("attn_output", "self_attn.o_proj", width, queries, bias=bias)
    if family.fused:
        yield from _module("attn_qkv", "self_attn.qkv_proj", queries + 2 * keys, width)
        return
    bias = bias or family.qkv_bias
    head_rows = dim if family.interleaved else 0
    yield from _module("attn_q", "self_attn.q_proj", queries, width, bias=bias, head_rows=head_rows)
    yield from _module("attn_k", "self_attn.k_proj", keys, width, bias=bias, head_rows=head_rows)
    yield from _module("attn_v", "self_attn.v_proj", keys, width, bias=bias)
    if family.qk_norm:
        yield from _module("attn_q_norm", "self_attn.q_norm", dim)
        yield from _module("attn_k_norm", "self_attn.k_norm", dim)


def _mlp(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[_Expected]:
    width = config["hidden_size"]
    bias = config.get("mlp_bias", False)
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    if family.experts:
        count = config.get("num_experts") or config["num_local_experts"]
        yield from _module("ffn_gate_inp", "mlp.gate", count, width)
        yield from _module("ffn_gate_exps", "mlp.experts.{}.gate_proj", count, inner, width)
        yield from _module("ffn_up_exps", "mlp.experts.{}.up_proj", count, inner, width)
        yield from _module("ffn_down_exps", "mlp.experts.{}.down_proj", count, width, inner)
        return
    if family.fused:
        yield from _module("ffn_up", "mlp.gate_up_proj", 2 * inner, width)
    else:
        yield from _module("ffn_gate", "mlp.gate_proj", inner, width, bias=bias)
        yield from _module("ffn_up", "mlp.up_proj", inner, width, bias=bias)
    yield from _module("ffn_down", "mlp.down_proj", width, inner, bias=bias)
