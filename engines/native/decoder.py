"""The decoder's arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.adapters.lora_set import LoraBatch, LoraSet
from engines.backends.ops import Linear, Ops
from engines.backends.tensors import to_hidden_states, to_tensor
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix
from engines.native.config import Attention, Config


@dataclass(frozen=True)
class Gated:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Tensor
    qkv: Linear
    head_norms: Tensor | None  # [query heads + key heads, head_dim]
    attention_out: Linear
    attention_out_norm: Tensor | None
    mlp_norm: Tensor
    mlp: Gated | Linear  # the second is a mixture of gated experts
    mlp_out_norm: Tensor | None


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
    pages: int
    layers: dict[int, Layer]
    states: dict[int, Tensor]
    head: Head | None
    adapters: LoraSet

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        if isinstance(inputs, HiddenStates):
            hidden = to_tensor(inputs)
        else:
            hidden = self._head().embedding.rows(torch.tensor(inputs)) * self.config.embedding_scale
        config = self.config
        ops = self.ops
        epsilon = self.config.norm_epsilon
        batch.check(self.pages)
        h = self._received(hidden, batch.rows)  # [rows, width]
        kinds = {layer.attention for layer in self.layers.values()}
        ropes = {kind: ops.rope(kind.heads, kind.rotary, batch) for kind in kinds if kind.rotary}
        attends = {kind: ops.attention(kind.heads, batch) for kind in kinds}
        mixer = self.adapters.mixer((span.mix, span.count) for span in batch.spans)

        for index, layer in self.layers.items():
            qkv = mixer.adapted(index, "qkv", layer.qkv)(ops.rms_norm(h, layer.attention_norm, epsilon))
            if layer.head_norms is not None:
                qkv = ops.norm_heads(qkv, layer.head_norms, epsilon)
            rope = ropes.get(layer.attention)
            if rope:
                qkv = rope(qkv)
            mixed = attends[layer.attention](qkv, self.states[index])  # [rows, heads * head_dim]
            if index == len(config.layers) - 1 and len(wanted := batch.logit_row_indices()) < len(h):
                # The other rows have left their KV, and nothing reads more of them.
                h = h[wanted]
                mixed = mixed[wanted]
                if not wanted:
                    break
                mixer = self.adapters.mixer((span.mix, span.logit_rows) for span in batch.spans)
            attention_out = mixer.adapted(index, "attention_out", layer.attention_out)
            h = self._residual(h, attention_out, mixed, layer.attention_out_norm)
            mlp = self._gated(index, layer.mlp, mixer) if isinstance(layer.mlp, Gated) else layer.mlp
            h = self._residual(h, mlp, ops.rms_norm(h, layer.mlp_norm, epsilon), layer.mlp_out_norm)
        return to_hidden_states(h)

    def logits(self, hidden: HiddenStates) -> NDArray[np.float32]:
        config = self.config
        head = self._head()
        h = self._received(to_tensor(hidden), hidden.rows)
        logits = head.output(self.ops.rms_norm(h, head.norm, config.norm_epsilon)).float()
        if config.logit_divisor != 1:
            logits *= 1 / config.logit_divisor
        return (self.ops.soft_cap(logits, config.logit_cap) if config.logit_cap else logits).cpu().numpy()

    def _gated(self, index: int, mlp: Gated, mixer: LoraBatch) -> Linear:
        gate_up = mixer.adapted(index, "gate_up", mlp.gate_up)
        down = mixer.adapted(index, "down", mlp.down)
        return lambda x, add=None: down(self.ops.gate(gate_up(x), self.config.family.gemma), add)

    def _residual(self, h: Tensor, block: Linear, x: Tensor, norm: Tensor | None) -> Tensor:
        """h + scale * norm(block(x))"""
        if norm is None and self.config.residual_scale == 1:
            return block(x, add=h)
        y = block(x) if norm is None else self.ops.rms_norm(block(x), norm, self.config.norm_epsilon)
        return y.mul_(self.config.residual_scale).add_(h)  # in two steps: torch fuses only some elements

    def _head(self) -> Head:
        if self.head is None:
            raise ValueError("only the shard with layer 0 holds the head")
        return self.head

    def _received(self, hidden: Tensor, rows: int) -> Tensor:
        """The stage before may work in another dtype."""
        if hidden.shape != (rows, self.config.width):
            raise ValueError(f"expected hidden states {[rows, self.config.width]}, not {list(hidden.shape)}")
        return hidden.to(self.ops.device, self.dtype).contiguous()
