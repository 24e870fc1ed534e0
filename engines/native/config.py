"""Reads config.json into what the decoder needs. A setting that it can't honour is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.errors import ModelError
from engines.kernels.ops import Heads
from engines.precision import Precision

FAMILIES = ("llama",)


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    mlp_width: int
    heads: Heads
    vocab_size: int
    max_context: int
    norm_epsilon: float
    frequencies: tuple[float, ...]  # RoPE's radians a position, for each pair of dimensions
    tied: bool  # the embedding is also the output matrix
    attention_bias: bool
    mlp_bias: bool
    own_precision: Precision


class _Settings:
    """Typed access to one JSON object. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise ModelError(f"config.json: {key} must be a positive whole number, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise ModelError(f"config.json: {key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise ModelError(f"config.json: {key} must be true or false, not {value!r}")
        return value

    def require(self, key: str, *allowed: Any) -> None:
        if self.get(key, allowed[0]) not in allowed:
            raise ModelError(f"config.json: {key} = {self.get(key)!r} is not implemented")


def read_config(values: Mapping[str, Any]) -> Config:
    settings = _Settings(values)
    if settings.get("model_type") not in FAMILIES:
        raise ModelError(
            f"models of type {settings.get('model_type')!r} are not supported; these are: {', '.join(FAMILIES)}"
        )
    if settings.get("quantization_config"):
        raise ModelError("this checkpoint is already quantized; name the original model, with :q4 or :q8")
    settings.require("architectures", ["LlamaForCausalLM"], ["LLaMAForCausalLM"])
    settings.require("hidden_act", "silu", "swish")
    settings.require("rope_interleaved", False)
    settings.require("partial_rotary_factor", 1)

    width, queries = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv, dim = settings.count("num_key_value_heads", queries), settings.count("head_dim", width // queries)
    if queries % kv or dim % 2 or dim > 4096:
        raise ModelError(f"config.json: {queries} heads of {dim} dimensions can't share {kv} key-value heads")
    dtype = settings.get("dtype", settings.get("torch_dtype"))
    return Config(
        layers=settings.count("num_hidden_layers"),
        width=width,
        mlp_width=settings.count("intermediate_size"),
        heads=Heads(queries, kv, dim, scale=dim**-0.5),
        vocab_size=settings.count("vocab_size"),
        max_context=settings.count("max_position_embeddings", 2048),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        frequencies=_frequencies(settings, dim),
        tied=settings.flag("tie_word_embeddings", False),
        attention_bias=settings.flag("attention_bias", False),
        mlp_bias=settings.flag("mlp_bias", False),
        own_precision=Precision.BF16 if dtype in ("bfloat16", "float16") else Precision.F32,
    )


def _frequencies(settings: _Settings, dim: int) -> tuple[float, ...]:
    values = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(values, dict):
        raise ModelError(f"config.json: the RoPE settings must be an object, not {values!r}")
    rope = _Settings(values)
    rope.require("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", settings.number("rope_theta", 10_000))
    plain = tuple(theta ** (-i / dim) for i in range(0, dim, 2))
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return tuple(frequency / rope.number("factor") for frequency in plain)
        case "llama3":
            return tuple(_llama3_frequency(rope, frequency) for frequency in plain)
        case other:
            raise ModelError(f"config.json: RoPE scaling of type {other!r} is not implemented")


def _llama3_frequency(rope: _Settings, frequency: float) -> float:
    """Slow frequencies are divided by the factor, fast ones kept, and those between blended."""
    turns = rope.count("original_max_position_embeddings") * frequency / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / rope.number("factor"))
