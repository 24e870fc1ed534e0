"""Reads each layer's mixer and MLP from config.json."""

from collections.abc import Sequence
from typing import Any

from engines.backends.ops import MAX_HEAD_DIM, Heads, Rotary
from engines.errors import Declined, ModelError
from engines.formats.config_json import ConfigJson
from engines.native.attention import AttentionSpec
from engines.native.blocks import MixerSpec
from engines.native.families import Family
from engines.native.latent import LatentAttentionSpec
from engines.native.layer import LayerSpec
from engines.native.mlp_config import read_mlp
from engines.native.rotary import read_rotary, with_query_growth, yarn_score_gain

FULL = "full_attention"
SLIDING = "sliding_attention"
MAX_LAYERS = 4096


def read_layers(family: Family, settings: ConfigJson) -> tuple[LayerSpec, ...]:
    kinds = _attention_kinds(family, settings)
    mixers = _mixers(family, settings, kinds)
    return tuple(
        LayerSpec(
            width=settings.count("hidden_size"),
            mixer=mixer,
            mlp=read_mlp(family, settings, index),
            post_norms=family.post_norms,
            residual_scale=family.multiplier(settings, "residual_multiplier"),
            is_last=index == len(kinds) - 1,
        )
        for index, mixer in enumerate(mixers)
    )


def _attention_kinds(family: Family, settings: ConfigJson) -> list[str]:
    count = settings.count("num_hidden_layers")
    if count > MAX_LAYERS:
        raise ModelError(f"config.json: num_hidden_layers is {count}, over the limit of {MAX_LAYERS}")
    usual = [SLIDING if family.slides(settings, index) else FULL for index in range(count)]
    kinds = settings.items("layer_types", count, usual)
    unknown = [kind for kind in kinds if kind not in (FULL, SLIDING)]
    if unknown:
        raise Declined(f"config.json: layer_types has {unknown[0]!r}, which is not implemented")
    return kinds


def _mixers(family: Family, settings: ConfigJson, kinds: list[str]) -> list[MixerSpec]:
    if family.latent_attention:
        return [_latent_attention(family, settings)] * len(kinds)
    specs = [_attention(family, settings, kind, index) for index, kind in enumerate(kinds)]
    return _one_of_each(specs)


def _one_of_each(specs: Sequence[MixerSpec]) -> list[MixerSpec]:
    """Makes equal specs one object, so that their layers share what it prepares for a batch."""
    first: dict[MixerSpec, MixerSpec] = {}
    return [first.setdefault(spec, spec) for spec in specs]


def _attention(family: Family, settings: ConfigJson, kind: str, layer: int) -> AttentionSpec:
    heads = _heads(family, settings, kind)
    bias = settings.flag("attention_bias")
    return AttentionSpec(
        width=settings.count("hidden_size"),
        heads=heads,
        rotary=None if family.skips_rope(settings, layer) else _rotary(family, settings, heads.dim, kind),
        head_norms=family.head_norms or (family.optional_head_norms and settings.flag("use_qk_norm")),
        qkv_bias=bias or family.qkv_bias,
        output_bias=bias and not family.no_output_bias,
        sinks=family.sinks,
    )


def _latent_attention(family: Family, settings: ConfigJson) -> LatentAttentionSpec:
    settings.require("attention_bias", False)
    unrotated = settings.count("qk_nope_head_dim")
    rotated = settings.count("qk_rope_head_dim")
    latent = settings.count("kv_lora_rank")
    if rotated + latent > MAX_HEAD_DIM:
        raise Declined(f"config.json: kv_lora_rank and qk_rope_head_dim add up to over {MAX_HEAD_DIM}")
    rotary = _rotary(family, settings, rotated, FULL)
    return LatentAttentionSpec(
        width=settings.count("hidden_size"),
        queries=settings.count("num_attention_heads"),
        query_rank=settings.count("q_lora_rank", 0, least=0),
        latent=latent,
        unrotated=unrotated,
        rotated=rotated,
        value_dim=settings.count("v_head_dim"),
        scale=(unrotated + rotated) ** -0.5 * yarn_score_gain(_rope_values(settings)),
        rotary=rotary,
        interleaved=settings.flag("rope_interleave"),
    )


def _heads(family: Family, settings: ConfigJson, kind: str) -> Heads:
    queries = settings.count("num_attention_heads")
    kv = settings.count("num_key_value_heads", queries)
    dim = settings.count("head_dim", settings.count("hidden_size") // queries)
    if queries % kv or dim > 4096:
        raise ModelError(f"config.json: {queries} heads of {dim} dimensions can't share {kv} key-value heads")
    window = settings.count("sliding_window", 0, least=0)
    slides = settings.flag("use_sliding_window", True) and kind == SLIDING
    scalar = settings.number("query_pre_attn_scalar") if family.query_scalar else dim
    return Heads(
        queries,
        kv,
        dim,
        scale=family.multiplier(settings, "attention_multiplier", scalar**-0.5),
        window=window if slides else 0,
        cap=family.cap(settings, "attn_logit_softcapping"),
    )


def _rope_values(settings: ConfigJson) -> Any:
    return settings.get("rope_scaling") or settings.get("rope_parameters")


def _rotary(family: Family, settings: ConfigJson, dim: int, kind: str) -> Rotary:
    values = _rope_values(settings)
    theta = settings.number("rope_theta")
    by_kind = isinstance(values, dict) and (FULL in values or SLIDING in values)
    if kind == SLIDING and settings.get("rope_local_base_freq"):  # Gemma 3 stretches only its full layers
        values = values if by_kind else None
        theta = settings.number("rope_local_base_freq")
    values = values.get(kind) if by_kind else values
    rotary = read_rotary(values, settings, dim, theta)
    return with_query_growth(rotary, values) if family.query_growth else rotary
