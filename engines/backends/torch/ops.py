"""The operations in plain torch. They run on any device, and are the oracle for the fast ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engines.backends.delta_net import DeltaHeads, Recur
from engines.backends.low_rank import LowRank, RowShares, Term, Update, check_shares, lora_dtype
from engines.backends.ops import (
    NO_VECTORS,
    Attend,
    Clamp,
    ExpertVectors,
    Floats,
    Heads,
    Linear,
    Mixture,
    Rotary,
)
from engines.backends.routing import ExpertRunner
from engines.backends.sizes import TORCH
from engines.backends.tensors import to_hidden_states, to_tensor
from engines.backends.torch.delta_net import delta_net, new_cells
from engines.batch import PAGE_TOKENS, Batch, Span
from engines.buffers import HiddenStates
from engines.formats.layouts import has_whole_groups
from engines.formats.matrix import DENSE_DTYPES, Matrix


def cache_rows(span: Span) -> NDArray[np.int64]:
    """Says where each of the sequence's positions lies in a cache."""
    return (span.pages.astype(np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[: span.end]


def page_check(batch: Batch) -> Callable[[Tensor], None]:
    """Returns a function that refuses a cache which lacks one of the batch's pages.

    torch would wrap a negative number round, and one too large would leave a GPU unusable.
    """
    lowest = min(int(span.pages.min()) for span in batch.spans)
    highest = max(int(span.pages.max()) for span in batch.spans)

    def check(cache: Tensor) -> None:
        if lowest < 0 or highest >= len(cache) // PAGE_TOKENS:
            raise ValueError("a span names a page outside the pool")

    return check


def visible(heads: Heads, positions: Tensor, length: int) -> Tensor:
    """Says whether a query at each of `positions` sees each position, as [..., length]."""
    back = positions[..., None] - torch.arange(length, device=positions.device)
    return (back >= 0) & (back < (heads.window or length))


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Takes a softmax over the last dimension. `sinks` broadcast as one more score, whose share is dropped."""
    if sinks is None:
        return scores.softmax(dim=-1)
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1).softmax(dim=-1)[..., :-1]


def _within_best_groups(merits: Tensor, mixture: Mixture) -> Tensor:
    grouped = merits.view(len(merits), mixture.groups, -1)
    best = grouped.topk(2, dim=2).values.sum(dim=2).topk(mixture.chosen_groups, dim=1).indices
    ruled_out = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best, False)
    return grouped.masked_fill(ruled_out[:, :, None], -torch.inf).flatten(1)


def plus(y: Tensor, add: Tensor | None) -> Tensor:
    return y if add is None else y + add


class TorchOps:
    """It serves as both the `Ops` and the `TensorOps` of its backend."""

    backend = TORCH

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self._dtype = dtype

    def activation_dtype(self, exact: bool) -> torch.dtype:
        return torch.float32 if exact else self._dtype

    def upload(self, hidden: HiddenStates, exact: bool) -> Tensor:
        return to_tensor(hidden).to(self.device, self.activation_dtype(exact))

    def download(self, x: Tensor) -> HiddenStates:
        return to_hidden_states(x)

    def download_floats(self, x: Tensor) -> Floats:
        return x.float().cpu().contiguous().numpy()

    def evaluate(self, values: Sequence[Tensor]) -> None:
        values[-1][0, 0].item()  # a device computes in order

    def embedding(self, table: Matrix, scale: float, exact: bool) -> Callable[[Sequence[int]], Tensor]:
        """The table stays in host memory, since a token reads one row of it."""

        def embed(tokens: Sequence[int]) -> Tensor:
            if min(tokens) < 0 or max(tokens) >= table.outputs:
                raise ValueError("a token is outside the vocabulary")
            rows = table.rows(torch.tensor(tokens)) * scale
            return rows.to(self.device, self.activation_dtype(exact)).contiguous()

        return embed

    def new_cache(self, heads: Heads, pages: int, exact: bool) -> Tensor:
        dtype = torch.float16 if self._dtype is torch.float32 else self._dtype
        shape = (pages * PAGE_TOKENS, heads.kv_vectors, heads.kv, heads.dim)
        return torch.empty(shape, dtype=torch.float32 if exact else dtype, device=self.device)

    def linear(self, matrix: Matrix) -> Linear[Tensor]:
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

    def expert_linear(self, matrix: Matrix) -> Linear[Tensor]:
        # The device repacks it far faster than the host would. Only the host can requantize.
        requantized = matrix.precision.quantized and not has_whole_groups(matrix.precision)
        device = "cpu" if requantized else self.device
        return self.linear(replace(matrix, blocks=matrix.blocks.to(device, copy=True)))

    def _unpacking_linear(self, matrix: Matrix) -> Linear[Tensor]:
        """Keeps the weights packed, and unpacks a slice at a time for each call."""
        slices = matrix.slices()

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            return plus(torch.cat([x @ matrix.rows(rows).to(x.dtype).T for rows in slices], dim=1), add)

        return linear

    def head_linear(self, matrix: Matrix, heads: int, outputs: int) -> Callable[[Tensor], Tensor]:
        """Unpacks the stack for each call. A product for each head would cost more in launches."""
        loaded = replace(matrix, blocks=matrix.blocks.to(self.device, copy=True))
        rows = torch.arange(matrix.outputs, device=self.device).view(heads, -1)[:, :outputs].flatten()

        def linear(x: Tensor) -> Tensor:
            weights = loaded.rows(rows).to(x.dtype).reshape(heads, outputs, -1)
            return torch.einsum("rhi,hoi->rho", x.unflatten(1, (heads, -1)), weights).flatten(1)

        return linear

    def constant(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device)[None]

    def columns(self, indices: NDArray[np.integer]) -> Callable[[Tensor], Tensor]:
        loaded = torch.tensor(indices, device=self.device)
        return lambda x: x.index_select(1, loaded)

    def bias(self, values: Floats) -> Callable[[Tensor], Tensor]:
        loaded = torch.tensor(values, device=self.device)
        return lambda x: x.add_(loaded)

    def rms_norm(self, weight: Floats, epsilon: float) -> Callable[[Tensor], Tensor]:
        loaded = torch.tensor(weight, device=self.device)
        return lambda x: functional.rms_norm(x.float(), loaded.shape, loaded, epsilon).to(x.dtype)

    def head_norms(self, weights: Floats, epsilon: float) -> Callable[[Tensor], Tensor]:
        loaded = torch.tensor(weights, device=self.device)
        count, dim = weights.shape

        def norm(qkv: Tensor) -> Tensor:
            heads = qkv[:, : count * dim].unflatten(1, (count, dim))
            heads.copy_(functional.rms_norm(heads.float(), [dim], None, epsilon) * loaded)
            return qkv

        return norm

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def to_f32(self, x: Tensor) -> Tensor:
        return x.float()

    def take_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        if isinstance(rows, range):  # an index tensor would make a GPU's host wait for its copy
            return x[rows.start : rows.stop : rows.step]
        return x[torch.tensor(rows, dtype=torch.int64, device=self.device)]

    def concat_rows(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat([*values])

    def concat_columns(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat([*values], dim=1)

    def gate(self, gate_up: Tensor, gelu: bool) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up

    def clamped_gate(self, gate_up: Tensor, clamp: Clamp) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        gate = gate.clamp(max=clamp.limit)
        return gate * (gate * clamp.alpha).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + 1)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x.mul_(gates.sigmoid())

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh() * cap

    def experts(
        self, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors = NO_VECTORS
    ) -> Callable[[Tensor, Tensor], Tensor]:
        gate_ups = [self.linear(matrix) for matrix in gate_up.unstack(mixture.experts, 2 * mixture.mlp_width)]
        downs = [self.linear(matrix) for matrix in down.unstack(mixture.experts, gate_up.inputs)]
        runner = ExpertRunner(self, mixture, vectors)

        def experts(x: Tensor, logits: Tensor) -> Tensor:
            choices, weights = self.route(mixture, logits, vectors)
            outputs = runner.run(x, choices, lambda expert: (gate_ups[expert], downs[expert]))
            return self.mix(outputs, weights)

        return experts

    def route(
        self, mixture: Mixture, logits: Tensor, vectors: ExpertVectors = NO_VECTORS
    ) -> tuple[NDArray[np.integer], Tensor]:
        scores = logits.float().sigmoid() if mixture.sigmoid else logits.float().softmax(dim=1)
        merits = scores if vectors.choice_bias is None else scores + self.constant(vectors.choice_bias)
        if mixture.chosen_groups < mixture.groups:
            merits = _within_best_groups(merits, mixture)
        choices = merits.topk(mixture.chosen, dim=1).indices
        weights = scores.gather(1, choices)
        if mixture.normalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)  # every sigmoid may be 0
        if vectors.scales is not None:
            weights = weights * self.constant(vectors.scales)[0, choices]
        return choices.cpu().numpy(), weights

    def mix(self, outputs: Tensor, weights: Tensor) -> Tensor:
        by_row: Tensor = outputs.unflatten(0, weights.shape)
        return (by_row * weights[:, :, None]).sum(dim=1).to(outputs.dtype)

    def new_cells(self, heads: DeltaHeads, count: int) -> Tensor:
        return new_cells(heads, count, self.device)

    def delta_net(self, heads: DeltaHeads, batch: Batch) -> Recur[Tensor]:
        return delta_net(heads, batch, self.device)

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank[Tensor]]:
        dtype = lora_dtype(exact)
        return [
            update.loaded_as(
                torch.tensor(update.scales, dtype=torch.float32, device=self.device),
                torch.cat([patch.a.to(self.device, dtype) for patch in update.patches]),
                *(patch.b.to(self.device, dtype, copy=True) for patch in update.patches),
            )
            for update in updates
        ]

    def row_shares(self, shares: Mapping[int, float], total: int) -> RowShares[Tensor]:
        check_shares(shares, total)
        rows = torch.tensor([*shares], dtype=torch.int32, device=self.device)
        weights = torch.tensor([*shares.values()], dtype=torch.float32, device=self.device)
        return RowShares(total, (rows, weights))

    def add_low_ranks(self, x: Tensor, y: Tensor, terms: Sequence[Term[Tensor]]) -> Tensor:
        for update, shares in terms:
            scales, down, *ups = update.arrays
            rows, weights = shares.arrays
            low = x.index_select(0, rows) @ down.to(x.dtype).T
            scaled = (low * (scales * weights[:, None])).to(x.dtype)
            pieces = scaled.split([up.shape[1] for up in ups], 1)
            for first, up, piece in zip(update.firsts, ups, pieces, strict=True):
                y[:, first : first + len(up)].index_add_(0, rows, piece @ up.to(x.dtype).T)
        return y

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[Tensor], Tensor]:
        positions = torch.tensor(batch.positions(), dtype=torch.float32)
        by_span = np.stack([rotary.frequencies_for(span) for span in batch.spans])
        frequencies = torch.from_numpy(by_span.repeat([span.count for span in batch.spans], axis=0))
        angles = (positions[:, None] * frequencies)[:, None].to(self.device)  # [rows, 1, pairs]
        cos = angles.cos() * rotary.scale
        sin = angles.sin() * rotary.scale
        scales = rotary.query_scales(batch)
        query_scales = None if scales is None else torch.from_numpy(scales).to(self.device)

        def rope(qkv: Tensor) -> Tensor:
            rotated = qkv.unflatten(1, (-1, heads.dim))[:, : heads.rotated, : 2 * angles.shape[2]]
            a, b = rotated.chunk(2, dim=2)
            rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
            if query_scales is not None:
                qkv[:, : heads.queries * heads.dim].mul_(query_scales)
            return qkv

        return rope

    def attention(self, heads: Heads, batch: Batch) -> Attend[Tensor]:
        check_pages = page_check(batch)
        places = [torch.from_numpy(cache_rows(span)).to(self.device) for span in batch.spans]

        def attend(qkv: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            check_pages(cache)
            by_head = None if sinks is None else sinks.view(heads.kv, -1, 1, 1)
            outs = []
            pieces = qkv.unflatten(1, (-1, heads.dim)).split([span.count for span in batch.spans])
            for span, rows, piece in zip(batch.spans, places, pieces, strict=True):
                if not heads.borrows_kv:
                    own = piece[:, heads.queries :].unflatten(1, (-1, heads.kv))
                    cache[rows[span.position :]] = own.to(cache.dtype)
                stored = cache[rows].float()
                keys = stored[:, 0]  # [length, kv, dim]
                values = stored[:, -1]
                queries = piece[:, : heads.queries].float().unflatten(1, (heads.kv, -1))
                scores = torch.einsum("rkgd,lkd->kgrl", queries, keys) * heads.scale
                if heads.cap:
                    scores = self.soft_cap(scores, heads.cap)
                seen = visible(heads, torch.arange(span.position, span.end, device=self.device), span.end)
                weights = softmax_with_sinks(scores.masked_fill(~seen, -torch.inf), by_head)
                outs.append(torch.einsum("kgrl,lkd->rkgd", weights, values).flatten(1))
            return torch.cat(outs).to(qkv.dtype)

        return attend
