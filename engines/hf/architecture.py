"""From config.json to one of transformers' own model classes, built without weights."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    DynamicCache,
)

from engines.errors import ModelError
from engines.hf.families import ENCODER_DECODERS, SCAN_CHUNKS, STEPWISE, WRAPPERS, is_verified

GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Each of these can name code to fetch and run.
CODE_SETTINGS = ("auto_map", "attn_implementation", "experts_implementation")
CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Attention makes several f32 copies of a layer's KV, and the plan reserves them for the longest context.
MAX_CONTEXT = 32768
SCAN_TOKENS = 32
UNSTATED_CONTEXT = 4096
ENCODER_DECODER_CONTEXT = 1024  # T5 was trained on 512 tokens in and as many out


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns failures into ModelErrors. transformers refuses a model with exceptions of every type."""
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:300] or type(error).__name__
        raise ModelError(f"transformers can't {what}: {detail}") from error


class Architecture:
    """A model's class and settings. It raises ModelError unless they make a text generator that can run."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        family = settings.get("model_type")
        if not isinstance(family, str):
            raise ModelError("config.json has no model_type")
        if family not in CONFIG_MAPPING:
            remote = "; Ringlet never runs a repository's own code" if "auto_map" in settings else ""
            raise ModelError(f"transformers has no model_type {family!r}{remote}")
        self.mxfp4 = _is_mxfp4(settings)
        self.encoder_decoder = family in ENCODER_DECODERS
        with refusing(f"read this {family} model's config.json"):
            whole = _read_config(family, settings)
            self._class, self.config = _generator(whole)
            self.wrapped = self.config is not whole
            self.family: str = self.config.model_type
            self.text: Any = (
                self.config if self.encoder_decoder else self.config.get_text_config(decoder=True)
            )
            _shorten_scan(self.text)
            self.max_context = ENCODER_DECODER_CONTEXT if self.encoder_decoder else _max_context(self.text)
            self.arguments = frozenset(inspect.signature(self._class.forward).parameters)
            recurrent = not is_verified(self.family) and any(DynamicCache(config=self.config).is_linear)
        # One token at a time after the first call is how transformers itself runs a recurrence.
        self.stepwise = self.family in STEPWISE or recurrent
        if "cache" not in self.arguments:
            raise ModelError(f"{family} models are not supported: their state is not in transformers' cache")
        both_ways = getattr(self.text, "use_bidirectional_attention", None) in (True, "all")
        if both_ways or not getattr(self.text, "is_causal", True):
            raise ModelError(f"this {family} model attends in both directions, so it is not a text generator")

    def build(self) -> Any:
        """Builds the model on the meta device. Only eager attention honours every setting, such as sinks."""
        with refusing(f"build this {self.family} model"), torch.device("meta"):
            model = self._class._from_config(
                copy.deepcopy(self.config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        return model.eval().requires_grad_(False)

    def layer_names(self, model: nn.Module) -> list[str]:
        """Returns the path of each layer's module. An encoder's layers come before its decoder's."""
        lists = {name: len(m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m)}
        if self.encoder_decoder:
            stacks = ["encoder.block", "decoder.block"]
        else:
            count = getattr(self.text, "num_hidden_layers", None)
            stacks = sorted(lists, key=lambda name: (lists[name] != count, -_size(model, name)))[:1]
        if not stacks or not lists.keys() >= set(stacks):
            raise ModelError(f"this {self.family} model has no list of layers")
        return [f"{stack}.{index}" for stack in stacks for index in range(lists[stack])]


def _size(model: nn.Module, name: str) -> int:
    return sum(parameter.numel() for parameter in model.get_submodule(name).parameters())


def _is_mxfp4(settings: Mapping[str, Any]) -> bool:
    text = settings.get("text_config")
    quantization = settings.get("quantization_config") or (
        text.get("quantization_config") if isinstance(text, Mapping) else None
    )
    if not quantization:
        return False
    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
    if method != "mxfp4" or settings["model_type"] != "gpt_oss":
        raise ModelError(
            f"the checkpoint is quantized with {method or 'an unnamed method'}, which Ringlet can't decode; "
            "use the model's F32, F16 or BF16 checkpoint"
        )
    return True


def _without_code(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _without_code(inner)
            for key, inner in value.items()
            if not str(key).lstrip("_").startswith(CODE_SETTINGS) and key != "quantization_config"
        }
    return copy.deepcopy(value)


def _read_config(family: str, settings: Mapping[str, Any]) -> Any:
    if family == "mistral" and "layer_types" in settings:  # as AutoConfig reads it
        family = "ministral"
    kind: Any = CONFIG_MAPPING[family]
    return kind.from_dict(kind._decode_special_floats(_without_code(settings)) | {"model_type": family})


def _generator(config: Any) -> tuple[Any, Any]:
    """Returns the class that generates text, and the part of the config that it takes."""
    family = config.model_type
    if family in ENCODER_DECODERS:
        classes = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    elif getattr(config, "is_encoder_decoder", False):
        supported = ", ".join(sorted(ENCODER_DECODERS))
        raise ModelError(f"{family} is an encoder-decoder, and of those Ringlet runs only {supported}")
    else:
        classes = MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in classes:
        raise ModelError(f"{family} is not a text generator that transformers can run on text alone")
    kind: Any = classes[type(config)]
    saved_as = config.architectures or [kind.__name__]
    if not any(name == kind.__name__ or name.endswith(GENERATORS) for name in saved_as):
        raise ModelError(f"the checkpoint holds a {saved_as[0]}, which is not a text generator")
    if family in WRAPPERS or kind.config_class is config.sub_configs.get("text_config"):
        if getattr(config, "tie_word_embeddings", False):  # the wrapper owns the output matrix
            config.text_config.tie_word_embeddings = True
        return classes[type(config.text_config)], config.text_config
    return kind, config


def _shorten_scan(config: Any) -> None:
    """Shortens Mamba-2's chunks. It pads to whole ones, each costs its length squared, and any gives the same sums."""
    setting = SCAN_CHUNKS.get(config.model_type)
    if setting:
        setattr(config, setting, min(getattr(config, setting), SCAN_TOKENS))


def _max_context(config: Any) -> int:
    stated = (getattr(config, name, None) for name in CONTEXT_SETTINGS)
    limits = [MAX_CONTEXT, next((n for n in stated if isinstance(n, int) and n > 0), UNSTATED_CONTEXT)]
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):
        # Past this length LongRoPE changes its frequencies, which makes every cached key wrong.
        if isinstance(kind, Mapping) and kind.get("rope_type") == "longrope":
            limits.append(kind["original_max_position_embeddings"])
    return min(limits)
