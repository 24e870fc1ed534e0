"""The operations on the C core. C trusts its arguments, so every shape is checked here."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.backends.low_rank import LowRank, Term, Update, core_blocks
from engines.backends.ops import Attend, Experts, Heads, Linear, Mixture, Rope, Rotary
from engines.batch import PAGE_TOKENS, Batch
from engines.errors import ModelError
from engines.formats.matrix import GROUP, PANEL, Matrix, blocks_shape
from engines.formats.memory import zeros
from engines.precision import FORMATS, Precision

LANES = 16
MAX_HEAD_DIM = 256

try:
    _library: Any = importlib.import_module("engines.backends.core._kernels")
except ImportError:  # installed without a compiler
    _library = None


def instruction_sets(library: Any = _library) -> list[str]:
    """Those that this CPU runs, fastest first. Empty if the C core was not built."""
    if library is None:
        return []
    return list(itertools.takewhile(bool, map(library.instruction_set, itertools.count())))


def padded_dim(heads: Heads) -> int:
    return -(-heads.dim // LANES) * LANES


def _expect(x: Tensor, *shape: int) -> None:
    if x.shape != shape or x.dtype is not torch.float32 or not x.is_contiguous() or not x.is_cpu:
        raise ValueError(f"expected contiguous f32 {list(shape)} on the CPU, not {x.dtype} {list(x.shape)}")


class CoreOps:
    device = torch.device("cpu")
    backend = "core"

    def __init__(self, instruction_set: str, threads: int, library: Any = _library) -> None:
        self.name = instruction_set
        self._c = library
        self._core = library.open(instruction_set, threads)

    def activation_dtype(self, exact: bool) -> torch.dtype:
        return torch.float32

    def new_cache(self, heads: Heads, pages: int, exact: bool) -> Tensor:
        if heads.dim > MAX_HEAD_DIM:
            raise ModelError(
                f"head_dim {heads.dim} is over the C kernels' {MAX_HEAD_DIM}; try --kernels torch"
            )
        dtype = torch.float32 if exact else torch.float16
        return zeros((pages, heads.kv, 2, PAGE_TOKENS * padded_dim(heads)), dtype)

    def linear(self, matrix: Matrix) -> Linear:
        multiply = self._c.linear
        core = self._core
        form = FORMATS.index(matrix.precision)
        blocks = matrix.blocks
        inputs = matrix.inputs
        outputs = matrix.outputs

        def linear(x: Tensor, add: Tensor | None = None) -> Tensor:
            rows = x.shape[0]
            _expect(x, rows, inputs)
            if add is not None:
                _expect(add, rows, outputs)
            out = x.new_empty(rows, outputs)
            multiply(core, form, blocks, x, add, out, rows, inputs, outputs)
            return out

        return linear

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank]:
        return list(map(Update.held_as, updates, core_blocks(updates, exact)))

    def add_low_ranks(self, x: Tensor, y: Tensor, terms: Sequence[Term]) -> None:
        (rows, inputs), outputs = x.shape, y.shape[1]
        _expect(x, rows, inputs)
        _expect(y, rows, outputs)
        blocks: list[Tensor] = []
        for update, users in terms:
            if (users.total, update.inputs, update.outputs) != (rows, inputs, outputs):
                raise ValueError(
                    f"an update doesn't fit {rows} rows of {inputs} inputs and {outputs} outputs"
                )
            blocks += update.tensors[0], users.packed
        self._c.low_rank(self._core, x, y, *blocks)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = x.shape
        _expect(x, rows, width)
        _expect(weight, width)
        out = torch.empty_like(x)
        self._c.rms_norm(self._core, x, weight, out, rows, width, 1, width, epsilon)
        return out

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        (rows, width), (heads, dim) = qkv.shape, weights.shape
        _expect(qkv, rows, max(width, heads * dim))
        _expect(weights, heads, dim)
        self._c.rms_norm(self._core, qkv, weights, qkv, rows, width, heads, dim, epsilon)
        return qkv

    def gate(self, gate_up: Tensor, gelu: bool) -> Tensor:
        rows, both = gate_up.shape
        width = both // 2
        _expect(gate_up, rows, 2 * width)
        out = gate_up.new_empty(rows, width)
        self._c.gate(self._core, gate_up, out, rows, width, gelu)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rows, width = x.shape
        _expect(x, rows, width)
        self._c.soft_cap(self._core, x, rows, width, cap)
        return x

    def experts(self, mixture: Mixture, gate_up: Matrix, down: Matrix) -> Experts:
        count = mixture.experts
        width = gate_up.inputs
        mlp = mixture.mlp_width
        gate_up.unstack(count, 2 * mlp), down.unstack(count, width)  # each raises unless the shapes agree
        if down.inputs != mlp or not 0 < mixture.chosen <= count:
            raise ValueError(f"the matrices don't make {mixture}")
        forms = FORMATS.index(gate_up.precision), FORMATS.index(down.precision)
        shape = (width, mlp, count, mixture.chosen, mixture.normalize)

        def experts(x: Tensor, logits: Tensor) -> Tensor:
            rows = x.shape[0]
            _expect(x, rows, width)
            _expect(logits, rows, count)
            out = torch.empty_like(x)
            self._c.experts(self._core, gate_up.blocks, down.blocks, x, logits, out, *forms, rows, *shape)
            return out

        return experts

    def route(self, mixture: Mixture, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows = logits.shape[0]
        count = mixture.experts
        chosen = mixture.chosen
        _expect(logits, rows, count)
        choices = torch.empty(rows, chosen, dtype=torch.int32)
        weights = logits.new_empty(rows, chosen)
        self._c.route(self._core, logits.clone(), choices, weights, rows, count, chosen, mixture.normalize)
        return choices, weights

    def mix(self, outputs: Tensor, weights: Tensor) -> Tensor:
        rows, chosen, width = outputs.shape
        _expect(outputs, rows, chosen, width)
        _expect(weights, rows, chosen)
        out = outputs.new_empty(rows, width)
        self._c.mix(self._core, outputs, weights, out, rows, chosen, width)
        return out

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Rope:
        rows = batch.rows
        width = heads.qkv_width
        pairs = min(len(rotary.frequencies), heads.dim // 2)
        frequencies = rotary.by_row(batch)
        positions = torch.tensor(batch.positions(), dtype=torch.int32)
        _expect(frequencies, rows, pairs)
        rotation = frequencies.new_empty(rows, 2 * pairs)
        self._c.rotation(positions, frequencies, rotation, rows, pairs, rotary.scale)

        def rope(qkv: Tensor) -> Tensor:
            _expect(qkv, rows, width)
            self._c.rope(self._core, qkv, rotation, rows, width, heads.queries + heads.kv, heads.dim, pairs)
            return qkv

        return rope

    def attention(self, heads: Heads, batch: Batch) -> Attend:
        """`batch` must have passed `Batch.check`."""
        table = []
        rows = 0
        listed = 0
        for span in batch.spans:
            table.append((rows, span.count, span.position, listed))  # a `Span` of core.h
            rows = rows + span.count
            listed = listed + len(span.pages)
        spans = torch.tensor(table, dtype=torch.int32)
        pages = torch.from_numpy(np.concatenate([span.pages for span in batch.spans], dtype=np.int32))
        width = heads.qkv_width
        shape = (len(table), heads.queries, heads.kv, heads.dim)

        def attend(qkv: Tensor, cache: Tensor) -> Tensor:
            _expect(qkv, rows, width)
            out = qkv.new_empty(rows, heads.queries * heads.dim)
            half = cache.dtype is torch.float16
            self._c.attend(
                self._core, qkv, cache, spans, pages, out, *shape, half, heads.window, heads.scale, heads.cap
            )
            return out

        return attend

    def quantize(self, precision: Precision, weights: Tensor) -> Tensor:
        """From whole blocks of f32."""
        panels, groups, size = blocks_shape(precision, *weights.shape)
        _expect(weights, panels * PANEL, groups * GROUP)
        out = torch.empty(panels, groups, size, dtype=torch.uint8)
        self._c.quantize(self._core, FORMATS.index(precision), weights, out, panels, groups)
        return out
