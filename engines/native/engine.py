"""Sizes, converts and loads shards of the native decoder."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from engines.adapters.lora_set import LoraSet
from engines.adapters.peft import Shape
from engines.adapters.sites import layer_bytes
from engines.backends.fallback import Fallback, FallsBack, backend_of
from engines.backends.interface import Backend
from engines.backends.layout import Layout
from engines.backends.replay import Replays
from engines.backends.sizes import records_graphs
from engines.capabilities import Capabilities
from engines.conversion.convert import convert, gguf_rows
from engines.conversion.first_types import FirstTypesOnly
from engines.conversion.quantized.checkpoint import QuantizedCheckpoint
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint
from engines.formats.gguf.model import GgufModel
from engines.formats.matrix import Matrix
from engines.formats.pieces import Pieces
from engines.interface import (
    HEAD_PART,
    LAID_OUT,
    Footprint,
    MappedPart,
    Part,
    Shard,
    layer_index,
    layer_part,
    shard_parts,
)
from engines.kv_pools import KvPools
from engines.native.config import DecoderConfig
from engines.native.decoder import Decoder
from engines.native.fallbacks import find_fallbacks
from engines.native.footprint import footprint_of
from engines.native.head import DecoderHead, head_weights, load_head, lookup_tables
from engines.native.layer import DecoderLayer
from engines.native.loader import EXPERT_STACKS, PartLoader, PartWeights
from engines.native.mixture import chain_prefetching
from engines.native.parts import Parts
from engines.native.replay import Replay, ReplayedLoraSet
from engines.native.vocabulary import check_copy, decoder_root, find_vocabulary
from engines.offload.cache import ExpertCache
from engines.precision import AS_STORED, FIRST_TYPES, Precision, StoragePrecision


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
        native_only = isinstance(checkpoint, GgufModel | QuantizedCheckpoint)
        self.capabilities = Capabilities(
            window=max(layer.mixer.window for layer in config.layers),
            states=tuple(
                layer.mixer.state_kind if layer.state_owner == index else None
                for index, layer in enumerate(config.layers)
            ),
            recompute_after=recompute_after,
            unsplittable=config.unsplittable,
            cuts=config.cuts if config.unsplittable else (),
            lora=True,
            replaces_transformers=config.was_on_transformers and not native_only,
        )
        self._vocabulary = find_vocabulary(config, checkpoint)
        self._weights = functools.cache(self._list_weights)
        for part in shard_parts(range(self.layers)):  # this checks each tensor's name and shape
            self._weights(part, Precision.F32)

    @property
    def config(self) -> DecoderConfig:
        return self._config

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    def weights(self, part: str, precision: StoragePrecision) -> PartWeights:
        return self._weights(part, precision)

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        head, *layers = (self._weights(part, precision) for part in shard_parts(range(self.layers)))
        exact = precision is Precision.F32
        return footprint_of(self._config, head, layers, rows=rows, exact=exact, backend=backend)

    def stored_name(self, part: str) -> str:
        if self.capabilities.replaces_transformers:
            return f"native-{part}"
        if part == HEAD_PART and self._config.tied and not self._vocabulary.tied:
            return "head-untied"  # release 70dc826 stored this model's head without its output matrix
        return part

    def convert(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        if part == HEAD_PART:
            check_copy(self._checkpoint, self._vocabulary)
        return {name: convert(weight) for name, weight in self._weights(part, precision).items()}

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        return layer_bytes(self._config.lora_sites, layer, shapes)

    def fallbacks(self, precision: StoragePrecision, backend: Backend) -> dict[str, Fallback]:
        return find_fallbacks(self._config, lambda part: self._weights(part, precision), backend)

    def lay_out(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        layout: Layout,
        *,
        offloaded: bool,
        rereads: bool,
    ) -> dict[str, Pieces]:
        weights = self._weights(name, precision)
        on_host = lookup_tables(weights) if name == HEAD_PART else []
        laid_out = {}
        for key, weight in weights.items():
            if (
                weight.form is None
                or key in on_host
                or (offloaded and key in EXPERT_STACKS and weight.count > 1)
            ):
                continue
            if weight.verbatim and layout.has_gguf_rows and rereads:
                laid_out[key + LAID_OUT] = gguf_rows(weight)
            else:
                laid_out[key + LAID_OUT] = layout.pieces(
                    Matrix(weight.form, weight.outputs, weight.inputs, part[key])
                )
        return laid_out

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> DecoderHead | DecoderLayer:
        weights = self._weights(name, precision)
        backend = backend_of(name, self.fallbacks(precision, backend), backend)
        for weight in weights.values():
            if weight.form and not backend.supports(weight.form):
                raise ModelError(f"the {backend.name} backend has no kernel for {weight.form} weights")
        host_ops = None
        if expert_cache and records_graphs(backend.name) and isinstance(backend, FallsBack):
            host_ops = backend.fallback().ops
        loader = PartLoader(
            name=name,
            part=part,
            weights=weights,
            ops=backend.ops,
            norm_epsilon=self._config.norm_epsilon,
            norm_offset=self._config.family.norm_offset,
            expert_cache=expert_cache,
            host_ops=host_ops,
        )
        if name == HEAD_PART:
            return load_head(self._config, loader, exact=precision is Precision.F32)
        layer = self._config.layers[layer_index(name)].load(loader)
        if expert_cache and isinstance(part, MappedPart):  # the experts keep it mapped, with what was copied
            part.shed()
        return layer

    def new_state(self, layer: int, precision: StoragePrecision, pools: KvPools, backend: Backend) -> object:
        mixer = self._config.layers[layer].mixer
        backend = backend_of(layer_part(layer), self.fallbacks(precision, backend), backend)
        return mixer.new_state(backend.ops, pools, exact=precision is Precision.F32)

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
        forbidden = {layers.start, layers.stop} - {0, self.layers, *self._config.cuts}
        if forbidden:
            raise ValueError(
                f"the model can't be split before layer {min(forbidden)}: its layers share state"
            )
        layer_inputs = self._config.layer_inputs
        exact = precision is Precision.F32
        loaded: dict[int, DecoderLayer] = {index: parts[layer_part(index)] for index in layers}
        fallbacks = self.fallbacks(precision, backend)
        ops = backend_of(shard_parts(layers)[0], fallbacks, backend).ops
        layer_ops = {index: backend_of(layer_part(index), fallbacks, backend).ops for index in layers}
        for _, run in itertools.groupby(layers, layer_ops.get):
            chain_prefetching(loaded[index].mlp for index in run)
        replay = None
        adapters = LoraSet(self._config.lora_sites, layer_ops, exact)
        waits_for_host = expert_cache is not None or any(part in fallbacks for part in shard_parts(layers))
        if isinstance(backend, Replays) and not waits_for_host:
            replay = Replay(backend.new_recordings(), loaded.values())
            adapters = ReplayedLoraSet(self._config.lora_sites, layer_ops, exact, replay)
        return Decoder(
            config=self._config,
            ops=ops,
            layer_ops=layer_ops,
            exact=exact,
            pages=pages,
            layers=loaded,
            states={index: states[self._config.layers[index].state_owner] for index in layers},
            head=parts[HEAD_PART] if layers.start == 0 else None,
            adapters=adapters,
            carried=layer_inputs.carried(layers, ops) if layer_inputs else None,
            logits_ahead=len(layers) == self.layers and records_graphs(ops.backend),
            replay=replay,
        )

    @functools.cached_property
    def _first_types_only(self) -> Checkpoint:
        return FirstTypesOnly(self._checkpoint)

    def _list_weights(self, part: str, precision: StoragePrecision) -> PartWeights:
        root = decoder_root(self._checkpoint)
        if precision == FIRST_TYPES:
            decoder = Parts(self._first_types_only, AS_STORED, root)
        else:
            decoder = Parts(self._checkpoint, precision, root)
        if part == HEAD_PART:
            return head_weights(self._config, decoder, self._vocabulary)
        index = layer_index(part)
        return self._config.layers[index].weights(decoder.under(f"layers.{index}"))
