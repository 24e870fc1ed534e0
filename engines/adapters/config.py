"""Reads adapter_config.json as PEFT does. An option that changes the maths is implemented or refused."""

import json
import math
from collections.abc import Mapping
from typing import Any

import regex
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from engines.errors import ModelError

CONFIG = "adapter_config.json"
MATCH_SECONDS = 1

# They describe the training, or only qualify an option that is refused when it is on.
_WITHOUT_EFFECT = {
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config", "lora_dropout"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("ensure_weight_tying", "megatron_core", "qalora_group_size"),
    "fan_in_fan_out",  # PEFT turns it off for a linear layer
}
# The other initialisations (PiSSA, OLoRA, LoftQ and so on) change the base's own weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_KNOWN_AS = {"use_dora": "DoRA", "alora_invocation_tokens": "activated LoRA", "use_qalora": "QA-LoRA"}


class LoraConfig(BaseModel):
    """An adapter's settings, with PEFT's defaults. A module's name is its path in transformers' model."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str = ""
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = "all-linear"
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []

    def rank(self, module: str) -> int:
        return next((r for key, r in self.rank_pattern.items() if _ends_in(key, module)), self.r)

    def scale(self, module: str) -> float:
        alpha = next((a for key, a in self.alpha_pattern.items() if _ends_in(key, module)), self.lora_alpha)
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def targets(self, module: str) -> bool:
        """Says whether the module is adapted. PEFT passes over a file's weights for any other."""
        targets = self.target_modules
        layers = self.layers_to_transform
        if _names(self.exclude_modules, module):
            return False
        if targets != "all-linear" and not _names(targets, module):
            return False
        if layers == [] or (targets != "all-linear" and (isinstance(targets, str) or module in targets)):
            return True
        return self._layer(module) in (layers if isinstance(layers, list) else [layers])

    def _layer(self, module: str) -> int | None:
        given = self.layers_pattern or r"[^.]*"
        for pattern in [given] if isinstance(given, str) else given:
            match = _match(rf"(?:.*?\.)?(?:{pattern})\.(?P<layer>\d+)\..*", module)
            if match:
                return int(match["layer"])
        return None


def read_config(values: Mapping[str, Any]) -> LoraConfig:
    if not values.get("peft_type"):
        raise ModelError(f"{CONFIG} has no peft_type, so it is not PEFT's")
    for key, value in sorted(values.items(), key=lambda item: item[0] != "peft_type"):
        known = key in _WITHOUT_EFFECT or key in LoraConfig.model_fields
        if value and not known and value not in _ALLOWED.get(key, ()):
            also = f" ({_KNOWN_AS[key]})" if key in _KNOWN_AS else ""
            raise ModelError(f"{CONFIG}: {key} = {json.dumps(value)[:200]}{also} is not implemented")
    try:
        return LoraConfig.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(f"{CONFIG}: {fault['loc'][0]}: {fault['msg']}") from None


def _names(given: list[str] | str, module: str) -> bool:
    """Says whether `given` names the module. A string is a pattern, and a list holds possible ends."""
    if isinstance(given, str):
        return bool(_match(given, module))
    return any(f".{module}".endswith(f".{end}") for end in given)


def _ends_in(pattern: str, module: str) -> bool:
    return bool(_match(rf"(.*\.)?({pattern})", module))


def _match(pattern: str, module: str) -> Any:
    try:
        return regex.fullmatch(pattern, module, timeout=MATCH_SECONDS, concurrent=True)
    except (regex.error, TimeoutError, RecursionError, OverflowError, ValueError) as error:
        raise ModelError(f"{CONFIG}: the pattern {pattern[:200]!r} can't be used: {error}") from None
