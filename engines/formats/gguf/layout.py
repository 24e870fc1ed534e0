"""The tensors that a GGUF file must have for its settings, with their names there and in Hugging Face's."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from engines.formats.gguf.delta_net import LINEAR
from engines.formats.gguf.families import GgufFamily


@dataclass(frozen=True)
class ExpectedTensor:
    stored_name: str
    name: str  # with {} for an expert's number, or for a piece's name
    shape: tuple[int, ...]
    head_rows: int = 0
    pieces: tuple[tuple[str, int], ...] = ()  # the matrices that the converter joined in it, with their rows


def expected_tensors(
    family: GgufFamily, config: Mapping[str, Any], present: Container[str]
) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    vocab = config["vocab_size"]
    yield ExpectedTensor("token_embd.weight", "model.embed_tokens.weight", (vocab, width))
    yield ExpectedTensor("output_norm.weight", "model.norm.weight", (width,))
    if not config["tie_word_embeddings"]:
        yield ExpectedTensor("output.weight", "lm_head.weight", (vocab, width))
    if config.get("hidden_size_per_layer_input"):
        each = config["hidden_size_per_layer_input"]
        total = each * config["num_hidden_layers"]
        yield from _module("per_layer_token_embd", "model.embed_tokens_per_layer", vocab, total)
        yield from _module("per_layer_model_proj", "model.per_layer_model_projection", total, width)
        yield from _module("per_layer_proj_norm", "model.per_layer_projection_norm", each)
    for index in range(config["num_hidden_layers"]):
        for tensor in _layer(family, config, index, present):
            stored_name = f"blk.{index}.{tensor.stored_name}"
            name = f"model.layers.{index}.{tensor.name}"
            yield replace(tensor, stored_name=stored_name, name=name)


def unread_prefixes(config: Mapping[str, Any], blocks: int) -> tuple[str, ...]:
    """Lists tensors that a file may have to no effect: whole blocks past the layers, and unused keys and values."""
    layers = config["num_hidden_layers"]
    borrowing = range(layers - config.get("num_kv_shared_layers", 0), layers)
    unused = (f"blk.{index}.attn_{name}." for index in borrowing for name in ("k", "v", "k_norm"))
    return (*unused, *(f"blk.{index}." for index in range(layers, blocks)))


def _layer(
    family: GgufFamily, config: Mapping[str, Any], index: int, present: Container[str]
) -> Iterator[ExpectedTensor]:
    yield from _norms(family, config)
    if family.gemma4:
        yield from _gemma4_layer(family, config, index)
        return
    if family.latent:
        yield from _latent_attention(config, by_head=f"blk.{index}.attn_k_b.weight" in present)
    elif family.hybrid and config["layer_types"][index] == LINEAR:
        yield from _delta_net(family, config, f"blk.{index}.", present)
    else:
        yield from _attention(family, config)
    if family.experts and index >= config.get("first_k_dense_replace", 0):
        yield from _experts(family, config, joined=f"blk.{index}.ffn_gate_up_exps.weight" in present)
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
    if family.gemma or family.gemma4:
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
    gates = queries if family.hybrid else 0
    yield from _module("attn_q", "self_attn.q_proj", queries + gates, width, bias=bias, head_rows=head_rows)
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


def _delta_net(
    family: GgufFamily, config: Mapping[str, Any], block: str, present: Container[str]
) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values

    def projections(joined: str, *apart: tuple[str, str, int]) -> Iterator[ExpectedTensor]:
        """Newer converters join the matrices that earlier ones keep apart."""
        if f"{block}{joined}.weight" not in present:
            for stored_name, name, rows in apart:
                yield from _module(stored_name, f"linear_attn.in_proj_{name}", rows, width)
            return
        pieces = tuple((name, rows) for _, name, rows in apart)
        shape = (sum(rows for _, rows in pieces), width)
        yield ExpectedTensor(f"{joined}.weight", "linear_attn.in_proj_{}.weight", shape, pieces=pieces)

    if config["linear_sorted_qkvz"]:
        yield from projections("attn_qkv_gate", ("attn_qkv", "qkv", channels), ("attn_gate", "z", values))
    else:
        yield from _module("ssm_in", "linear_attn.in_proj_qkvz", channels + values, width)
    if family.tiled_heads:
        yield from projections("ssm_beta_alpha", ("ssm_beta", "b", heads), ("ssm_alpha", "a", heads))
    else:
        yield from _module("ssm_ba", "linear_attn.in_proj_ba", 2 * heads, width)
    yield from _module("ssm_conv1d", "linear_attn.conv1d", channels, config["linear_conv_kernel_dim"])
    yield ExpectedTensor("ssm_a", "linear_attn.rates", (heads,))  # -exp(A_log), which has no exact inverse
    yield ExpectedTensor("ssm_dt.bias", "linear_attn.dt_bias", (heads,))
    yield from _module("ssm_norm", "linear_attn.norm", config["linear_value_head_dim"])
    yield from _module("ssm_out", "linear_attn.out_proj", width, values)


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


def _experts(family: GgufFamily, config: Mapping[str, Any], joined: bool) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    count = config.get("num_experts") or config.get("n_routed_experts") or config["num_local_experts"]
    router = "mlp.router" if family.gpt_oss else "mlp.gate"
    yield from _module("ffn_gate_inp", router, count, width, bias=family.gpt_oss)
    first = {"gate_up": (2 * inner, width)} if joined else {"gate": (inner, width), "up": (inner, width)}
    for name, shape in (first | {"down": (width, inner)}).items():
        yield from _module(f"ffn_{name}_exps", f"mlp.experts.{{}}.{name}_proj", count, *shape)
        if family.gpt_oss:
            yield ExpectedTensor(f"ffn_{name}_exps.bias", f"mlp.experts.{name}_proj_bias", (count, shape[0]))
    if config.get("n_shared_experts"):
        yield from _shared_experts("mlp.shared_experts", config["n_shared_experts"] * inner, width)
    if family.hybrid:
        yield from _shared_experts("mlp.shared_expert", config["shared_expert_intermediate_size"], width)
        yield from _module("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, width)
    if family.sigmoid_experts:
        yield ExpectedTensor("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (count,))


def _shared_experts(module: str, inner: int, width: int) -> Iterator[ExpectedTensor]:
    yield from _module("ffn_gate_shexp", f"{module}.gate_proj", inner, width)
    yield from _module("ffn_up_shexp", f"{module}.up_proj", inner, width)
    yield from _module("ffn_down_shexp", f"{module}.down_proj", width, inner)


def _gemma4_layer(family: GgufFamily, config: Mapping[str, Any], index: int) -> Iterator[ExpectedTensor]:
    width = config["hidden_size"]
    own = {**config, **config["per_layer_config"][str(index)]}
    absent: tuple[str, ...] = ()
    if config["attention_k_eq_v"] and config["layer_types"][index] == "full_attention":
        absent = ("attn_v",)
    if index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]:
        absent = ("attn_k", "attn_v")
        own["intermediate_size"] *= 2 if config["use_double_wide_mlp"] else 1
    yield from (tensor for tensor in _attention(family, own) if not tensor.stored_name.startswith(absent))
    yield from _mlp(family, own)
    yield ExpectedTensor("layer_output_scale.weight", "layer_scalar", (1,))
    each = config["hidden_size_per_layer_input"]
    if each:
        yield from _module("inp_gate", "per_layer_input_gate", each, width)
        yield from _module("proj", "per_layer_projection", width, each)
        yield from _module("post_norm", "post_per_layer_input_norm", width)
    if config.get("enable_moe_block"):
        count = config["num_experts"]
        inner = config["moe_intermediate_size"]
        yield from _module("ffn_gate_inp", "router.proj", count, width)
        yield ExpectedTensor("ffn_gate_inp.scale", "router.scale", (width,))
        yield ExpectedTensor("ffn_down_exps.scale", "router.per_expert_scale", (count,))
        yield from _module("ffn_gate_up_exps", "experts.{}.gate_up_proj", count, 2 * inner, width)
        yield from _module("ffn_down_exps", "experts.{}.down_proj", count, width, inner)
        yield from _module("post_ffw_norm_1", "post_feedforward_layernorm_1", width)
        yield from _module("pre_ffw_norm_2", "pre_feedforward_layernorm_2", width)
        yield from _module("post_ffw_norm_2", "post_feedforward_layernorm_2", width)
