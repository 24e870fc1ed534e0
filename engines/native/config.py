"""Reads config.json into what the decoder needs. A setting that it can't honour is declined."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.adapters.sites import LayerSites
from engines.errors import ModelError
from engines.formats.config_json import ConfigJson
from engines.native.families import Family
from engines.native.layer import LayerSpec
from engines.native.layer_config import read_layers
from engines.native.layer_inputs import LayerInputSpec
from engines.native.wrappers import find_decoder, was_on_transformers
from engines.precision import Precision


@dataclass(frozen=True)
class DecoderConfig:
    family: Family
    layers: tuple[LayerSpec, ...]
    width: int
    vocab_size: int
    max_context: int
    norm_epsilon: float
    tied: bool  # `tie_word_embeddings`. The checkpoint has the last word: see vocabulary.py.
    tied_by_wrapper: bool  # the same setting of a multimodal model around the decoder
    embedding_scale: float
    logit_divisor: float
    logit_cap: float  # 0 for none
    own_precision: Precision
    was_on_transformers: bool

    @property
    def layer_inputs(self) -> LayerInputSpec | None:
        return self.layers[0].inputs

    @property
    def unsplittable(self) -> str:
        """Why the layers stay together but for `cuts`, or an empty string. Protocol 1 knows no such cuts."""
        if any(layer.state_owner != index for index, layer in enumerate(self.layers)):
            return "its layers share state"
        return "each of its layers reads the tokens" if self.layer_inputs else ""

    @property
    def cuts(self) -> tuple[int, ...]:
        """The layers with which a later stage may start: none from there on reads an earlier layer's state."""
        owners = [layer.state_owner for layer in self.layers]
        return tuple(index for index in range(1, len(owners)) if min(owners[index:]) >= index)

    @functools.cached_property
    def lora_sites(self) -> list[LayerSites]:
        """Where an adapter's modules lie, in each layer."""
        return [layer.lora_sites() for layer in self.layers]


def read_config(values: Mapping[str, Any]) -> DecoderConfig:
    top = ConfigJson(values)
    family, settings, wrapper = find_decoder(top)
    if not str(top.get("architectures", ["CausalLM"])).endswith(("CausalLM']", "ConditionalGeneration']")):
        raise ModelError(f"config.json: architectures = {top.get('architectures')} does not generate text")
    if family.gelu:
        settings.require("hidden_activation", "gelu_pytorch_tanh")
    else:
        settings.require("hidden_act", "silu", "swish")
    settings.require("rope_interleaved", False)
    settings.require("use_bidirectional_attention", False, "vision")
    settings.require("is_causal", True)
    if not family.uneven_heads:
        settings.require("per_layer_config", {})

    width = settings.count("hidden_size")
    embedding_scale = math.sqrt(width) if family.scales_embedding else 1
    dtype = values.get("dtype") or values.get("torch_dtype")
    own_precision = Precision.BF16 if dtype in ("bfloat16", "float16") else Precision.F32
    if ConfigJson(top.get("quantization_config") or {}, "quantization_config").get("quant_method") == "mxfp4":
        own_precision = Precision.Q8  # which leaves its experts as they are
    return DecoderConfig(
        family=family,
        layers=read_layers(family, settings),
        width=width,
        vocab_size=settings.count("vocab_size"),
        max_context=settings.count("max_position_embeddings"),
        norm_epsilon=settings.number("rms_norm_eps"),
        tied=settings.flag("tie_word_embeddings"),
        tied_by_wrapper=wrapper is not None and top.flag("tie_word_embeddings", wrapper.tied),
        embedding_scale=family.multiplier(settings, "embedding_multiplier", embedding_scale),
        logit_divisor=family.multiplier(settings, "logits_scaling"),
        logit_cap=family.cap(settings, "final_logit_softcapping"),
        own_precision=own_precision,
        was_on_transformers=was_on_transformers(values),
    )
