"""An encoder's settings, from config.json."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from engines.backends.ops import Rotary
from engines.errors import ModelError
from engines.formats.config_json import ConfigJson
from engines.native.rotary import read_rotary
from engines.sentence.families import FAMILIES, EncoderFamily
from engines.sentence.steps import Dense, LayerNorm, Step, StepSpec

RELATIVE_BUCKETS = 32  # transformers uses this many, whatever config.json says

_ACTIVATIONS: dict[str, Step] = {
    "gelu": functional.gelu,
    "gelu_new": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}

# BERT's names for settings, each with the name that another family gives it.
_OTHER_NAMES = {
    "distilbert": {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "hidden_act": "activation",
    },
    "modernbert": {"hidden_act": "hidden_activation", "layer_norm_eps": "norm_eps"},
    "nomic_bert": {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "layer_norm_eps": "layer_norm_epsilon",
    },
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "modernbert": {"layer_norm_eps": 1e-5, "max_position_embeddings": 8192},
    "nomic_bert": {"hidden_act": "silu", "max_position_embeddings": 2048},
}
# Nomic's own code has these switches. Its text embedders set them so, and transformers has no other way.
_NOMIC_SWITCHES = {
    "activation_function": "swiglu",
    "causal": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "moe_every_n_layers": 0,
    "parallel_block": False,
    "prenorm": False,
    "qkv_proj_bias": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "use_rms_norm": False,
}


@dataclass(frozen=True)
class EncoderAttention:
    rotary: Rotary | None = None
    reach: int | None = None  # in a local layer, how far a token sees to either side


@dataclass(frozen=True)
class EncoderConfig:
    family: EncoderFamily
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    positions: int
    token_types: int
    padding: int | None  # in a family whose positions come after it
    activation: Step
    norm_epsilon: float
    attentions: tuple[EncoderAttention, ...] = (EncoderAttention(),)  # the layers take them in turn
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    @property
    def max_tokens(self) -> int:
        return self.positions if self.padding is None else self.positions - self.padding - 1

    @property
    def up_width(self) -> int:
        """The outputs of the MLP's first matrix."""
        return 2 * self.mlp_width if self.family.gated else self.mlp_width


def refuse_own_code(values: Mapping[str, Any]) -> None:
    if values.get("auto_map"):
        raise ModelError(
            "config.json has an auto_map: the model needs its own code, which Ringlet never runs"
        )


def read_config(values: Mapping[str, Any]) -> EncoderConfig:
    kind = str(values.get("model_type"))
    family = FAMILIES[kind]
    if kind != "nomic_bert":  # it was published with code, which transformers has since taken in
        refuse_own_code(values)
    renamed = {usual: values[own] for usual, own in _OTHER_NAMES.get(kind, {}).items() if own in values}
    settings = ConfigJson({**_DEFAULTS.get(kind, {}), **values, **renamed})
    if not family.rotary:
        settings.require("position_embedding_type", "absolute")
    settings.require("is_decoder", False)
    settings.require("add_cross_attention", False)
    settings.require("relative_attention_num_buckets", RELATIVE_BUCKETS)
    padding = 1 if kind == "mpnet" else settings.count("pad_token_id", 1, least=0)
    config = EncoderConfig(
        family=family,
        vocab_size=settings.count("vocab_size"),
        width=settings.count("hidden_size"),
        mlp_width=settings.count("intermediate_size"),
        layers=settings.count("num_hidden_layers"),
        heads=settings.count("num_attention_heads"),
        positions=settings.count("max_position_embeddings", 512),
        token_types=settings.count("type_vocab_size", 2) if family.token_types else 0,
        padding=padding if family.after_padding else None,
        activation=_activation(settings, "hidden_act", "gelu"),
        norm_epsilon=settings.number("layer_norm_eps", 1e-12),
    )
    if config.width % config.heads:
        raise ModelError(f"config.json: a width of {config.width} doesn't divide into {config.heads} heads")
    if config.max_tokens < 1:
        raise ModelError("config.json: max_position_embeddings leaves no position after pad_token_id")
    if kind == "modernbert":
        return _as_modernbert(config, settings)
    if kind == "nomic_bert":
        return _as_nomic(config, settings)
    return config


def read_classifier(values: Mapping[str, Any], config: EncoderConfig) -> tuple[str, list[StepSpec]]:
    """Returns the pooling and the steps by which a sequence classifier makes its one logit."""
    names = config.family.classifier
    settings = ConfigJson(values if names.configurable else {})
    settings.require("classifier_pooling", "cls", "mean")
    activation = _activation(settings, "classifier_activation", names.activation)
    bias = settings.flag("classifier_bias", not names.configurable)
    steps: list[StepSpec] = [Dense(module=names.dense, outputs=config.width, bias=bias), activation]
    if names.norm:
        steps.append(LayerNorm(module=names.norm, bias=config.norm_bias, epsilon=config.norm_epsilon))
    steps.append(Dense(module=names.output, outputs=1, bias=True))
    return settings.get("classifier_pooling", "cls"), steps


def _activation(settings: ConfigJson, key: str, default: str) -> Step:
    settings.require(key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings.get(key, default)]


def _as_modernbert(config: EncoderConfig, settings: ConfigJson) -> EncoderConfig:
    ropes = ConfigJson(settings.get("rope_parameters", {}), "config.json: rope_parameters")
    settings.require("rope_scaling", None)
    global_theta = settings.number("global_rope_theta", 160_000)
    local_theta = settings.number("local_rope_theta", 10_000)
    full = EncoderAttention(_rotary(ropes.get("full_attention"), config, settings, global_theta))
    local = EncoderAttention(
        _rotary(ropes.get("sliding_attention"), config, settings, local_theta),
        reach=settings.count("local_attention", 128) // 2,
    )
    if settings.get("layer_types"):
        kinds = settings.items("layer_types", config.layers)
        attentions = [local if kind == "sliding_attention" else full for kind in kinds]
    else:
        period = min(settings.count("global_attn_every_n_layers", 3), config.layers)
        attentions = [full] + [local] * (period - 1)
    return replace(
        config,
        attentions=tuple(attentions),
        attention_bias=settings.flag("attention_bias"),
        mlp_bias=settings.flag("mlp_bias"),
        norm_bias=settings.flag("norm_bias"),
    )


def _as_nomic(config: EncoderConfig, settings: ConfigJson) -> EncoderConfig:
    """Its context ends where its training did, because implementations stretch RoPE differently beyond that."""
    for key, value in _NOMIC_SWITCHES.items():
        settings.require(key, value)
    theta = settings.number("rotary_emb_base", 1000)
    return replace(
        config,
        positions=min(config.positions, settings.count("max_trained_positions", config.positions)),
        attentions=(EncoderAttention(_rotary(settings.get("rope_parameters"), config, settings, theta)),),
        attention_bias=False,
        mlp_bias=False,
    )


def _rotary(rope: Any, config: EncoderConfig, settings: ConfigJson, theta: float) -> Rotary:
    head_dim = config.width // config.heads
    rotary = read_rotary(rope, settings, head_dim, theta)
    if rotary.switch or 2 * len(rotary.frequencies) != head_dim:
        raise ModelError("config.json: LongRoPE and partial RoPE are not implemented in an encoder")
    return rotary
