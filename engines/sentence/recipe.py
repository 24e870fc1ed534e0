"""What sentence-transformers' own files add to a model: how text goes in, and how a result comes out."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engines.errors import ModelError
from engines.formats.files import Files, read_file, read_json
from engines.sentence.families import FAMILIES
from engines.sentence.pooling import POOLINGS
from engines.sentence.steps import Dense, LayerNorm, Step, StepSpec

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
_ACTIVATIONS: dict[str, Step] = {
    "Tanh": torch.tanh,
    "Identity": torch.nn.Identity(),
    "GELU": torch.nn.functional.gelu,
    "ReLU": torch.relu,
    "Sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class Recipe:
    prefix: str  # the default prompt, which goes before every text
    prompts: Mapping[str, str]  # those that a caller may choose in its place, by name
    lower_case: bool
    max_tokens: int | None
    message_format: str  # "flat" or "structured" if its input may go through its chat template, or else ""
    reranks: bool
    classifies: bool  # it is a sequence classifier, whose own head comes before the steps
    score_tokens: tuple[int, ...]  # of a reranker that reads logits: the token for yes, and any for no
    poolings: tuple[str, ...]  # none in those two kinds
    steps: tuple[StepSpec, ...]
    token_types: bool  # the second text of a pair is marked as such
    ignored_last_token: int | None  # a decoder's classifier reads the last token that is not padding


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

    def count(self, key: str, least: int = 1) -> int:
        value = self.values.get(key)
        if not isinstance(value, int | float) or not value >= least:
            raise ModelError(f"{self.name}: {key} must be a number from {least} up, not {value!r}")
        return int(min(value, 2**31))  # a tokenizer with no limit writes 1e30


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def read_recipe(files: Files) -> Recipe:
    """Reads the model's steps. Without modules.json they are what sentence-transformers gives a bare model."""
    config = _File(files, "config.json")
    general = _File(files, GENERAL)
    tokenizer = _File(files, "tokenizer_config.json")
    named = sorted(name for name in files.sizes if re.fullmatch(r"sentence_[\w-]+_config\.json", name))
    transformer = _File(files, named[0] if named else "sentence_bert_config.json")
    is_bare = MODULES not in files.sizes
    reranks = is_classifier(config.values) if is_bare else general.values.get("model_type") == "CrossEncoder"
    if not reranks:
        general.require(model_type="SentenceTransformer", truncate_dim=None)
    tokenizer.require(truncation_side="right")
    prefix = _prefix(general)
    prompts = _prompts(general)

    poolings: tuple[str, ...] = ()
    score_tokens: tuple[int, ...] = ()
    steps: list[StepSpec] = []
    classifies = False
    match [] if is_bare else _modules(files):
        case [] if not reranks:
            poolings = ("mean",)
        case [] | [("Transformer", _)] if reranks:
            _require_one_label(config)
            transformer.require(transformer_task="sequence-classification")
            classifies = True
        case [("Transformer", _), ("LogitScore", folder)] if reranks:
            transformer.require(transformer_task="text-generation")
            score_tokens = _score_tokens(_module_file(files, folder))
            steps.append(functools.partial(_logit_difference, score_tokens))
        case [("Transformer", _), ("Pooling", folder), *later]:
            transformer.require(transformer_task="feature-extraction", module_output_name="token_embeddings")
            pooling = _module_file(files, folder)
            poolings = _poolings(pooling, prefix)
            steps = _steps(files, later, reranks)
            if not pooling.values.get("include_prompt", True):
                prompts = {name: prompt for name, prompt in prompts.items() if not prompt}
        case modules:
            raise ModelError(
                f"{MODULES} lists {', '.join(kind for kind, _ in modules)}. Only these are implemented: "
                "Transformer and Pooling, or, in a CrossEncoder, Transformer alone or with LogitScore"
            )
    if reranks:
        steps.append(_score_activation(general, config))
    transformer.require(processing_kwargs={})

    limits = [(transformer, "max_seq_length"), (tokenizer, "model_max_length")]
    is_encoder = str(config.values.get("model_type")) in FAMILIES
    model_inputs = str(tokenizer.values.get("model_input_names", "token_type_ids"))
    return Recipe(
        prefix=prefix,
        prompts=prompts,
        lower_case=bool(transformer.values.get("do_lower_case")),
        max_tokens=next((file.count(key) for file, key in limits if key in file.values), None),
        message_format="flat" if is_bare else _message_format(transformer),
        reranks=reranks,
        classifies=classifies,
        score_tokens=score_tokens,
        poolings=poolings,
        steps=tuple(steps),
        token_types=is_encoder and "token_type_ids" in model_inputs,
        ignored_last_token=config.values.get("pad_token_id") if classifies and not is_encoder else None,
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
    if not modules:
        raise ModelError(f"{MODULES} lists nothing")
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


def _prompts(general: _File) -> dict[str, str]:
    prompts = general.values.get("prompts")
    if not isinstance(prompts, Mapping):
        return {}
    return {name: str(prompt or "") for name, prompt in prompts.items()}


def _message_format(transformer: _File) -> str:
    match transformer.values:
        case {"modality_config": {"message": {"format": "structured"}}}:
            return "structured"
        case {"modality_config": {"message": _}}:
            return "flat"
    return ""


def _steps(files: Files, modules: list[tuple[str, str]], reranks: bool) -> list[StepSpec]:
    """Reads the modules that follow the pooling. A reranker's last one gives the score."""
    if reranks and (not modules or modules[-1][0] != "Dense"):
        raise ModelError(f"{MODULES} must end with a Dense that gives the score")
    steps: list[StepSpec] = []
    for number, (kind, folder) in enumerate(modules, 1):
        file = _module_file(files, folder) if kind == "Dense" else _File(files, f"{folder}/config.json")
        if reranks and number == len(modules):
            file.require(module_output_name="scores", out_features=1)
        else:
            file.require(module_output_name="sentence_embedding")
        file.require(module_input_name="sentence_embedding", use_residual=False)
        if kind == "Dense":
            bias = bool(file.values.get("bias", True))
            steps.append(Dense(folder=folder, module="linear", outputs=file.count("out_features"), bias=bias))
            steps.append(_activation(file, file.values.get("activation_function", "Tanh")))
        elif kind == "LayerNorm":
            steps.append(LayerNorm(folder=folder, module="norm", bias=True, epsilon=1e-5))
        elif kind == "Normalize":
            steps.append(torch.nn.functional.normalize)
        else:
            raise ModelError(
                f"{MODULES} lists {kind}. After Pooling, only Dense, LayerNorm and Normalize are implemented"
            )
    return steps


def _activation(file: _File, path: object) -> Step:
    activation = _ACTIVATIONS.get(re.sub(r"^torch\.(\w+\.)*", "", str(path)))
    if not activation:
        raise ModelError(f"{file.name}: the activation {path!r} is not implemented")
    return activation


def _score_activation(general: _File, config: _File) -> Step:
    """Each generation of sentence-transformers has named it in another place."""
    if "activation_fn" in general.values:
        return _activation(general, general.values["activation_fn"])
    match config.values:
        case {"sentence_transformers": {"activation_fn": str(path)}}:
            return _activation(config, path)
        case {"sbert_ce_default_activation_function": path}:
            return _activation(config, path)
    return torch.sigmoid


def _require_one_label(config: _File) -> None:
    names = config.values.get("id2label")
    labels = len(names) if isinstance(names, Mapping) else config.values.get("num_labels", 2)
    if labels != 1:
        kinds = config.values.get("architectures")
        raise ModelError(f"its architecture is {kinds} with {labels} labels, but a reranker has one")


def _score_tokens(file: _File) -> tuple[int, ...]:
    file.require(module_input_name="causal_logits")
    yes = file.count("true_token_id", least=0)
    return (yes, file.count("false_token_id", least=0)) if "false_token_id" in file.values else (yes,)


def _logit_difference(tokens: tuple[int, ...], logits: torch.Tensor) -> torch.Tensor:
    """Returns, as [rows, 1], the first token's logit less that of any second."""
    chosen = logits[:, list(tokens)]
    return chosen[:, :1] - chosen[:, 1:].sum(dim=1, keepdim=True)
