"""RoPE's frequencies, under each way of stretching them."""

import math
from dataclasses import replace
from typing import Any

from engines.backends.ops import Rotary
from engines.errors import Declined, ModelError
from engines.formats.config_json import ConfigJson


def read_rotary(values: Any, model: ConfigJson, head_dim: int, theta: float) -> Rotary:
    """Reads the RoPE settings in `values`. Older models keep some of them beside the others, in `model`."""
    rope = ConfigJson(values or {}, "config.json: the RoPE settings")
    rotary = _read_frequencies(rope, model, head_dim, theta)
    sections = rope.get("mrope_section")  # only images need them, and a model that sees has them checked
    return replace(rotary, sections=tuple(sections)) if isinstance(sections, list) else rotary


def _read_frequencies(rope: ConfigJson, model: ConfigJson, head_dim: int, theta: float) -> Rotary:
    if rope.get("rope_type") == "proportional":
        return _proportional(rope, head_dim, rope.number("rope_theta", theta))
    dim = int(head_dim * rope.number("partial_rotary_factor", model.number("partial_rotary_factor", 1)))
    if dim % 2 or not 0 < dim <= head_dim:
        raise ModelError(f"config.json: RoPE can't rotate {dim} of a head's {head_dim} dimensions")
    theta = rope.number("rope_theta", theta)
    longest = model.count("max_position_embeddings")
    trained = model.count(
        "original_max_position_embeddings", rope.count("original_max_position_embeddings", longest)
    )
    plain = tuple(theta ** (-i / dim) for i in range(0, dim, 2))

    def divided(key: str) -> tuple[float, ...]:
        factors = (ConfigJson({key: factor}).number(key) for factor in rope.items(key, len(plain)))
        return tuple(frequency / factor for frequency, factor in zip(plain, factors, strict=True))

    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "su" or (kind == "yarn" and rope.get("long_factor")):  # older names for it
        kind = "longrope"
    match kind:
        case "default" | "dynamic":  # dynamic NTK begins only beyond the longest context that we serve
            return Rotary(plain)
        case "mrope":  # a text token has the same position on each of its axes
            return Rotary(plain)
        case "linear":
            return Rotary(tuple(frequency / rope.number("factor") for frequency in plain))
        case "factors":  # how a GGUF holds Llama 3's
            return Rotary(divided("factors"))
        case "llama3":
            low = rope.number("low_freq_factor")
            high = rope.number("high_freq_factor")
            turns = [trained * frequency / math.tau for frequency in plain]
            return Rotary(_blend(plain, [1 - _ramp(t, low, high) for t in turns], rope.number("factor")))
        case "yarn":
            return _yarn(rope, plain, theta, trained, rope.number("factor", longest / trained))
        case "longrope":
            stretch = max(1, rope.number("factor", longest / trained))
            scale = rope.number(
                "attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(2, trained)))
            )
            return Rotary(divided("short_factor"), scale, divided("long_factor"), switch=trained)
    raise Declined(f"config.json: RoPE scaling of type {kind!r} is not implemented")


def with_query_growth(rotary: Rotary, values: Any) -> Rotary:
    rope = ConfigJson(values or {})
    growth = rope.number("llama_4_scaling_beta", 0)
    if not growth:
        return rotary
    return replace(rotary, query_growth=growth, growth_period=rope.count("original_max_position_embeddings"))


def yarn_score_gain(values: Any) -> float:
    """Returns what latent attention multiplies its scores by. RoPE's own scale reaches only the rotated part."""
    rope = ConfigJson(values or {})
    strength = rope.number("mscale_all_dim", 0)
    if not strength or rope.get("rope_type", rope.get("type", "default")) == "default":
        return 1
    return _gain(rope.number("factor"), strength) ** 2


def _proportional(rope: ConfigJson, head_dim: int, theta: float) -> Rotary:
    """Pairs up all of a head's dimensions, but turns only the fastest pairs."""
    turning = int(rope.number("partial_rotary_factor", 1) * head_dim // 2)
    factor = rope.number("factor", 1)
    pairs = range(head_dim // 2)
    return Rotary(tuple(theta ** (-2 * pair / head_dim) / factor if pair < turning else 0 for pair in pairs))


def _gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(1, factor))


def _ramp(value: float, low: float, high: float) -> float:
    return 0.0 if value <= low else 1.0 if value >= high else (value - low) / (high - low)


def _blend(plain: tuple[float, ...], shares: list[float], factor: float) -> tuple[float, ...]:
    """Returns each frequency with that share of it slowed by the factor."""
    return tuple(
        frequency * (1 - share + share / factor) for frequency, share in zip(plain, shares, strict=True)
    )


def _yarn(rope: ConfigJson, plain: tuple[float, ...], theta: float, trained: int, factor: float) -> Rotary:
    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (times * math.tau)) / math.log(max(theta, 2))

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    shares = [_ramp(pair, max(low, 0), min(high, 2 * len(plain) - 1)) for pair in range(len(plain))]
    own = rope.number("mscale", 0)
    overall = rope.number("mscale_all_dim", 0)
    gain = _gain(factor, own) / _gain(factor, overall) if own and overall else _gain(factor, 1)
    scale = rope.number("attention_factor", gain)
    return Rotary(_blend(plain, shares, factor), scale)
