"""The tensors that a GGUF file must have for its settings, with their names there and in Hugging Face's."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from engines.formats.gguf.families import GgufFamily


@dataclass(frozen=True)
class ExpectedTensor:
    stored_name: str
    name: str  # with {} for an expert's number
    shape: tuple[int, ...]
    head_rows: int = 0


def expected_tensors(
    family: GgufFamily, config: Mapping[str, Any], present: Container[str]
) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    vocab = config["vocab_size"]
    yield ExpectedTensor("token_embd.weight", "model.embed_tokens.weight", (vocab, width))
    yield ExpectedTensor("output_norm.weight", "model.norm.weight", (width,))
    if not config["tie_word_embeddings"]:
        yield ExpectedTensor("output.weight", "lm_head.weight", (vocab, width))
    for index in range(config["num_hidden_layers"]):
        for tensor in _layer(family, config, index, present):
            stored_name = f"blk.{index}.{tensor.stored_name}"
            name = f"model.layers.{index}.{tensor.name}"
            yield ExpectedTensor(stored_name, name, tensor.shape, tensor.head_rows)


def _layer(
    family: GgufFamily, config: Mapping[str, Any], index: int, present: Container[str]
) -> Iterator[ExpectedTensor]:
    yield from _norms(family, config)
    if family.latent:
        yield from _latent_attention(config, by_head=f"blk.{index}.attn_k_b.weight" in present)
    else:
        yield from _attention(family, config)
    if family.experts and index >= config.get("first_k_dense_replace", 0):
        yield from _experts(family, config)
    else:
        yield from _mlp(family, config)


def _module(
    stored_name: str, name: str, *shape: int, bias: bool = False, head_rows: int = 0
) -> Iterator[ExpectedTensor]:
    yield ExpectedTensor(f"{stored_name}.weight", f"{name}.weight", shape, head_rows)
    if bias:
        yield ExpectedTensor(f"{stored_name}.bias", f"{name}.bias", shape[:1], head_rows)


def _norms(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    yield from _module("attn_norm", "input_layernorm", width)
    if family.gemma:
        yield from _module("post_attention_norm", "post_attention_layernorm", width)
        yield from _module("ffn_norm", "pre_feedforward_layernorm", width)
        yield from _module("post_ffw_norm", "post_feedforward_layernorm", width)
    else:
        yield from _module(family.mlp_norm, "post_attention_layernorm", width)


def _attention(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    dim = config["head_dim"]
    bias = config.get("attention_bias", False)
    queries = config["num_attention_heads"] * dim
    keys = config["num_key_value_heads"] * dim
    yield from _module(
        "attn_output", "self_attn.o_proj", width, queries, bias=bias and not family.sigmoid_experts
    )
    if family.fused:
        yield from _module("attn_qkv", "self_attn.qkv_proj", queries + 2 * keys, width)
        return
    bias = bias or family.qkv_bias
    head_rows = dim if family.interleaved else 0
    yield from _module("attn_q", "self_attn.q_proj", queries, width, bias=bias, head_rows=head_rows)
    yield from _module("attn_k", "self_attn.k_proj", keys, width, bias=bias, head_rows=head_rows)
    yield from _module("attn_v", "self_attn.v_proj", keys, width, bias=bias)
    if family.gpt_oss:
        yield ExpectedTensor("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],))
    if family.qk_norm or config.get("use_qk_norm"):
        yield from _module("attn_q_norm", "self_attn.q_norm", dim)
        yield from _module("attn_k_norm", "self_attn.k_norm", dim)


def _latent_attention(config: Mapping[str, Any], by_head: bool) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    rank = config["q_lora_rank"]
    latent = config["kv_lora_rank"]
    unrotated = config["qk_nope_head_dim"]
    rotated = config["qk_rope_head_dim"]
    value_dim = config["v_head_dim"]
    if rank:
        yield from _module("attn_q_a", "self_attn.q_a_proj", rank, width)
        yield from _module("attn_q_a_norm", "self_attn.q_a_layernorm", rank)
        yield from _module("attn_q_b", "self_attn.q_b_proj", heads * (unrotated + rotated), rank)
    else:
        yield from _module("attn_q", "self_attn.q_proj", heads * (unrotated + rotated), width)
    yield from _module("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", latent + rotated, width)
    yield from _module("attn_kv_a_norm", "self_attn.kv_a_layernorm", latent)
    if by_head:
        yield from _module("attn_k_b", "self_attn.k_b_proj.{}", heads, latent, unrotated)
        yield from _module("attn_v_b", "self_attn.v_b_proj.{}", heads, value_dim, latent)
    else:
        yield from _module("attn_kv_b", "self_attn.kv_b_proj", heads * (unrotated + value_dim), latent)
    yield from _module("attn_output", "self_attn.o_proj", width, heads * value_dim)


def _mlp(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    bias = config.get("mlp_bias", False)
    inner = config["intermediate_size"]
    if family.fused:
        yield from _module("ffn_up", "mlp.gate_up_proj", 2 * inner, width)
    else:
        yield from _module("ffn_gate", "mlp.gate_proj", inner, width, bias=bias)
        yield from _module("ffn_up", "mlp.up_proj", inner, width, bias=bias)
    yield from _module("ffn_down", "mlp.down_proj", width, inner, bias=bias)


def _experts(family: GgufFamily, config: Mapping[str, Any]) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    count = config.get("num_experts") or config.get("n_routed_experts") or config["num_local_experts"]
    router = "mlp.router" if family.gpt_oss else "mlp.gate"
    yield from _module("ffn_gate_inp", router, count, width, bias=family.gpt_oss)
    for name, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
        yield from _module(f"ffn_{name}_exps", f"mlp.experts.{{}}.{name}_proj", count, *shape)
        if family.gpt_oss:
            yield ExpectedTensor(f"ffn_{name}_exps.bias", f"mlp.experts.{name}_proj_bias", (count, shape[0]))
        if config.get("n_shared_experts"):
            shared = config["n_shared_experts"] * inner
            rows, inputs = (width, shared) if name == "down" else (shared, width)
            yield from _module(f"ffn_{name}_shexp", f"mlp.shared_experts.{name}_proj", rows, inputs)
    if family.sigmoid_experts:
        yield ExpectedTensor("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (count,))
