"""Sizes, converts and loads shards of the native decoder."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from engines.adapters.lora_set import LoraSet
from engines.adapters.peft import Shape
from engines.adapters.sites import layer_bytes
from engines.backends.core.ops import padded_dim
from engines.backends.interface import Backend
from engines.backends.torch.batched_attention import GATHER_TOKENS, SCORE_PAIRS
from engines.batch import PAGE_TOKENS
from engines.capabilities import Capabilities
from engines.formats.checkpoint import Checkpoint
from engines.formats.pieces import Pieces
from engines.interface import (
    HEAD_PART,
    LOGIT_ROWS,
    Footprint,
    LayerFootprint,
    MappedPart,
    Part,
    Shard,
    layer_index,
    layer_part,
    shard_parts,
)
from engines.native.assembly import Assembly
from engines.native.config import Config
from engines.native.decoder import Decoder, Head, Layer
from engines.native.parts import Parts
from engines.native.weights import Weight, convert
from engines.offload.cache import ExpertCache
from engines.offload.mixture import Mixtures
from engines.offload.sizes import ExpertBytes, scratch_bytes
from engines.precision import Precision, StoragePrecision


class NativeEngine:
    name = "native"

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self.layers = len(config.layers)
        self.max_context = config.max_context
        self.vocab_size = config.vocab_size
        self.own_precision = config.own_precision
        rotaries = [layer.attention.rotary for layer in config.layers]
        self.capabilities = Capabilities(
            recompute_after=max((rotary.switch for rotary in rotaries if rotary), default=0), lora=True
        )
        self._weights = functools.cache(self._list_weights)
        for part in shard_parts(range(self.layers)):  # this checks each tensor's name and shape
            self._weights(part, Precision.F32)

    @property
    def config(self) -> Config:
        return self._config

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        config = self._config
        heads = self._config.heads
        head, *layers = (
            sum(weight.size(backend) for weight in self._weights(part, precision).values())
            for part in shard_parts(range(self.layers))
        )
        kv_token = 2 * heads.kv * padded_dim(heads) * (4 if precision is Precision.F32 else 2)
        mixtures = [layer.mixture for layer in config.layers]
        mlp = max(
            m.chosen * (2 * config.width + 3 * m.mlp_width) if m else 3 * config.mlp_width for m in mixtures
        )
        # A layer's activations as f32, and as much again for the allocator and for frames in flight.
        working = (
            8 * rows * (4 * config.width + heads.qkv_width + mlp)
            + 4 * min(rows, LOGIT_ROWS) * config.vocab_size
        )
        if backend != "core":
            working += (
                2 * max(GATHER_TOKENS, config.max_context) * kv_token + 12 * SCORE_PAIRS * heads.queries
            )
        table = self._weights(HEAD_PART, precision)["embedding.0"]
        experts = [self._expert_bytes(index, precision, backend) for index in range(self.layers)]
        return Footprint(
            layers=tuple(
                LayerFootprint(size, PAGE_TOKENS * kv_token, 0, size - each.unread, each.total)
                for size, each in zip(layers, experts, strict=True)
            ),
            head=head,
            working=working,
            head_read=head - (0 if config.tied else table.size(backend)),
            least_cache=max(each.least_cache for each in experts),
        )

    def convert(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        return {
            name: convert(weight, self._checkpoint) for name, weight in self._weights(part, precision).items()
        }

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        return layer_bytes(self._config, layer, shapes)

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> Head | Layer:
        weights = self._weights(name, precision)
        if name == HEAD_PART:
            return Assembly(self._config, part, weights, backend.ops).head()
        mapped = isinstance(part, MappedPart)
        experts = functools.partial(Mixtures(expert_cache, backend.ops).add, mapped) if expert_cache else None
        layer = Assembly(self._config, part, weights, backend.ops, experts).layer(
            self._config.layers[layer_index(name)]
        )
        if expert_cache and isinstance(part, MappedPart):  # the experts keep it mapped, with what was copied
            part.shed()
        return layer

    def new_state(self, layer: int, precision: StoragePrecision, pages: int, backend: Backend) -> object:
        return backend.ops.new_cache(
            self._config.layers[layer].attention.heads, pages, precision is Precision.F32
        )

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
        return Decoder(
            config=self._config,
            ops=backend.ops,
            dtype=backend.ops.activation_dtype(exact),
            pages=pages,
            adapters=LoraSet(self._config, backend.ops, exact),
            head=parts[HEAD_PART] if layers.start == 0 else None,
            layers={index: parts[layer_part(index)] for index in layers},
            states={index: states[index] for index in layers},
        )

    def _expert_bytes(self, layer: int, precision: StoragePrecision, backend: str) -> ExpertBytes:
        mixture = self._config.layers[layer].mixture
        if mixture is None:
            return ExpertBytes()
        count = mixture.experts
        weights = self._weights(layer_part(layer), precision)
        stacks = weights["gate_up.0"], weights["down.0"]
        scratch = max(
            scratch_bytes(w.size("core") // count, w.outputs * w.inputs // count, backend) for w in stacks
        )
        return ExpertBytes(sum(w.size(backend) for w in stacks) // count, count, mixture.chosen, scratch)

    def _list_weights(self, part: str, precision: StoragePrecision) -> dict[str, Weight]:
        parts = Parts(self._config, self._checkpoint, precision)
        return parts.head() if part == HEAD_PART else parts.layer(int(part.rpartition("-")[2]))
