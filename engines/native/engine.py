"""Sizes, converts and loads shards of the native decoder."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from engines.adapters.lora_set import LoraSet
from engines.adapters.peft import Shape
from engines.adapters.sites import layer_bytes
from engines.backends.interface import Backend
from engines.capabilities import Capabilities
from engines.conversion.convert import convert
from engines.conversion.weight import Weight
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint
from engines.formats.pieces import Pieces
from engines.interface import (
    HEAD_PART,
    Footprint,
    MappedPart,
    Part,
    Shard,
    layer_index,
    layer_part,
    shard_parts,
)
from engines.native.config import DecoderConfig
from engines.native.decoder import Decoder, DecoderHead, DecoderLayer
from engines.native.footprint import footprint_of
from engines.native.loader import PartLoader
from engines.native.mlp import chain_prefetching
from engines.native.parts import Parts
from engines.native.vocabulary import check_copy, find_vocabulary
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision


class NativeEngine:
    name = "native"

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self.layers = len(config.layers)
        self.max_context = config.max_context
        self.vocab_size = config.vocab_size
        self.own_precision = config.own_precision
        recompute_after = max(layer.mixer.recompute_after for layer in config.layers)
        self.capabilities = Capabilities(recompute_after=recompute_after, lora=True)
        self._vocabulary = find_vocabulary(config, checkpoint)
        self._weights = functools.cache(self._list_weights)
        for part in shard_parts(range(self.layers)):  # this checks each tensor's name and shape
            self._weights(part, Precision.F32)

    @property
    def config(self) -> DecoderConfig:
        return self._config

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        head, *layers = (self._weights(part, precision) for part in shard_parts(range(self.layers)))
        exact = precision is Precision.F32
        return footprint_of(self._config, head, layers, rows=rows, exact=exact, backend=backend)

    def stored_name(self, part: str) -> str:
        if part == HEAD_PART and self._config.tied and not self._vocabulary.tied:
            return "head-untied"  # release 70dc826 stored this model's head without its output matrix
        return part

    def convert(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        if part == HEAD_PART:
            check_copy(self._checkpoint, self._vocabulary)
        return {name: convert(weight) for name, weight in self._weights(part, precision).items()}

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        return layer_bytes(self._config.lora_sites, layer, shapes)

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> DecoderHead | DecoderLayer:
        weights = self._weights(name, precision)
        for weight in weights.values():
            if weight.form and not backend.supports(weight.form):
                raise ModelError(f"the {backend.name} backend has no kernel for {weight.form} weights")
        loader = PartLoader(
            name=name,
            part=part,
            weights=weights,
            ops=backend.ops,
            norm_epsilon=self._config.norm_epsilon,
            norm_offset=self._config.family.norm_offset,
            expert_cache=expert_cache,
        )
        if name == HEAD_PART:
            return self._load_head(loader, exact=precision is Precision.F32)
        layer = self._load_layer(loader, layer_index(name))
        if expert_cache and isinstance(part, MappedPart):  # the experts keep it mapped, with what was copied
            part.shed()
        return layer

    def new_state(self, layer: int, precision: StoragePrecision, pages: int, backend: Backend) -> object:
        mixer = self._config.layers[layer].mixer
        return mixer.new_state(backend.ops, pages, exact=precision is Precision.F32)

    def shard(
        self,
        layers: range,
        parts: Mapping[str, Any],
        states: Mapping[int, Any],
        precision: StoragePrecision,
        pages: int,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> Shard:
        exact = precision is Precision.F32
        loaded: dict[int, DecoderLayer] = {index: parts[layer_part(index)] for index in layers}
        chain_prefetching(layer.mlp for layer in loaded.values())
        return Decoder(
            config=self._config,
            ops=backend.ops,
            exact=exact,
            pages=pages,
            layers=loaded,
            states={index: states[index] for index in layers},
            head=parts[HEAD_PART] if layers.start == 0 else None,
            adapters=LoraSet(self._config.lora_sites, backend.ops, exact),
        )

    def _load_head(self, loader: PartLoader, exact: bool) -> DecoderHead:
        config = self._config
        return DecoderHead(
            embed=loader.ops.embedding(loader.matrix("embedding.0"), config.embedding_scale, exact),
            norm=loader.norm("norm"),
            output=loader.linear("embedding" if self._vocabulary.tied else "output"),
        )

    def _load_layer(self, loader: PartLoader, index: int) -> DecoderLayer:
        config = self._config
        post_norms = config.family.post_norms
        return DecoderLayer(
            mixer_norm=loader.norm("attention_norm"),
            mixer=config.layers[index].mixer.load(loader),
            mixer_post_norm=loader.norm("attention_out_norm") if post_norms else None,
            mlp_norm=loader.norm("mlp_norm"),
            mlp=config.layers[index].mlp.load(loader),
            mlp_post_norm=loader.norm("mlp_out_norm") if post_norms else None,
            residual_scale=config.residual_scale,
            is_last=index == self.layers - 1,
        )

    def _list_weights(self, part: str, precision: StoragePrecision) -> dict[str, Weight]:
        parts = Parts(self._config, self._checkpoint, precision)
        return parts.head(self._vocabulary) if part == HEAD_PART else parts.layer(layer_index(part))
