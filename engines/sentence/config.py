"""An encoder's settings, from config.json. The families differ in their tensors' names and in positions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from engines.errors import ModelError
from engines.formats.config_json import ConfigJson

Activation = Callable[[Tensor], Tensor]

RELATIVE_BUCKETS = 32  # transformers uses this many, whatever config.json says

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": functional.gelu,
    "gelu_new": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


@dataclass(frozen=True)
class EncoderFamily:
    root: str  # before each name, in a checkpoint that was saved with a task's head
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    token_types: bool = True
    after_padding: bool = False  # positions count on from the padding token's id, and skip that token
    relative: bool = False  # attention scores get a learned bias for each distance


_ROBERTA = EncoderFamily("roberta.", after_padding=True)
FAMILIES = {
    "bert": EncoderFamily("bert."),
    "camembert": _ROBERTA,
    "distilbert": EncoderFamily(
        "distilbert.",
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        token_types=False,
    ),
    "mpnet": replace(
        _ROBERTA,
        root="mpnet.",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        token_types=False,
        relative=True,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


@dataclass(frozen=True)
class EncoderConfig:
    family: EncoderFamily
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    positions: int  # rows of the position table
    token_types: int
    padding: int | None  # in a family whose positions come after it
    activation: Activation
    norm_epsilon: float

    @property
    def max_tokens(self) -> int:
        return self.positions if self.padding is None else self.positions - self.padding - 1


def read_config(values: Mapping[str, Any]) -> EncoderConfig:
    settings = ConfigJson(values)
    kind = str(values.get("model_type"))
    if kind not in FAMILIES:
        raise ModelError(f"sentence models of type {kind!r} are not implemented, only {', '.join(FAMILIES)}")
    if values.get("auto_map"):
        raise ModelError(
            "config.json has an auto_map: the model needs its own code, which Ringlet never runs"
        )
    settings.require("position_embedding_type", "absolute")
    settings.require("is_decoder", False)
    settings.require("add_cross_attention", False)
    settings.require("relative_attention_num_buckets", RELATIVE_BUCKETS)
    family = FAMILIES[kind]
    distilled = kind == "distilbert"
    activation = "activation" if distilled else "hidden_act"
    settings.require(activation, *_ACTIVATIONS)
    padding = 1 if kind == "mpnet" else settings.count("pad_token_id", 1, least=0)
    config = EncoderConfig(
        family=family,
        vocab_size=settings.count("vocab_size"),
        width=settings.count("dim" if distilled else "hidden_size"),
        mlp_width=settings.count("hidden_dim" if distilled else "intermediate_size"),
        layers=settings.count("n_layers" if distilled else "num_hidden_layers"),
        heads=settings.count("n_heads" if distilled else "num_attention_heads"),
        positions=settings.count("max_position_embeddings", 512),
        token_types=settings.count("type_vocab_size", 2) if family.token_types else 0,
        padding=padding if family.after_padding else None,
        activation=_ACTIVATIONS[settings.get(activation, "gelu")],
        norm_epsilon=settings.number("layer_norm_eps", 1e-12),
    )
    if config.width % config.heads:
        raise ModelError(f"config.json: a width of {config.width} doesn't divide into {config.heads} heads")
    if config.max_tokens < 1:
        raise ModelError("config.json: max_position_embeddings leaves no position after pad_token_id")
    return config
