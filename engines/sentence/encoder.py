"""The encoder's arithmetic. Its matrices run on the device's kernels, and the rest on torch, in f32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engines.backends.tensors import to_hidden_states, to_tensor
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix
from engines.sentence.config import RELATIVE_BUCKETS, EncoderConfig
from engines.sentence.pooling import POOLINGS

QUERY_ROWS = 512  # at a time, which bounds the scores
RELATIVE_REACH = 128  # distances from here on share a bucket

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Tables:
    """The embeddings. They stay in host memory, since a token reads only one row of each."""

    words: Matrix
    positions: Matrix
    token_type: Tensor  # the first's row, or zeros
    relative: Tensor | None  # [heads, buckets], on the device
    norm: Step


@dataclass(frozen=True)
class EncoderHead:
    tables: Tables
    steps: Sequence[Step]  # after the pooling


@dataclass(frozen=True)
class EncoderLayer:
    qkv: Step
    attention_out: Step
    attention_norm: Step
    up: Step
    down: Step
    mlp_norm: Step


@dataclass(frozen=True)
class Encoder:
    """A whole model. It keeps nothing between batches, so each span is one whole text."""

    config: EncoderConfig
    device: torch.device
    head: EncoderHead
    layers: Sequence[EncoderLayer]
    poolings: Sequence[str]
    adapters: None = None

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        """Returns one vector for each text."""
        if isinstance(inputs, HiddenStates):
            raise ValueError("a sentence model takes tokens, not hidden states")
        if any(s.position or s.logit_rows != 1 or s.count > self.config.max_tokens for s in batch.spans):
            raise ValueError("a sentence model takes each text whole, and gives one row for it")
        tables = self.head.tables
        tokens = torch.tensor(inputs)
        counts = [span.count for span in batch.spans]
        positions = torch.cat([self._positions(text) for text in tokens.split(counts)])
        h = tables.words.rows(tokens) + tables.token_type + tables.positions.rows(positions)
        h = tables.norm(h.to(self.device))  # [rows, width]
        for layer in self.layers:
            mixed = torch.cat([self._attend(text) for text in layer.qkv(h).split(counts)])
            h = layer.attention_norm(h + layer.attention_out(mixed))
            h = layer.mlp_norm(h + layer.down(self.config.activation(layer.up(h))))
        vectors = torch.stack(
            [torch.cat([POOLINGS[name](text) for name in self.poolings]) for text in h.split(counts)]
        )
        for step in self.head.steps:
            vectors = step(vectors)
        return to_hidden_states(vectors)

    def logits(self, hidden: HiddenStates) -> NDArray[np.float32]:
        """Returns the vectors as they are."""
        return to_tensor(hidden).numpy()

    def _positions(self, tokens: Tensor) -> Tensor:
        padding = self.config.padding
        if padding is None:
            return torch.arange(len(tokens))
        counted = tokens != padding
        return padding + torch.where(counted, counted.cumsum(0), 0)

    def _attend(self, qkv: Tensor) -> Tensor:
        """Attends over one text, in which every token sees every other."""
        length = len(qkv)
        outs = []
        queries, keys, values = qkv.view(1, length, 3, self.config.heads, -1).permute(2, 0, 3, 1, 4)
        for start in range(0, length, QUERY_ROWS):
            end = min(start + QUERY_ROWS, length)
            bias = None
            if self.head.tables.relative is not None:
                ahead = torch.arange(length) - torch.arange(start, end)[:, None]
                bias = self.head.tables.relative[None, :, _buckets(ahead).to(self.device)]
            outs.append(functional.scaled_dot_product_attention(queries[:, :, start:end], keys, values, bias))
        return torch.cat(outs, dim=2).transpose(1, 2).reshape(length, -1)  # from [1, heads, length, dim]


def _buckets(ahead: Tensor) -> Tensor:
    """Returns each distance's bucket.

    Half of the buckets look back and half ahead. Near distances have one each, and far ones share by logarithm.
    """
    side = RELATIVE_BUCKETS // 2
    distance = ahead.abs()
    near = side // 2
    far = near + ((distance.clamp(min=near) / near).log() / math.log(RELATIVE_REACH / near) * near).long()
    buckets = torch.where(distance < near, distance, far.clamp(max=side - 1))
    return torch.where(ahead > 0, buckets + side, buckets)
