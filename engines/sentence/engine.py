"""Sizes, converts and loads a sentence model that is an encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engines.adapters.peft import Shape
from engines.backends.interface import Backend
from engines.backends.tensors import tensor_backend
from engines.capabilities import Capabilities
from engines.conversion.convert import convert
from engines.errors import ModelError
from engines.formats.files import Files
from engines.formats.pieces import Pieces
from engines.interface import (
    HEAD_PART,
    Footprint,
    LayerFootprint,
    Part,
    Shard,
    TensorEngine,
    layer_index,
    layer_part,
    shard_parts,
)
from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision
from engines.sentence.config import read_classifier, read_config
from engines.sentence.encoder import QUERY_ROWS, Encoder, EncoderHead, EncoderLayer, Tables
from engines.sentence.families import FAMILIES
from engines.sentence.parts import EncoderParts
from engines.sentence.recipe import MODULES, is_classifier, read_recipe
from engines.sentence.steps import LayerNorm, Step, StepLoader


def is_encoder(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in FAMILIES


def is_sentence_model(config: Mapping[str, Any], files: Files) -> bool:
    if MODULES in files.sizes or is_classifier(config):
        return True
    return is_encoder(config) and not config.get("is_decoder")


class EncoderEngine(TensorEngine):
    capabilities = Capabilities(
        embeds=True, whole_prompt=True, paged=False, unsplittable="a sentence model reads each text whole"
    )

    def __init__(self, values: Mapping[str, Any], files: Files) -> None:
        recipe = read_recipe(files)
        config = read_config(values)
        self._config = config
        kinds = values.get("architectures")
        if MODULES not in files.sizes and "For" in str(kinds) and not recipe.reranks:
            raise ModelError(f"its architecture is {kinds}, which neither writes text, embeds nor reranks")
        if recipe.score_tokens:
            raise ModelError(f"{MODULES} lists LogitScore, but an encoder predicts no next token")
        self._poolings = recipe.poolings
        self._steps = recipe.steps
        if recipe.classifies:
            pooling, classifier = read_classifier(values, config)
            self._poolings = (pooling,)
            self._steps = (*classifier, *recipe.steps)
        if recipe.reranks:
            self.name = "reranker"
        elif config.family.in_protocol_1 and not any(isinstance(step, LayerNorm) for step in self._steps):
            self.name = "sentence"
        else:
            self.name = "sentence-2"
        self._parts = EncoderParts(config, len(self._poolings), self._steps, files)
        for part in shard_parts(range(config.layers)):  # this checks each tensor's name and shape
            self._parts.of(part, Precision.F32)
        self.layers = config.layers
        self.vocab_size = config.vocab_size
        self.max_context = min(config.max_tokens, recipe.max_tokens or config.max_tokens)
        self.own_precision = Precision.F32 if self._parts.stored_dtype == "F32" else Precision.BF16

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        config = self._config
        context = self.max_context
        sizes = [self._part_bytes(layer_part(i), Precision(precision), backend) for i in range(self.layers)]
        # A frame's last text may overrun it by a whole context.
        activations = 8 * (rows + context) * (6 * config.width + 2 * config.up_width)
        scores = 12 * config.heads * min(context, QUERY_ROWS) * context
        return Footprint(
            layers=tuple(
                LayerFootprint(weights=size, page=0, state=0, read=size, experts=0) for size in sizes
            ),
            head=self._part_bytes(HEAD_PART, Precision(precision), backend),
            head_read=0,
            working=activations + scores,
            least_cache=0,
        )

    def stored_name(self, part: str) -> str:
        return part

    def convert(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        return {key: convert(weight) for key, weight in self._parts.of(part, Precision(precision)).items()}

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        raise ModelError("a sentence model takes no adapters")

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> EncoderHead | EncoderLayer:
        loader = StepLoader(part, self._parts.of(name, Precision(precision)), backend.tensor_ops)
        if name == HEAD_PART:
            steps = [loader.step(step) for step in self._steps]
            return EncoderHead(self._tables(loader), self._norm(loader, "final_norm"), steps)
        attentions = self._config.attentions
        return EncoderLayer(
            attention=attentions[layer_index(name) % len(attentions)],
            attention_norm=self._norm(loader, "attention_norm"),
            mlp_norm=self._norm(loader, "mlp_norm"),
            **{key: loader.linear(key) for key in ("qkv", "attention_out", "up", "down")},
        )

    def new_state(self, layer: int, precision: StoragePrecision, pools: KvPools, backend: Backend) -> None:
        """Allocates nothing: an encoder keeps nothing between batches."""

    def shard(
        self,
        layers: range,
        parts: Mapping[str, Any],
        states: Mapping[int, object],
        precision: StoragePrecision,
        pages: int,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> Shard:
        if layers != range(self.layers):
            raise ModelError(f"it can't be split: {self.capabilities.unsplittable}")
        return Encoder(
            config=self._config,
            device=backend.tensor_ops.device,
            head=parts[HEAD_PART],
            layers=[parts[layer_part(index)] for index in layers],
            poolings=self._poolings,
        )

    def _part_bytes(self, part: str, precision: Precision, backend: str) -> int:
        return sum(
            weight.size(tensor_backend(backend)) for weight in self._parts.of(part, precision).values()
        )

    def _tables(self, loader: StepLoader) -> Tables:
        config = self._config
        token_types = torch.zeros(2, config.width)
        if config.token_types:
            token_types = loader.matrix("token_types").rows(torch.tensor([0, min(1, config.token_types - 1)]))
        relative = None
        if config.family.relative:
            table = loader.matrix("relative")
            relative = table.rows(torch.arange(table.outputs)).T.to(loader.ops.device)
        return Tables(
            words=loader.matrix("words"),
            positions=None if config.family.rotary else loader.matrix("positions"),
            token_types=token_types,
            relative=relative,
            norm=self._norm(loader, "norm"),
        )

    def _norm(self, loader: StepLoader, key: str) -> Step:
        """Loads that norm. Where the model has none, the step changes nothing."""
        if key not in loader.weights:
            return torch.nn.Identity()
        return loader.norm(key, self._config.norm_epsilon)
