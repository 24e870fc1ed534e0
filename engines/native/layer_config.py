"""Reads each layer's mixer and MLP from config.json."""

from collections.abc import Sequence
from dataclasses import replace

from engines.backends.ops import Clamp, Heads, Mixture, Rotary
from engines.errors import Declined, ModelError
from engines.formats.config_json import ConfigJson
from engines.native.attention import AttentionSpec
from engines.native.blocks import MixerSpec, MlpSpec
from engines.native.families import Family
from engines.native.layer import LayerSpec
from engines.native.mixture import MixtureSpec
from engines.native.mlp import GatedMlpSpec
from engines.native.rotary import read_rotary, with_query_growth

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
            mlp=_mlp(family, settings, index),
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
        head_norms=family.head_norms,
        qkv_bias=bias or family.qkv_bias,
        output_bias=bias,
        sinks=family.sinks,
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


def _rotary(family: Family, settings: ConfigJson, dim: int, kind: str) -> Rotary:
    values = settings.get("rope_scaling") or settings.get("rope_parameters")
    theta = settings.number("rope_theta")
    by_kind = isinstance(values, dict) and (FULL in values or SLIDING in values)
    if kind == SLIDING and settings.get("rope_local_base_freq"):  # Gemma 3 stretches only its full layers
        values = values if by_kind else None
        theta = settings.number("rope_local_base_freq")
    values = values.get(kind) if by_kind else values
    rotary = read_rotary(values, settings, dim, theta)
    return with_query_growth(rotary, values) if family.query_growth else rotary


def _mlp(family: Family, settings: ConfigJson, layer: int) -> MlpSpec:
    width = settings.count("hidden_size")
    mixture = _mixture(family, settings, layer) if family.experts else None
    dense = GatedMlpSpec(width, settings.count("intermediate_size"), family.gelu, settings.flag("mlp_bias"))
    return MixtureSpec(width, mixture, biased=family.clamped_experts) if mixture else dense


def _mixture(family: Family, settings: ConfigJson, layer: int) -> Mixture | None:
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
    mixture = Mixture(experts, chosen, width, settings.flag("norm_topk_prob") or family.always_normalizes)
    if family.clamped_experts:
        return replace(mixture, clamp=Clamp(settings.number("swiglu_limit"), settings.number("swiglu_alpha")))
    return mixture
