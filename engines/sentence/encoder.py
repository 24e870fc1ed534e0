"""The encoder's arithmetic. Its matrices run on the device's kernels, and the rest on torch, in f32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engines.backends.ops import Rotary
from engines.backends.tensors import to_hidden_states, to_tensor
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix
from engines.sentence.config import RELATIVE_BUCKETS, EncoderAttention, EncoderConfig
from engines.sentence.pooling import POOLINGS
from engines.sentence.steps import Step

QUERY_ROWS = 512  # at a time, which bounds the scores
RELATIVE_REACH = 128  # distances from here on share a bucket


@dataclass(frozen=True)
class Tables:
    """The embeddings. They stay in host memory, since a token reads only one row of each."""

    words: Matrix
    positions: Matrix | None
    token_types: Tensor  # [2, width]: for the first text of a pair, and for the second
    relative: Tensor | None  # [heads, buckets], on the device
    norm: Step


@dataclass(frozen=True)
class EncoderHead:
    tables: Tables
    final_norm: Step
    steps: Sequence[Step]  # after the pooling


@dataclass(frozen=True)
class EncoderLayer:
    attention: EncoderAttention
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
        """A token of a pair's second text comes as its id plus the size of the vocabulary."""
        return 2 * self.config.vocab_size

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        """Returns one vector for each text."""
        if isinstance(inputs, HiddenStates):
            raise ValueError("a sentence model takes tokens, not hidden states")
        if any(s.position or s.logit_rows != 1 or s.count > self.config.max_tokens for s in batch.spans):
            raise ValueError("a sentence model takes each text whole, and gives one row for it")
        counts = [span.count for span in batch.spans]
        h = self._embed(torch.tensor(inputs), counts)  # [rows, width]
        for layer in self.layers:
            if self.config.family.final_norm:
                h = h + self._attention(layer, layer.attention_norm(h), counts)
                h = h + self._mlp(layer, layer.mlp_norm(h))
            else:
                h = layer.attention_norm(h + self._attention(layer, h, counts))
                h = layer.mlp_norm(h + self._mlp(layer, h))
        h = self.head.final_norm(h)
        vectors = torch.stack(
            [torch.cat([POOLINGS[name](text) for name in self.poolings]) for text in h.split(counts)]
        )
        for step in self.head.steps:
            vectors = step(vectors)
        return to_hidden_states(vectors)

    def logits(self, hidden: HiddenStates) -> NDArray[np.float32]:
        """Returns the vectors as they are."""
        return to_tensor(hidden).numpy()

    def _embed(self, marked: Tensor, counts: list[int]) -> Tensor:
        tables = self.head.tables
        tokens = marked % self.config.vocab_size
        h = tables.words.rows(tokens) + tables.token_types[marked // self.config.vocab_size]
        if tables.positions is not None:
            h += tables.positions.rows(torch.cat([self._positions(text) for text in tokens.split(counts)]))
        return tables.norm(h.to(self.device))

    def _positions(self, tokens: Tensor) -> Tensor:
        padding = self.config.padding
        if padding is None:
            return torch.arange(len(tokens))
        counted = tokens != padding
        return padding + torch.where(counted, counted.cumsum(0), 0)

    def _mlp(self, layer: EncoderLayer, h: Tensor) -> Tensor:
        if not self.config.family.gated:
            return layer.down(self.config.activation(layer.up(h)))
        gate, up = layer.up(h).chunk(2, dim=1)
        return layer.down(self.config.activation(gate) * up)

    def _attention(self, layer: EncoderLayer, h: Tensor, counts: list[int]) -> Tensor:
        texts = layer.qkv(h).split(counts)
        return layer.attention_out(torch.cat([self._attend(text, layer.attention) for text in texts]))

    def _attend(self, qkv: Tensor, attention: EncoderAttention) -> Tensor:
        """Attends over one text, in both directions."""
        length = len(qkv)
        queries, keys, values = qkv.view(1, length, 3, self.config.heads, -1).permute(2, 0, 3, 1, 4)
        if attention.rotary:
            queries = _rotate(queries, attention.rotary)
            keys = _rotate(keys, attention.rotary)
        reach = length if attention.reach is None else attention.reach
        outs = []
        for start in range(0, length, QUERY_ROWS):
            rows = slice(start, min(start + QUERY_ROWS, length))
            seen = slice(max(0, start - reach), min(rows.stop + reach, length))
            mask = self._mask(rows, seen, attention)
            outs.append(
                functional.scaled_dot_product_attention(
                    queries[:, :, rows], keys[:, :, seen], values[:, :, seen], mask
                )
            )
        return torch.cat(outs, dim=2).transpose(1, 2).reshape(length, -1)  # from [1, heads, length, dim]

    def _mask(self, queries: slice, keys: slice, attention: EncoderAttention) -> Tensor | None:
        """Returns which keys each query sees, or the bias of its scores, or None if it sees all alike."""
        relative = self.head.tables.relative
        if relative is not None:
            return relative[None, :, _buckets(_ahead(queries, keys)).to(self.device)]
        if attention.reach is not None:
            return (_ahead(queries, keys).abs() <= attention.reach).to(self.device)
        return None


def _ahead(queries: slice, keys: slice) -> Tensor:
    """Returns how far each key lies after each query, as [queries, keys]."""
    return torch.arange(keys.start, keys.stop) - torch.arange(queries.start, queries.stop)[:, None]


def _rotate(heads: Tensor, rotary: Rotary) -> Tensor:
    """Applies RoPE to [1, heads, length, dim], pairing each head's first half with its second."""
    positions = torch.arange(heads.shape[2], dtype=torch.float32, device=heads.device)
    angles = positions[:, None] * torch.tensor(rotary.frequencies, device=heads.device)
    cos = angles.cos() * rotary.scale
    sin = angles.sin() * rotary.scale
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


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
