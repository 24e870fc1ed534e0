"""Finds the decoder's settings in config.json. A multimodal model's other towers are left unread."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.errors import Declined
from engines.formats.config_json import ConfigJson
from engines.native.families import FAMILIES, Family


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model that, on text alone, computes just what its decoder does."""

    decoder: str  # its family
    names_decoder: bool = False  # `text_config` may give another family
    tied: bool = False  # the default of its own `tie_word_embeddings`
    was_on_transformers: bool = False  # as in `Family`. That release refuses the others.


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", tied=True),
    "gemma4": Wrapper("gemma4_text", tied=True, was_on_transformers=True),
    "gemma4_unified": Wrapper("gemma4_unified_text", tied=True, was_on_transformers=True),
    "idefics3": Wrapper("llama", names_decoder=True),
    "internvl": Wrapper("qwen2", names_decoder=True, tied=True),
    "llava": Wrapper("llama", names_decoder=True),
    "llava_next": Wrapper("llama", names_decoder=True),
    "llava_onevision": Wrapper("qwen2", names_decoder=True),
    "mistral3": Wrapper("mistral", names_decoder=True, tied=True),
    "qwen2_5_vl": Wrapper("qwen2_vl_text"),
    "qwen2_vl": Wrapper("qwen2_vl_text"),
    "qwen3_5": Wrapper("qwen3_5_text", was_on_transformers=True),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", was_on_transformers=True),
    "qwen3_vl": Wrapper("qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text"),
    "smolvlm": Wrapper("llama", names_decoder=True),
}


def find_decoder(top: ConfigJson) -> tuple[Family, ConfigJson, Wrapper | None]:
    """Returns the decoder's family, its settings with that family's defaults, and the model around it."""
    kind = top.get("model_type")
    text = top
    wrapper = WRAPPERS.get(kind) if isinstance(kind, str) else None
    if wrapper:
        # Qwen2-VL was published with its decoder's settings at the top.
        text = ConfigJson(top.get("text_config", top.values), "config.json: text_config")
        kind = text.get("model_type", wrapper.decoder) if wrapper.names_decoder else wrapper.decoder
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise Declined(f"the native engine has no models of type {kind!r}")
    family = FAMILIES[kind]
    return family, ConfigJson({**family.defaults, **text.values}), wrapper


def was_on_transformers(values: Mapping[str, Any]) -> bool:
    """Says whether config.json is of a native model that release 70dc826 runs on the transformers engine."""
    kind = str(values.get("model_type"))
    known = WRAPPERS.get(kind) or FAMILIES.get(kind)
    return known is not None and known.was_on_transformers
