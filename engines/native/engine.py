"""Sizes, converts and loads shards of the native decoder."""

import functools
from collections.abc import Callable

from torch import Tensor

from engines.adapters.lora_set import LoraSet
from engines.backends.core.ops import padded_dim
from engines.backends.ops import Ops
from engines.backends.torch.batched_attention import GATHER_TOKENS, SCORE_PAIRS
from engines.batch import PAGE_TOKENS
from engines.capabilities import Capabilities
from engines.formats.checkpoint import Checkpoint
from engines.formats.pieces import Pieces, whole
from engines.interface import (
    HEAD_PART,
    LOGIT_ROWS,
    Footprint,
    MappedPart,
    Part,
    Shard,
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
            recompute_after=max((rotary.switch for rotary in rotaries if rotary), default=0)
        )
        self._weights = functools.cache(self._list_weights)
        for part in shard_parts(range(self.layers)):  # this checks each tensor's name and shape
            self._weights(part, Precision.F32)

    @property
    def config(self) -> Config:
        return self._config

    def footprint(self, precision: StoragePrecision, rows: int, on_core: bool) -> Footprint:
        config = self._config
        heads = self._config.heads
        head, *layers = (
            sum(weight.size(on_core) for weight in self._weights(part, precision).values())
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
        if not on_core:
            working += (
                2 * max(GATHER_TOKENS, config.max_context) * kv_token + 12 * SCORE_PAIRS * heads.queries
            )
        table = self._weights(HEAD_PART, precision)["embedding.0"]
        experts = [self._expert_bytes(index, precision, on_core) for index in range(self.layers)]
        return Footprint(
            layer=max(layers),
            head=head,
            page=PAGE_TOKENS * kv_token,
            working=working,
            layer_read=(sum(layers) - sum(each.unread for each in experts)) // self.layers,
            head_read=head - (0 if config.tied else table.size(on_core)),
            experts=max(layers) - max(size - each.total for size, each in zip(layers, experts, strict=True)),
            least_cache=max(each.least_cache for each in experts),
        )

    def convert(self, part: str, precision: StoragePrecision) -> Part:
        return {name: whole(tensor) for name, tensor in self.stream(part, precision).items()}

    def stream(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        return {
            name: convert(weight, self._checkpoint) for name, weight in self._weights(part, precision).items()
        }

    def load(
        self,
        layers: range,
        read: Callable[[str], Part],
        precision: StoragePrecision,
        pages: int,
        ops: Ops,
        cache: ExpertCache | None = None,
    ) -> Shard:
        config = self._config
        exact = precision is Precision.F32

        mixtures = Mixtures(cache, ops) if cache else None

        def layer(index: int) -> Layer:
            part = read(layer_part(index))
            weights = self._weights(layer_part(index), precision)
            mapped = isinstance(part, MappedPart)
            experts = functools.partial(mixtures.add, mapped) if mixtures else None
            made = Assembly(config, part, weights, ops, experts).layer(config.layers[index], pages, exact)
            if mixtures and isinstance(part, MappedPart):  # the experts keep it mapped, with what was copied
                part.shed()
            return made

        def head() -> Head:
            return Assembly(config, read(HEAD_PART), self._weights(HEAD_PART, precision), ops).head()

        return Decoder(
            config=config,
            ops=ops,
            dtype=ops.activation_dtype(exact),
            pages=pages,
            adapters=LoraSet(config, ops, exact),
            head=head() if layers.start == 0 else None,
            layers={index: layer(index) for index in layers},
        )

    def _expert_bytes(self, layer: int, precision: StoragePrecision, on_core: bool) -> ExpertBytes:
        mixture = self._config.layers[layer].mixture
        if mixture is None:
            return ExpertBytes()
        count = mixture.experts
        weights = self._weights(layer_part(layer), precision)
        stacks = weights["gate_up.0"], weights["down.0"]
        scratch = max(
            scratch_bytes(w.size(True) // count, w.outputs * w.inputs // count, on_core) for w in stacks
        )
        return ExpertBytes(sum(w.size(on_core) for w in stacks) // count, count, mixture.chosen, scratch)

    def _list_weights(self, part: str, precision: StoragePrecision) -> dict[str, Weight]:
        parts = Parts(self._config, self._checkpoint, precision)
        return parts.head() if part == HEAD_PART else parts.layer(int(part.rpartition("-")[2]))
