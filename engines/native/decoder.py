"""The decoder's arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.batch import Batch
from engines.kernels.matrix import Matrix
from engines.kernels.ops import Linear, Ops
from engines.native.config import Config


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    cache: Tensor


@dataclass(frozen=True)
class Head:
    embedding: Matrix  # stays in host memory: a token reads one row of it
    norm: Tensor
    output: Linear


@dataclass(frozen=True)
class Decoder:
    config: Config
    ops: Ops
    dtype: torch.dtype
    frequencies: Tensor
    pages: int
    layers: dict[int, Layer]
    head: Head | None

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._head().embedding.rows(torch.tensor(tokens))

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        config, ops, epsilon = self.config, self.ops, self.config.norm_epsilon
        batch.check(self.pages)
        h = self._received(hidden, batch.rows)  # [rows, width]
        rope = ops.rope(config.heads, self.frequencies, batch)
        attend = ops.attention(config.heads, batch)

        for index, layer in self.layers.items():
            qkv = layer.qkv(ops.rms_norm(h, layer.attention_norm, epsilon))
            mixed = attend(rope(qkv), layer.cache)  # [rows, heads * head_dim]
            if index == config.layers - 1 and len(wanted := batch.wanted_rows()) < len(h):
                # The other rows have left their KV, and nothing reads more of them.
                h, mixed = h[wanted], mixed[wanted]
                if not wanted:
                    break
            h = layer.attention_out(mixed, add=h)
            gate_up = layer.gate_up(ops.rms_norm(h, layer.mlp_norm, epsilon))  # [rows, 2 * mlp_width]
            h = layer.down(ops.swiglu(gate_up), add=h)
        return h

    def logits(self, hidden: Tensor) -> Tensor:
        head, h = self._head(), self._received(hidden, len(hidden))
        return head.output(self.ops.rms_norm(h, head.norm, self.config.norm_epsilon)).float().cpu()

    def _head(self) -> Head:
        if self.head is None:
            raise ValueError("only the shard with layer 0 holds the head")
        return self.head

    def _received(self, hidden: Tensor, rows: int) -> Tensor:
        """The stage before may work in another dtype."""
        if hidden.shape != (rows, self.config.width):
            raise ValueError(f"expected hidden states {[rows, self.config.width]}, not {list(hidden.shape)}")
        return hidden.to(self.ops.device, self.dtype).contiguous()
