"""What sentence-transformers' own files add to an encoder: how text goes in, and how a vector comes out."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engines.errors import ModelError
from engines.formats.files import Files, read_file, read_json
from engines.sentence.config import Activation
from engines.sentence.pooling import POOLINGS

MODULES = "modules.json"
GENERAL = "config_sentence_transformers.json"

# Older files have a flag for each, and the vectors are joined in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {
    "Tanh": torch.tanh,
    "Identity": torch.nn.Identity(),
    "GELU": torch.nn.functional.gelu,
    "ReLU": torch.relu,
}


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling, whose weights are in its own folder."""

    folder: str
    outputs: int
    bias: bool
    activation: Activation


@dataclass(frozen=True)
class Normalize:
    """Scales the vector to length 1."""


@dataclass(frozen=True)
class Recipe:
    prefix: str  # the default prompt, which goes before every text
    lower_case: bool
    max_tokens: int | None
    poolings: tuple[str, ...]
    steps: tuple[Dense | Normalize, ...]  # after pooling


class _File:
    """A JSON object of settings. A null counts as absent, and an absent file as empty."""

    def __init__(self, files: Files, name: str) -> None:
        self.name = name
        self.values = {key: value for key, value in read_json(files, name).items() if value is not None}

    def refusal(self, key: str) -> ModelError:
        return ModelError(f"{self.name}: {key} = {self.values.get(key)!r} is not implemented")

    def require(self, **allowed: Any) -> None:
        for key, value in allowed.items():
            if self.values.get(key, value) != value:
                raise self.refusal(key)

    def count(self, key: str) -> int:
        value = self.values.get(key)
        if not isinstance(value, int | float) or not value >= 1:
            raise ModelError(f"{self.name}: {key} must be a number from 1 up, not {value!r}")
        return int(min(value, 2**31))  # a tokenizer with no limit writes 1e30


def read_recipe(files: Files) -> Recipe:
    """Reads the model's steps. Without modules.json they are what sentence-transformers gives a bare encoder."""
    general = _File(files, GENERAL)
    tokenizer = _File(files, "tokenizer_config.json")
    general.require(model_type="SentenceTransformer", truncate_dim=None)
    tokenizer.require(truncation_side="right")
    named = sorted(name for name in files.sizes if re.fullmatch(r"sentence_[\w-]+_config\.json", name))
    encoder = _File(files, named[0] if named else "sentence_bert_config.json")
    encoder.require(
        transformer_task="feature-extraction", module_output_name="token_embeddings", processing_kwargs={}
    )
    limits = [(encoder, "max_seq_length"), (tokenizer, "model_max_length")]
    prefix = _prefix(general)

    poolings: tuple[str, ...] = ("mean",)
    steps: list[Dense | Normalize] = []
    if MODULES in files.sizes:
        modules = _modules(files)
        _, pooling_folder = modules[1]
        poolings = _poolings(_module_file(files, pooling_folder), prefix)
        for kind, folder in modules[2:]:
            step = _module_file(files, folder) if kind == "Dense" else _File(files, f"{folder}/config.json")
            step.require(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
            steps.append(_dense(step, folder) if kind == "Dense" else Normalize())
    return Recipe(
        prefix=prefix,
        lower_case=bool(encoder.values.get("do_lower_case")),
        max_tokens=next((file.count(key) for file, key in limits if key in file.values), None),
        poolings=poolings,
        steps=tuple(steps),
    )


def _modules(files: Files) -> list[tuple[str, str]]:
    """Returns each module's kind and folder."""
    try:
        listed = [
            (str(module["type"]), str(module["path"])) for module in json.loads(read_file(files, MODULES))
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ModelError(f"{MODULES} must be a JSON list of objects with a type and a path") from None
    modules = [(re.sub(r"^sentence_transformers\.(\w+\.)*", "", kind), folder) for kind, folder in listed]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ModelError(
            f"{MODULES} lists {', '.join(kinds) or 'nothing'}. "
            "Only Transformer, then Pooling, then any of Dense and Normalize are implemented"
        )
    if modules[0][1]:
        raise ModelError(
            f"its encoder is in {modules[0][1]}/; saving it again with sentence-transformers moves it"
        )
    return modules


def _module_file(files: Files, folder: str) -> _File:
    name = f"{folder}/config.json"
    if name not in files.sizes:
        raise ModelError(f"{name} is missing, though {MODULES} names its folder")
    return _File(files, name)


def _prefix(general: _File) -> str:
    match general.values:
        case {"default_prompt_name": str(name), "prompts": Mapping() as prompts} if name in prompts:
            return str(prompts[name] or "")
        case {"default_prompt_name": name}:
            raise ModelError(f"{general.name}: default_prompt_name {name!r} is not among its prompts")
    return ""


def _poolings(file: _File, prefix: str) -> tuple[str, ...]:
    if prefix:
        file.require(include_prompt=True)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if file.values.get(f"pooling_mode_{flag}")]
    modes = file.values.get("pooling_mode") or flagged or "mean"
    poolings = tuple(map(str, modes if isinstance(modes, list) else [modes]))
    if set(poolings) - POOLINGS.keys():
        raise file.refusal("pooling_mode")
    return poolings


def _dense(file: _File, folder: str) -> Dense:
    file.require(use_residual=False)
    path = str(file.values.get("activation_function", "torch.nn.Tanh"))
    activation = _ACTIVATIONS.get(re.sub(r"^torch\.(\w+\.)*", "", path))
    if not activation:
        raise file.refusal("activation_function")
    return Dense(folder, file.count("out_features"), bool(file.values.get("bias", True)), activation)
