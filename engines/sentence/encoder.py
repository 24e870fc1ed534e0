"""The encoder's arithmetic. Its matrices run on the device's kernels, and the rest on torch, in f32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engines.batch import Batch
from engines.formats.matrix import Matrix
from engines.sentence.config import RELATIVE_BUCKETS, Config
from engines.sentence.pooling import POOLINGS

QUERY_ROWS = 512  # at a time, which bounds the scores
RELATIVE_REACH = 128  # distances from here on share a bucket

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Tables:
    """They stay in host memory: a token reads one row of each."""

    words: Matrix
    positions: Matrix
    token_type: Tensor  # the first's row, or zeros
    relative: Tensor | None  # [heads, buckets], on the device
    norm: Step


@dataclass(frozen=True)
class Layer:
    qkv: Step
    attention_out: Step
    attention_norm: Step
    up: Step
    down: Step
    mlp_norm: Step


@dataclass(frozen=True)
class Encoder:
    """A whole model. It keeps nothing between batches, so each span is one whole text."""

    config: Config
    device: torch.device
    tables: Tables
    layers: Sequence[Layer]
    poolings: Sequence[str]
    steps: Sequence[Step]  # after pooling

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Only the ids, [rows, 1]. `forward` looks them up, since it knows where each text starts."""
        return torch.tensor(tokens)[:, None]

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[texts, dimensions]"""
        if any(s.position or s.logit_rows != 1 or s.count > self.config.max_tokens for s in batch.spans):
            raise ValueError("a sentence model takes each text whole, and gives one row for it")
        tables = self.tables
        tokens = hidden[:, 0]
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
        for step in self.steps:
            vectors = step(vectors)
        return vectors

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.cpu()

    def _positions(self, tokens: Tensor) -> Tensor:
        padding = self.config.padding
        if padding is None:
            return torch.arange(len(tokens))
        counted = tokens != padding
        return counted.cumsum(0) * counted + padding

    def _attend(self, qkv: Tensor) -> Tensor:
        """Every token of one text sees every other."""
        length = len(qkv)
        outs = []
        queries, keys, values = qkv.view(1, length, 3, self.config.heads, -1).permute(2, 0, 3, 1, 4)
        for start in range(0, length, QUERY_ROWS):
            end = min(start + QUERY_ROWS, length)
            bias = None
            if self.tables.relative is not None:
                ahead = torch.arange(length) - torch.arange(start, end)[:, None]
                bias = self.tables.relative[None, :, _buckets(ahead).to(self.device)]
            outs.append(functional.scaled_dot_product_attention(queries[:, :, start:end], keys, values, bias))
        return torch.cat(outs, dim=2).transpose(1, 2).reshape(length, -1)  # from [1, heads, length, dim]


def _buckets(ahead: Tensor) -> Tensor:
    """Half of them look back and half ahead. Near distances have one each, and far ones share by logarithm."""
    side = RELATIVE_BUCKETS // 2
    distance = ahead.abs()
    near = side // 2
    far = near + ((distance.clamp(min=near) / near).log() / math.log(RELATIVE_REACH / near) * near).long()
    return torch.where(distance < near, distance, far.clamp(max=side - 1)) + side * (ahead > 0)
