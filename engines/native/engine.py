"""Sizes, converts and assembles shards of the native decoder."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from engines.batch import PAGE_TOKENS
from engines.checkpoint import Checkpoint
from engines.interface import HEAD_PART, Footprint, Part, Shard, layer_part, shard_parts
from engines.kernels.batched_attention import GATHER_TOKENS, SCORE_PAIRS
from engines.kernels.core_ops import padded_dim
from engines.kernels.matrix import Matrix, blocks_shape
from engines.kernels.ops import Linear, Ops
from engines.kernels.packed_linear import packed_bytes
from engines.native.config import Config
from engines.native.decoder import Decoder, Head, Layer
from engines.native.weights import Weight, convert, head_weights, layer_weights
from engines.precision import Precision

LOGIT_ROWS = 64  # the most rows that a caller asks logits for at once


class NativeEngine:
    name = "native"

    def __init__(self, config: Config) -> None:
        self._config = config
        self.layers = config.layers
        self.max_context = config.max_context
        self.vocab_size = config.vocab_size
        self.own_precision = config.own_precision

    def footprint(self, precision: Precision, rows: int, on_core: bool) -> Footprint:
        config, heads = self._config, self._config.heads
        kv_token = 2 * heads.kv * padded_dim(heads) * (4 if precision is Precision.F32 else 2)
        # A layer's activations as f32, and as much again for the allocator and for frames in flight.
        working = 8 * rows * (4 * config.width + heads.qkv_width + 3 * config.mlp_width)
        working += 4 * min(rows, LOGIT_ROWS) * config.vocab_size
        if not on_core:
            working += (
                2 * max(GATHER_TOKENS, config.max_context) * kv_token + 12 * SCORE_PAIRS * heads.queries
            )
        return Footprint(
            layer=_part_bytes(layer_weights(config, precision, 0), on_core),
            head=_part_bytes(head_weights(config, precision), on_core),
            page=PAGE_TOKENS * kv_token,
            working=working,
        )

    def check(self, checkpoint: Checkpoint) -> None:
        for part in shard_parts(range(self.layers)):
            for weight in self._weights(part, Precision.F32).values():
                for name, shape in weight.shapes():
                    checkpoint.entry(name, shape)

    def convert(self, part: str, checkpoint: Checkpoint, precision: Precision) -> Part:
        return convert(self._weights(part, precision), checkpoint)

    def load(
        self, layers: range, read: Callable[[str], Part], precision: Precision, pages: int, ops: Ops
    ) -> Shard:
        config, exact = self._config, precision is Precision.F32

        def loaded(part: str) -> _Loaded:
            return _Loaded(read(part), self._weights(part, precision), ops)

        def head(part: _Loaded) -> Head:
            output = part.linear("embedding" if config.tied else "output")
            return Head(part.matrix("embedding"), part.vector("norm"), output)

        def layer(part: _Loaded) -> Layer:
            return Layer(
                attention_norm=part.vector("attention_norm"),
                qkv=part.linear("qkv"),
                attention_out=part.linear("attention_out"),
                mlp_norm=part.vector("mlp_norm"),
                gate_up=part.linear("gate_up"),
                down=part.linear("down"),
                cache=ops.new_cache(config.heads, pages, exact),
            )

        return Decoder(
            config=config,
            ops=ops,
            dtype=ops.activation_dtype(exact),
            frequencies=torch.tensor(config.frequencies, dtype=torch.float32, device=ops.device),
            pages=pages,
            head=head(loaded(HEAD_PART)) if layers.start == 0 else None,
            layers={index: layer(loaded(layer_part(index))) for index in layers},
        )

    def _weights(self, part: str, precision: Precision) -> dict[str, Weight]:
        if part == HEAD_PART:
            return head_weights(self._config, precision)
        return layer_weights(self._config, precision, int(part.rpartition("-")[2]))


def _part_bytes(weights: dict[str, Weight], on_core: bool) -> int:
    def size(weight: Weight) -> int:
        if weight.inputs is None:
            return 4 * weight.rows
        if weight.precision.quantized and not on_core:
            return packed_bytes(weight.precision, weight.rows, weight.inputs)
        return math.prod(blocks_shape(weight.precision, weight.rows, weight.inputs))

    return sum(map(size, weights.values()))


class _Loaded:
    """A stored part, on its way to a device."""

    def __init__(self, part: Part, weights: dict[str, Weight], ops: Ops) -> None:
        self._part, self._weights, self._ops = part, weights, ops

    def vector(self, name: str) -> Tensor:
        return self._part[name].to(self._ops.device, copy=True)

    def matrix(self, name: str) -> Matrix:
        weight = self._weights[name]
        return Matrix(weight.precision, weight.rows, weight.inputs or 1, self._part[name])

    def linear(self, name: str) -> Linear:
        multiply = self._ops.linear(self.matrix(name))
        if f"{name}_bias" not in self._weights:
            return multiply
        bias = self.vector(f"{name}_bias")

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            return multiply(x, add).add_(bias)

        return linear
