"""Reads each layer's mixer and MLP from config.json."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engines.backends.delta_net import CONV_TAPS, MAX_DELTA_DIM, DeltaHeads
from engines.backends.ops import MAX_HEAD_DIM, Heads, Rotary
from engines.errors import Declined, ModelError
from engines.formats.config_json import ConfigJson
from engines.native.attention import AttentionSpec
from engines.native.blocks import MixerSpec
from engines.native.delta_net import DeltaNetSpec
from engines.native.families import Family
from engines.native.latent import LatentAttentionSpec
from engines.native.layer import LayerSpec
from engines.native.layer_inputs import LayerInputSpec
from engines.native.mlp_config import read_mlp
from engines.native.rotary import read_rotary, with_query_growth, yarn_score_gain

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
MAX_LAYERS = 4096


def read_layers(family: Family, settings: ConfigJson) -> tuple[LayerSpec, ...]:
    kinds = _attention_kinds(family, settings)
    owners = _state_owners(family, settings, kinds)
    mixers = _mixers(family, settings, kinds, owners)
    inputs = _layer_inputs(settings) if family.layer_inputs else None
    return tuple(
        LayerSpec(
            width=settings.count("hidden_size"),
            mixer=mixer,
            mlp=read_mlp(family, settings, index, borrows_kv=owners[index] != index),
            post_norms=family.post_norms,
            residual_scale=family.multiplier(settings, "residual_multiplier"),
            scales_output=family.scales_layers,
            inputs=inputs,
            state_owner=owners[index],
            writes_last=index == max(owners),
        )
        for index, mixer in enumerate(mixers)
    )


def _attention_kinds(family: Family, settings: ConfigJson) -> list[str]:
    count = settings.count("num_hidden_layers")
    if count > MAX_LAYERS:
        raise ModelError(f"config.json: num_hidden_layers is {count}, over the limit of {MAX_LAYERS}")
    if family.delta_net:
        interval = settings.count("full_attention_interval")
        usual = [LINEAR if (index + 1) % interval else FULL for index in range(count)]
    else:
        usual = [SLIDING if family.slides(settings, index) else FULL for index in range(count)]
    kinds = settings.items("layer_types", count, usual)
    unknown = [kind for kind in kinds if kind not in (FULL, LINEAR if family.delta_net else SLIDING)]
    if unknown:
        raise Declined(f"config.json: layer_types has {unknown[0]!r}, which is not implemented")
    return [*kinds[:-1], FULL] if family.uneven_heads else kinds


def _state_owners(family: Family, settings: ConfigJson, kinds: list[str]) -> list[int]:
    """Says whose KV each layer reads. One that has none reads that of the last layer of its kind that has."""
    shared = settings.count("num_kv_shared_layers", 0, least=0) if family.shares_kv else 0
    owning = max(0, len(kinds) - shared)
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:owning])}
    if not last_of_kind.keys() >= set(kinds):
        raise ModelError(f"config.json: num_kv_shared_layers = {shared} leaves some layers no KV to read")
    return [index if index < owning else last_of_kind[kind] for index, kind in enumerate(kinds)]


def _layer_inputs(settings: ConfigJson) -> LayerInputSpec | None:
    each = settings.count("hidden_size_per_layer_input", 0, least=0)
    tokens = settings.count("vocab_size_per_layer_input", 262_144, least=0)
    if not each:
        return None
    if tokens < settings.count("vocab_size"):
        raise Declined("config.json: vocab_size_per_layer_input is less than vocab_size")
    return LayerInputSpec(settings.count("hidden_size"), settings.count("num_hidden_layers"), each, tokens)


def _with_own_heads(settings: ConfigJson, kind: str, layer: int) -> ConfigJson:
    """Applies what config.json says of this layer's heads, or else what it says of all full layers'."""
    own = {"head_dim": settings.get("global_head_dim")} if kind == FULL else {}
    if own and settings.flag("attention_k_eq_v") and settings.get("num_global_key_value_heads"):
        own["num_key_value_heads"] = settings.get("num_global_key_value_heads")
    if settings.get("per_layer_config") is not None:
        listed = ConfigJson(settings.get("per_layer_config"), "config.json: per_layer_config").values
        found: object = next(
            (value for key, value in listed.items() if key.lstrip("0") == str(layer).lstrip("0")), {}
        )
        own = dict(ConfigJson(found, "config.json: an entry of per_layer_config").values)
    unknown = own.keys() - {"head_dim", "num_key_value_heads"}
    if unknown:
        raise Declined(f"config.json: {min(unknown)} in per_layer_config is not implemented")
    return ConfigJson({**settings.values, **own})


def _mixers(family: Family, settings: ConfigJson, kinds: list[str], owners: list[int]) -> list[MixerSpec]:
    if family.latent_attention:
        return [_latent_attention(family, settings)] * len(kinds)
    specs: list[MixerSpec] = [
        _delta_net(family, settings)
        if kind == LINEAR
        else _attention(family, settings, kind, index, owners[index])
        for index, kind in enumerate(kinds)
    ]
    return _one_of_each(specs)


def _one_of_each(specs: Sequence[MixerSpec]) -> list[MixerSpec]:
    """Makes equal specs one object, so that their layers share what it prepares for a batch."""
    first: dict[MixerSpec, MixerSpec] = {}
    return [first.setdefault(spec, spec) for spec in specs]


def _attention(family: Family, settings: ConfigJson, kind: str, layer: int, owner: int) -> AttentionSpec:
    if family.uneven_heads:
        settings = _with_own_heads(settings, kind, owner)
    heads = replace(_heads(family, settings, kind), borrows_kv=owner != layer)
    bias = settings.flag("attention_bias")
    return AttentionSpec(
        width=settings.count("hidden_size"),
        heads=heads,
        rotary=None if family.skips_rope(settings, layer) else _rotary(family, settings, heads.dim, kind),
        head_norms=family.head_norms or (family.optional_head_norms and settings.flag("use_qk_norm")),
        qkv_bias=bias or family.qkv_bias,
        output_bias=bias and not family.no_output_bias,
        sinks=family.sinks,
        value_norms=family.value_norms,
        values_from_keys=family.uneven_heads and kind == FULL and settings.flag("attention_k_eq_v"),
        gated=family.gated_attention,
    )


def _delta_net(family: Family, settings: ConfigJson) -> DeltaNetSpec:
    settings.require("linear_conv_kernel_dim", CONV_TAPS)
    keys = settings.count("linear_num_key_heads")
    values = settings.count("linear_num_value_heads")
    if values % keys:
        raise ModelError(f"config.json: {values} linear value heads can't share {keys} key heads")
    # Only the settings made for a GGUF have `linear_tiled_heads` and `linear_sorted_qkvz`.
    heads = DeltaHeads(
        keys=keys,
        values=values,
        key_dim=settings.count("linear_key_head_dim"),
        value_dim=settings.count("linear_value_head_dim"),
        epsilon=settings.number("rms_norm_eps"),
        tiled=settings.flag("linear_tiled_heads") and values > keys,
    )
    if max(heads.key_dim, heads.value_dim) > MAX_DELTA_DIM:
        raise Declined(f"config.json: linear attention's heads have over {MAX_DELTA_DIM} dimensions")
    return DeltaNetSpec(
        width=settings.count("hidden_size"),
        heads=heads,
        qkvz_by_head=family.projects_by_head and not settings.flag("linear_sorted_qkvz"),
        strengths_by_head=family.projects_by_head,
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
        scale=family.multiplier(
            settings, "attention_multiplier", 1 if family.unscaled_scores else scalar**-0.5
        ),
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
    if isinstance(values, dict) and not family.uneven_heads and values.get("rope_type") == "proportional":
        raise Declined("config.json: proportional RoPE is implemented only for Gemma 4")
    rotary = read_rotary(values, settings, dim, theta)
    return with_query_growth(rotary, values) if family.query_growth else rotary
