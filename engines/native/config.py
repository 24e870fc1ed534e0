"""Reads config.json into what the decoder needs. A setting that it can't honour is declined."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engines.adapters.sites import LayerSites
from engines.backends.ops import Heads, Mixture, Rotary
from engines.errors import Declined, ModelError
from engines.formats.config_json import ConfigJson
from engines.native.attention import AttentionSpec
from engines.native.blocks import MixerSpec, MlpSpec
from engines.native.families import FAMILIES, Family
from engines.native.mlp import GatedMlpSpec, MixtureSpec
from engines.native.rotary import read_rotary
from engines.precision import Precision

FULL = "full_attention"
SLIDING = "sliding_attention"
MAX_LAYERS = 4096


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerSpec
    mlp: MlpSpec

    @property
    def mixture(self) -> Mixture | None:
        return self.mlp.mixture if isinstance(self.mlp, MixtureSpec) else None


@dataclass(frozen=True)
class DecoderConfig:
    family: Family
    layers: tuple[LayerConfig, ...]
    width: int
    mlp_width: int
    heads: Heads
    vocab_size: int
    max_context: int
    norm_epsilon: float
    tied: bool  # `tie_word_embeddings`. The checkpoint has the last word: see vocabulary.py.
    tied_by_wrapper: bool  # the same setting of a multimodal model around the decoder
    attention_bias: bool
    mlp_bias: bool
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    logit_cap: float  # 0 for none
    own_precision: Precision

    @functools.cached_property
    def lora_sites(self) -> list[LayerSites]:
        """Where an adapter's modules lie, in each layer."""
        return [{**layer.mixer.lora_sites(), **layer.mlp.lora_sites()} for layer in self.layers]


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
    top = ConfigJson(values)
    family, settings = _family(top)
    if family.gelu:
        settings.require("hidden_activation", "gelu_pytorch_tanh")
    else:
        settings.require("hidden_act", "silu", "swish")
    settings.require("rope_interleaved", False)
    settings.require("use_bidirectional_attention", False)
    settings.require("is_causal", True)
    settings.require("per_layer_config", {})

    width = settings.count("hidden_size")
    queries = settings.count("num_attention_heads")
    kv = settings.count("num_key_value_heads", queries)
    dim = settings.count("head_dim", width // queries)
    if queries % kv or dim > 4096:
        raise ModelError(f"config.json: {queries} heads of {dim} dimensions can't share {kv} key-value heads")

    def multiplier(key: str, otherwise: float = 1.0) -> float:
        return settings.number(key, 1) if family.multipliers else otherwise

    def cap(key: str) -> float:
        return settings.number(key, 0) if family.soft_caps else 0

    scalar = settings.number("query_pre_attn_scalar") if family.query_scalar else dim
    scale = multiplier("attention_multiplier", scalar**-0.5)
    heads = Heads(queries, kv, dim, scale, cap=cap("attn_logit_softcapping"))
    dtype = values.get("dtype") or values.get("torch_dtype")
    return DecoderConfig(
        family=family,
        layers=_layers(family, settings, width, heads),
        width=width,
        mlp_width=settings.count("intermediate_size"),
        heads=heads,
        vocab_size=settings.count("vocab_size"),
        max_context=settings.count("max_position_embeddings"),
        norm_epsilon=settings.number("rms_norm_eps"),
        tied=settings.flag("tie_word_embeddings"),
        tied_by_wrapper=top.get("model_type") == "gemma3" and top.flag("tie_word_embeddings", True),
        attention_bias=settings.flag("attention_bias"),
        mlp_bias=settings.flag("mlp_bias"),
        embedding_scale=multiplier(
            "embedding_multiplier", math.sqrt(width) if family.scales_embedding else 1
        ),
        residual_scale=multiplier("residual_multiplier"),
        logit_divisor=multiplier("logits_scaling"),
        logit_cap=cap("final_logit_softcapping"),
        own_precision=Precision.BF16 if dtype in ("bfloat16", "float16") else Precision.F32,
    )


def _family(top: ConfigJson) -> tuple[Family, ConfigJson]:
    kind = top.get("model_type")
    values = top.values
    if kind == "gemma3":  # with a vision tower, which is left unread
        kind = "gemma3_text"
        values = ConfigJson(top.get("text_config"), "config.json: text_config").values
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise Declined(f"the native engine has no models of type {kind!r}")
    if not str(top.get("architectures", ["CausalLM"])).endswith(("CausalLM']", "ConditionalGeneration']")):
        raise ModelError(f"config.json: architectures = {top.get('architectures')} does not generate text")
    return FAMILIES[kind], ConfigJson({**FAMILIES[kind].defaults, **values})


def _layers(family: Family, settings: ConfigJson, width: int, heads: Heads) -> tuple[LayerConfig, ...]:
    count = settings.count("num_hidden_layers")
    if count > MAX_LAYERS:
        raise ModelError(f"config.json: num_hidden_layers is {count}, over the limit of {MAX_LAYERS}")
    window = settings.count("sliding_window", 0, least=0)
    if not settings.flag("use_sliding_window", True):
        window = 0
    usual = [SLIDING if family.slides(settings, index) else FULL for index in range(count)]
    kinds = settings.items("layer_types", count, usual)
    unknown = [kind for kind in kinds if kind not in (FULL, SLIDING)]
    if unknown:
        raise Declined(f"config.json: layer_types has {unknown[0]!r}, which is not implemented")
    attentions = {
        (kind, skips_rope): AttentionSpec(
            width=width,
            heads=replace(heads, window=window if kind == SLIDING else 0),
            rotary=None if skips_rope else _rotary(settings, heads, kind),
            head_norms=family.head_norms,
        )
        for kind in set(kinds)
        for skips_rope in (False, True)
    }
    return tuple(
        LayerConfig(
            attentions[kind, family.skips_rope(settings, index)], _mlp(family, settings, width, index)
        )
        for index, kind in enumerate(kinds)
    )


def _mlp(family: Family, settings: ConfigJson, width: int, layer: int) -> MlpSpec:
    mixture = _mixture(settings, layer) if family.experts else None
    if mixture:
        return MixtureSpec(width, mixture)
    return GatedMlpSpec(width, settings.count("intermediate_size"), family.gelu)


def _rotary(settings: ConfigJson, heads: Heads, kind: str) -> Rotary:
    values = settings.get("rope_scaling") or settings.get("rope_parameters")
    theta = settings.number("rope_theta")
    by_kind = isinstance(values, dict) and (FULL in values or SLIDING in values)
    if kind == SLIDING and settings.get("rope_local_base_freq"):  # Gemma 3 stretches only its full layers
        values = values if by_kind else None
        theta = settings.number("rope_local_base_freq")
    return read_rotary(values.get(kind) if by_kind else values, settings, heads.dim, theta)


def _mixture(settings: ConfigJson, layer: int) -> Mixture | None:
    dense = settings.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise ModelError("config.json: mlp_only_layers must be a list")
    if layer in dense or (layer + 1) % settings.count("decoder_sparse_step", 1):
        return None
    experts = settings.count("num_experts" if settings.get("num_experts") else "num_local_experts")
    chosen = settings.count("num_experts_per_tok")
    if chosen > experts:
        raise ModelError(f"config.json: num_experts_per_tok is {chosen}, but there are {experts} experts")
    width = settings.count("moe_intermediate_size", settings.count("intermediate_size"))
    return Mixture(experts, chosen, width, settings.flag("norm_topk_prob"))
