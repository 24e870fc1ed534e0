"""The operations in plain torch. They run on any device, and are the oracle for the fast ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engines.backends.low_rank import LowRank, Term, Update, held_dtype
from engines.backends.ops import Attend, Experts, Heads, Linear, Mixture, Rope, Rotary
from engines.batch import PAGE_TOKENS, Batch, Span
from engines.formats.matrix import DENSE_DTYPES, Matrix


def cache_rows(span: Span) -> NDArray[np.int64]:
    """Where each of the sequence's positions lies in a cache."""
    return (span.pages.astype(np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[: span.end]


def visible(heads: Heads, positions: Tensor, length: int) -> Tensor:
    """[..., length]: whether a query at each of `positions` sees each position."""
    back = positions[..., None] - torch.arange(length, device=positions.device)
    return (back >= 0) & (back < (heads.window or length))


def plus(y: Tensor, add: Tensor | None) -> Tensor:
    return y if add is None else y + add


def by_expert(x: Tensor, choices: Tensor) -> tuple[dict[int, Tensor], Tensor]:
    """The rows that chose each expert, and where each choice lies when those are joined in order."""
    order = choices.flatten().argsort(stable=True)
    groups = x[order // choices.shape[1]].split(choices.flatten().bincount().tolist())
    return {e: rows for e, rows in enumerate(groups) if len(rows)}, order.argsort().view(choices.shape)


class TorchOps:
    name = "torch"
    backend = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self._dtype = dtype

    def activation_dtype(self, exact: bool) -> torch.dtype:
        return torch.float32 if exact else self._dtype

    def new_cache(self, heads: Heads, pages: int, exact: bool) -> Tensor:
        dtype = torch.float16 if self._dtype is torch.float32 else self._dtype
        shape = (pages * PAGE_TOKENS, 2, heads.kv, heads.dim)
        return torch.empty(shape, dtype=torch.float32 if exact else dtype, device=self.device)

    def linear(self, matrix: Matrix) -> Linear:
        if matrix.precision.quantized:
            return self._unpacking_linear(replace(matrix, blocks=matrix.blocks.to(self.device)))
        weights = torch.empty(
            matrix.outputs, matrix.inputs, dtype=DENSE_DTYPES[matrix.precision], device=self.device
        )
        for rows in matrix.slices():
            weights[int(rows[0]) : int(rows[-1]) + 1] = matrix.rows(rows)

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            if x.dtype == weights.dtype:
                return plus(functional.linear(x, weights), add)
            return plus(torch.cat([x @ some.to(x.dtype).T for some in weights.split(1024)], dim=1), add)

        return linear

    def _unpacking_linear(self, matrix: Matrix) -> Linear:
        """The weights stay packed, and are unpacked a slice at a time for each call."""
        slices = matrix.slices()

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            return plus(torch.cat([x @ matrix.rows(rows).to(x.dtype).T for rows in slices], dim=1), add)

        return linear

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank]:
        return [
            update.held_as(
                torch.tensor(update.scales, dtype=torch.float32, device=self.device),
                torch.cat([patch.a.to(self.device, held_dtype(exact)) for patch in update.patches]),
                *(patch.b.to(self.device, held_dtype(exact), copy=True) for patch in update.patches),
            )
            for update in updates
        ]

    def add_low_ranks(self, x: Tensor, y: Tensor, terms: Sequence[Term]) -> None:
        for update, users in terms:
            scales, down, *ups = update.tensors
            low = x.index_select(0, users.rows) @ down.to(x.dtype).T
            lows = (low * (scales * users.shares[:, None])).to(x.dtype).split([up.shape[1] for up in ups], 1)
            for first, up, some in zip(update.firsts, ups, lows, strict=True):
                y[:, first : first + len(up)].index_add_(0, users.rows, some @ up.to(x.dtype).T)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        heads = qkv.unflatten(1, (-1, weights.shape[1]))[:, : len(weights)]
        heads.copy_(functional.rms_norm(heads.float(), weights.shape[1:], None, epsilon) * weights)
        return qkv

    def gate(self, gate_up: Tensor, gelu: bool) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh() * cap

    def experts(self, mixture: Mixture, gate_up: Matrix, down: Matrix) -> Experts:
        firsts = [self.linear(matrix) for matrix in gate_up.unstack(mixture.experts, 2 * mixture.mlp_width)]
        seconds = [self.linear(matrix) for matrix in down.unstack(mixture.experts, gate_up.inputs)]

        def experts(x: Tensor, logits: Tensor) -> Tensor:
            choices, weights = self.route(mixture, logits)
            groups, back = by_expert(x, choices)
            outs = [seconds[e](self.gate(firsts[e](rows), False)) for e, rows in groups.items()]
            return self.mix(torch.cat(outs)[back], weights)

        return experts

    def route(self, mixture: Mixture, logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, choices = logits.float().softmax(dim=1).topk(mixture.chosen, dim=1)
        return choices, weights / weights.sum(dim=1, keepdim=True) if mixture.normalize else weights

    def mix(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs * weights[:, :, None]).sum(dim=1).to(outputs.dtype)

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Rope:
        positions = torch.tensor(batch.positions(), dtype=torch.float32)
        angles = (positions[:, None] * rotary.by_row(batch))[:, None].to(self.device)  # [rows, 1, pairs]
        cos = angles.cos() * rotary.scale
        sin = angles.sin() * rotary.scale

        def rope(qkv: Tensor) -> Tensor:
            rotated = qkv.unflatten(1, (-1, heads.dim))[:, : heads.queries + heads.kv, : 2 * angles.shape[2]]
            a, b = rotated.chunk(2, dim=2)
            rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
            return qkv

        return rope

    def attention(self, heads: Heads, batch: Batch) -> Attend:
        places = [torch.from_numpy(cache_rows(span)).to(self.device) for span in batch.spans]

        def attend(qkv: Tensor, cache: Tensor) -> Tensor:
            outs = []
            pieces = qkv.unflatten(1, (-1, heads.dim)).split([span.count for span in batch.spans])
            for span, rows, piece in zip(batch.spans, places, pieces, strict=True):
                cache[rows[span.position :]] = piece[:, heads.queries :].unflatten(1, (2, -1)).to(cache.dtype)
                keys, values = cache[rows].float().unbind(1)  # each [length, kv, dim]
                queries = piece[:, : heads.queries].float().unflatten(1, (heads.kv, -1))
                scores = torch.einsum("rkgd,lkd->kgrl", queries, keys) * heads.scale
                if heads.cap:
                    scores = self.soft_cap(scores, heads.cap)
                seen = visible(heads, torch.arange(span.position, span.end, device=self.device), span.end)
                weights = scores.masked_fill(~seen, -torch.inf).softmax(dim=3)
                outs.append(torch.einsum("kgrl,lkd->rkgd", weights, values).flatten(1))
            return torch.cat(outs).to(qkv.dtype)

        return attend
