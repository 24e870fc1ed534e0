"""The operations on the C core. Values are numpy arrays of f32, and C checks their sizes.

A small model's token is mostly the cost of these calls, so whatever is known when the weights load or the
batch begins is worked out then.
"""

import functools
import importlib
import itertools
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from engines.backends.core.delta_net import delta_net
from engines.backends.core.low_rank import pack_shares, pack_updates
from engines.backends.core.tables import load_tables
from engines.backends.delta_net import DeltaHeads, Recur
from engines.backends.low_rank import LowRank, RowShares, Term, Update, check_shares
from engines.backends.ops import (
    MAX_HEAD_DIM,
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
from engines.backends.sizes import CORE, padded_dim, q8_token_bytes
from engines.batch import PAGE_TOKENS, Batch
from engines.buffers import HiddenStates
from engines.errors import ModelError
from engines.formats.matrix import Matrix, blocks_shape
from engines.formats.memory import zeros
from engines.precision import FORMATS, Precision

Array = NDArray[Any]

F32 = np.dtype(np.float32)
SPAN = struct.Struct("4i")  # a `Span` of core.h
KV_TYPES = {4: 0, 2: 1, 1: 2}  # its `KvType`, by the bytes of a cache's item

try:
    _library: Any = importlib.import_module("engines.backends.core._kernels")
except ImportError:  # installed without a compiler
    _library = None


@functools.cache  # a virtual machine traps each `cpuid`
def instruction_sets(library: Any = _library) -> list[str]:
    """Lists those that this CPU runs, fastest first. There are none if the C core was not built."""
    if library is None:
        return []
    return list(itertools.takewhile(bool, map(library.instruction_set, itertools.count())))


def _stored(matrix: Matrix) -> tuple[int, memoryview]:
    """Returns the matrix's format and blocks as C takes them. The blocks are not copied."""
    return FORMATS.index(matrix.precision), matrix.blocks.numpy().data


def _router(mixture: Mixture, vectors: ExpertVectors) -> tuple[object, ...]:
    """Returns the arguments that make a `Router` of core.h."""
    shape = (mixture.experts, mixture.chosen, mixture.normalize, mixture.sigmoid)
    rows = (None if each is None else each[None] for each in (vectors.choice_bias, vectors.scales))
    return (*shape, mixture.groups, mixture.chosen_groups, *rows)


class CoreLinear(Protocol):
    def __call__(self, x: Array, add: Array | None = None, out: Array | None = None) -> Array:
        """Like `Linear`, but it can write into an array of the caller's."""


class CoreOps:
    backend = CORE

    def __init__(self, instruction_set: str, threads: int, library: Any = _library) -> None:
        self.instruction_set = instruction_set
        self._c = library
        self._core = library.open(instruction_set, threads)
        load_tables(library)

    def upload(self, hidden: HiddenStates, exact: bool) -> Array:
        values: Array
        if hidden.dtype == "f32":
            values = np.frombuffer(hidden.data, F32)
        elif hidden.dtype == "f16":
            values = np.frombuffer(hidden.data, np.float16).astype(F32)
        else:  # a bf16 is the upper half of an f32
            values = (np.frombuffer(hidden.data, np.uint16).astype(np.uint32) << 16).view(F32)
        return values.reshape(-1, hidden.width)

    def download(self, x: Array) -> HiddenStates:
        return HiddenStates("f32", x.shape[1], x.tobytes())

    def download_floats(self, x: Array) -> Floats:
        return x

    def evaluate(self, values: Sequence[Array]) -> None:
        """Nothing is ever pending."""

    def embedding(self, table: Matrix, scale: float, exact: bool) -> Callable[[Sequence[int]], Array]:
        form, blocks = _stored(table)

        def embed(tokens: Sequence[int]) -> Array:
            rows = len(tokens)
            out = np.empty((rows, table.inputs), F32)
            self._c.embed(form, rows, table.outputs, table.inputs, blocks, array("i", tokens), out)
            return out if scale == 1 else self.scale(out, scale)

        return embed

    def linear(self, matrix: Matrix) -> CoreLinear:
        kernel = self._c.linear
        core = self._core
        form, blocks = _stored(matrix)
        outputs = matrix.outputs
        inputs = matrix.inputs

        def linear(x: Array, add: Array | None = None, out: Array | None = None) -> Array:
            rows = len(x)
            if out is None:
                out = np.empty((rows, outputs), F32)
            kernel(core, form, rows, outputs, inputs, blocks, x, add, out)
            return out

        return linear

    def expert_linear(self, matrix: Matrix) -> Linear[Array]:
        return self.linear(matrix)

    def head_linear(self, matrix: Matrix, heads: int, outputs: int) -> Callable[[Array], Array]:
        form, blocks = _stored(matrix)
        inputs = matrix.inputs

        def linear(x: Array) -> Array:
            rows = len(x)
            by_head = np.ascontiguousarray(x.reshape(rows, heads, inputs).swapaxes(0, 1)).reshape(-1, inputs)
            out = np.empty((heads * rows, outputs), F32)
            self._c.stacked_linear(self._core, form, heads, rows, outputs, inputs, blocks, by_head, out)
            by_row = np.ascontiguousarray(out.reshape(heads, rows, outputs).swapaxes(0, 1))
            return by_row.reshape(rows, heads * outputs)

        return linear

    def constant(self, values: Floats) -> Array:
        return values[None]

    def columns(self, indices: NDArray[np.integer]) -> Callable[[Array], Array]:
        return lambda x: x.take(indices, axis=1)

    def bias(self, values: Floats) -> Callable[[Array], Array]:
        return lambda x: np.add(x, values, out=x)

    def rms_norm(self, weight: Floats, epsilon: float) -> Callable[[Array], Array]:
        kernel = self._c.rms_norm
        core = self._core
        width = len(weight)
        stored = np.ascontiguousarray(weight, F32).data

        def norm(x: Array) -> Array:
            rows = len(x)
            out = np.empty((rows, width), F32)
            kernel(core, rows, width, 1, width, epsilon, stored, x, out)
            return out

        return norm

    def head_norms(self, weights: Floats, epsilon: float) -> Callable[[Array], Array]:
        heads, dim = weights.shape
        stored = np.ascontiguousarray(weights, F32).data

        def norm(qkv: Array) -> Array:
            rows, width = qkv.shape
            self._c.rms_norm(self._core, rows, width, heads, dim, epsilon, stored, qkv, qkv)
            return qkv

        return norm

    def experts(
        self, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors = NO_VECTORS
    ) -> Callable[[Array, Array], Array]:
        width = gate_up.inputs
        # Each of these raises unless the shapes agree.
        gate_up.unstack(mixture.experts, 2 * mixture.mlp_width)
        down.unstack(mixture.experts, width)
        if down.inputs != mixture.mlp_width or not 0 < mixture.chosen <= mixture.experts:
            raise ValueError(f"the matrices don't make {mixture}")
        forms, stacks = zip(_stored(gate_up), _stored(down), strict=True)
        clamp = mixture.clamp or Clamp(limit=0, alpha=0)
        shape = (*forms, width, mixture.mlp_width, mixture.gelu, clamp.limit, clamp.alpha)
        weights = (*stacks, vectors.gate_up_bias, vectors.down_bias)
        kernel = functools.partial(self._c.experts, self._core, *_router(mixture, vectors), *shape, *weights)

        def experts(x: Array, logits: Array) -> Array:
            rows = len(x)
            out = np.empty((rows, width), F32)
            kernel(rows, x, logits, out)
            return out

        return experts

    def add(self, x: Array, y: Array) -> Array:
        total: Array = x + y
        return total

    def scale(self, x: Array, factor: float) -> Array:
        x *= np.float32(factor)
        return x

    def to_f32(self, x: Array) -> Array:
        return x

    def take_rows(self, x: Array, rows: Sequence[int]) -> Array:
        return x[np.asarray(rows, np.intp)]

    def concat_rows(self, values: Sequence[Array]) -> Array:
        return np.concatenate(values)

    def concat_columns(self, values: Sequence[Array]) -> Array:
        return np.concatenate(values, axis=1)

    def gate(self, gate_up: Array, gelu: bool) -> Array:
        rows, both = gate_up.shape
        width = both // 2
        out = np.empty((rows, width), F32)
        self._c.gate(self._core, rows, width, gelu, gate_up, out)
        return out

    def clamped_gate(self, gate_up: Array, clamp: Clamp) -> Array:
        """Takes the steps of `clamp_gates` in experts.c, for the same bits."""
        gate, up = np.split(gate_up, 2, axis=1)
        limit = np.float32(clamp.limit)
        alpha = np.float32(clamp.alpha)
        gate[:] = np.minimum(gate, limit) * alpha
        up[:] = (np.clip(up, -limit, limit) + np.float32(1)) / alpha
        return self.gate(gate_up, gelu=False)

    def sigmoid_gate(self, x: Array, gates: Array) -> Array:
        rows, width = x.shape
        self._c.sigmoid_gate(self._core, rows, width, gates.shape[1], x, gates)
        return x

    def soft_cap(self, x: Array, cap: float) -> Array:
        rows, width = x.shape
        self._c.soft_cap(self._core, rows, width, cap, x)
        return x

    def new_cache(self, heads: Heads, pages: int, exact: bool, q8: bool = False) -> Array:
        if heads.dim > MAX_HEAD_DIM:
            raise ModelError(
                f"head_dim {heads.dim} is over the C kernels' {MAX_HEAD_DIM}; try --kernels torch"
            )
        if q8:
            return zeros((pages, PAGE_TOKENS * q8_token_bytes(heads)), torch.int8).numpy()
        dtype = torch.float32 if exact else torch.float16
        return zeros((pages, heads.kv, heads.kv_vectors, PAGE_TOKENS * padded_dim(heads)), dtype).numpy()

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[Array], Array]:
        kernel = self._c.rope
        core = self._core
        rows = batch.rows
        width = heads.qkv_width
        rotated_heads = heads.rotated
        dim = heads.dim
        pairs = len(rotary.frequencies)
        rotation = np.empty((rows, 2 * pairs), F32)
        row = 0
        for span in batch.spans:
            own = rotation[row : row + span.count]
            self._c.rotation(
                span.position, span.count, pairs, rotary.scale, rotary.frequencies_for(span), own
            )
            row += span.count
        query_scales = rotary.query_scales(batch)

        def rope(qkv: Array) -> Array:
            kernel(core, rows, width, rotated_heads, dim, pairs, rotation, qkv)
            if query_scales is not None:
                qkv[:, : heads.queries * dim] *= query_scales
            return qkv

        return rope

    def attention(self, heads: Heads, batch: Batch) -> Attend[Array]:
        packed = []
        tables = []
        rows = 0
        listed = 0
        for span in batch.spans:
            packed.append(SPAN.pack(rows, span.count, span.position, listed))
            tables.append(np.ascontiguousarray(span.pages, np.int32).data)
            rows += span.count
            listed += len(span.pages)
        spans = b"".join(packed)
        pages = b"".join(tables)  # a copy, which can't change once C has checked it
        shape = (rows, len(packed), heads.queries, heads.kv, heads.dim, heads.window, heads.scale, heads.cap)
        kernel = functools.partial(
            self._c.attend, self._core, *shape, heads.keys_are_values, heads.borrows_kv
        )
        out_shape = (rows, heads.queries * heads.dim)

        def attend(qkv: Array, cache: Array, sinks: Array | None = None) -> Array:
            out = np.empty(out_shape, F32)
            kernel(KV_TYPES[cache.itemsize], sinks, spans, pages, cache, qkv, out)
            return out

        return attend

    def route(
        self, mixture: Mixture, logits: Array, vectors: ExpertVectors = NO_VECTORS
    ) -> tuple[NDArray[np.integer], Array]:
        rows = len(logits)
        choices = np.empty((rows, mixture.chosen), np.int32)
        weights = np.empty((rows, mixture.chosen), F32)
        self._c.route(self._core, *_router(mixture, vectors), rows, logits.copy(), choices, weights)
        return choices, weights

    def mix(self, outputs: Array, weights: Array) -> Array:
        rows, chosen = weights.shape
        width = outputs.shape[1]
        out = np.empty((rows, width), F32)
        self._c.mix(self._core, rows, chosen, width, outputs, weights, out)
        return out

    def new_cells(self, heads: DeltaHeads, count: int) -> Array:
        return zeros((count, heads.cell_floats), torch.float32).numpy()

    def delta_net(self, heads: DeltaHeads, batch: Batch) -> Recur[Array]:
        return delta_net(functools.partial(self._c.delta_net, self._core), heads, batch)

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank[Array]]:
        blocks = pack_updates(updates, exact)
        return [update.loaded_as(block) for update, block in zip(updates, blocks, strict=True)]

    def row_shares(self, shares: Mapping[int, float], total: int) -> RowShares[Array]:
        check_shares(shares, total)
        return RowShares(total, (pack_shares(shares),))

    def add_low_ranks(self, x: Array, y: Array, terms: Sequence[Term[Array]]) -> Array:
        rows, inputs = x.shape
        outputs = y.shape[1]
        blocks: list[Array] = []
        for update, shares in terms:
            if (shares.total, update.inputs, update.outputs) != (rows, inputs, outputs):
                raise ValueError(
                    f"an update doesn't fit {rows} rows of {inputs} inputs and {outputs} outputs"
                )
            blocks += update.arrays + shares.arrays
        self._c.low_rank(self._core, rows, outputs, inputs, x, y, *blocks)
        return y

    def quantize(self, precision: Precision, weights: Floats) -> NDArray[np.uint8]:
        """Quantizes a matrix of whole blocks."""
        outputs, inputs = weights.shape
        out = np.empty(blocks_shape(precision, outputs, inputs), np.uint8)
        self._c.quantize(self._core, FORMATS.index(precision), outputs, inputs, weights, out)
        return out
