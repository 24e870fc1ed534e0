"""The operations in plain torch. They run on any device, and are the oracle for the fast ones."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engines.batch import PAGE_TOKENS, Batch, Span
from engines.kernels.matrix import DENSE_DTYPES, Matrix
from engines.kernels.ops import Attend, Heads, Linear, Rope


def cache_rows(span: Span) -> NDArray[np.int64]:
    """Where each of the sequence's positions lies in a cache."""
    return (span.pages.astype(np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()[: span.end]


def plus(y: Tensor, add: Tensor | None) -> Tensor:
    return y if add is None else y + add


class TorchOps:
    name = "torch"
    on_core = False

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

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def rope(self, heads: Heads, frequencies: Tensor, batch: Batch) -> Rope:
        positions = torch.tensor(batch.positions(), dtype=torch.float32, device=self.device)
        angles = positions[:, None, None] * frequencies  # [rows, 1, dim / 2]
        cos, sin = angles.cos(), angles.sin()

        def rope(qkv: Tensor) -> Tensor:
            rotated = qkv.unflatten(1, (-1, heads.dim))[:, : heads.queries + heads.kv]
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
                future = scores.new_ones(span.count, span.end).triu(span.position + 1).bool()
                weights = scores.masked_fill(future, -torch.inf).softmax(dim=3)
                outs.append(torch.einsum("kgrl,lkd->rkgd", weights, values).flatten(1))
            return torch.cat(outs).to(qkv.dtype)

        return attend
