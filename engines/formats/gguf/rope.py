"""RoPE's settings, which a GGUF file keeps partly in keys and partly in tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from engines.errors import ModelError
from engines.formats.gguf.families import MINISTRAL3, GgufFamily
from engines.formats.gguf.metadata import Metadata

FACTORS = "rope_freqs.weight"
LONG = "rope_factors_long.weight"
SHORT = "rope_factors_short.weight"
TENSORS = (FACTORS, LONG, SHORT)


def rope_parameters(
    keys: Metadata, family: GgufFamily, tensors: Mapping[str, list[float]], dimensions: int, context: int
) -> dict[str, Any]:
    """Returns the settings in transformers 5's form, with one more type: "factors" divides each frequency."""
    for name, factors in tensors.items():
        if len(factors) != dimensions // 2 or not all(0 < factor < 1e30 for factor in factors):
            raise ModelError(f"{name} must hold {dimensions // 2} positive numbers")
    kind = keys.text("rope.scaling.type", "linear")
    old_factor = keys.optional_number("rope.scale_linear")
    factor = keys.optional_number("rope.scaling.factor", old_factor) or 1.0
    original = keys.count("rope.scaling.original_context_length", 0, least=0) or context
    if family.gpt_oss and kind != "yarn":
        keys.refuse("rope.scaling.type")
    if kind == "none" or (kind in ("linear", "longrope") and factor == 1):
        scaling = _from_tensors(keys, tensors, original, context, kind == "longrope")
    elif tensors:
        raise ModelError(
            f"{min(tensors)} together with RoPE scaling of type {kind[:80]!r} is not implemented"
        )
    elif kind == "linear":
        scaling = {"rope_type": "linear", "factor": factor}
    elif kind == "yarn" and family is MINISTRAL3:
        scaling = _ministral3_yarn(keys)
    elif kind == "yarn" and family.latent:
        scaling = _deepseek_yarn(keys)
    elif kind == "yarn":
        scaling = _yarn(keys, factor)
    else:
        keys.refuse("rope.scaling.type")
    if family.gpt_oss:  # it doesn't truncate, which the converters of its first files had no key for
        scaling["truncate"] = keys.flag("rope.scaling.yarn_truncate", False)
    sections = keys.get("rope.dimension_sections") if family.vision else None
    if isinstance(sections, np.ndarray):  # only images need them, and a model that sees has them checked
        scaling["mrope_section"] = sections[:3].tolist()
    if "attention_factor" not in scaling:
        keys.require("rope.scaling.attn_factor", 1)
    return scaling | {"rope_theta": keys.number("rope.freq_base", family.usual_theta)}


def _from_tensors(
    keys: Metadata, tensors: Mapping[str, list[float]], original: int, context: int, long: bool
) -> dict[str, Any]:
    if not long and not tensors:
        return {"rope_type": "default"}
    if not long and tensors.keys() == {FACTORS}:
        return {"rope_type": "factors", "factors": tensors[FACTORS]}
    if tensors.keys() != {LONG, SHORT}:
        raise ModelError(f"longrope scaling needs both {LONG} and {SHORT}, and no {FACTORS}")
    return {
        "rope_type": "longrope",
        "long_factor": tensors[LONG],
        "short_factor": tensors[SHORT],
        "factor": context / original,
        "original_max_position_embeddings": original,
        "attention_factor": keys.number("rope.scaling.attn_factor", 1),
    }


def _yarn(keys: Metadata, factor: float) -> dict[str, Any]:
    keys.require("rope.scaling.yarn_log_multiplier", 0)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    attention = keys.number("rope.scaling.yarn_attn_factor", usual)
    # Converters store either of config.json's `attention_factor` and `attn_factor` under that key. The
    # second is set to cancel the usual value, and neither transformers nor llama.cpp applies it.
    if math.isclose(attention * usual, 1, rel_tol=1e-6):
        attention = usual
    return _yarn_frequencies(keys) | {
        "attention_factor": attention * keys.number("rope.scaling.attn_factor", 1)
    }


def _ministral3_yarn(keys: Metadata) -> dict[str, Any]:
    """No converter stores `mscale`. It is 1 in Mistral's models, and llama.cpp takes it to be."""
    return _yarn_frequencies(keys) | {
        "mscale": 1.0,
        "mscale_all_dim": keys.number_or_zero("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": keys.number_or_zero("attention.temperature_scale"),
    }


def _deepseek_yarn(keys: Metadata) -> dict[str, Any]:
    """Converters store a tenth of `mscale_all_dim`, and llama.cpp takes `mscale` to equal it."""
    strength = 10 * keys.number_or_zero("rope.scaling.yarn_log_multiplier")
    return _yarn_frequencies(keys) | {"mscale": strength, "mscale_all_dim": strength}


def _yarn_frequencies(keys: Metadata) -> dict[str, Any]:
    keys.require("rope.scaling.yarn_ext_factor", 1, -1)
    return {
        "rope_type": "yarn",
        "factor": keys.number("rope.scaling.factor"),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length"),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }
