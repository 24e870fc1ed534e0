"""The operations on ggml. Each only adds a step to the tape."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engines.backends.delta_net import DeltaHeads, Recur
from engines.backends.ggml import attention, delta_net, experts, kv, low_rank, rope, steps
from engines.backends.ggml.device import Allocation, GgmlDevice, TensorType
from engines.backends.ggml.library import I32
from engines.backends.ggml.programs import Emitter
from engines.backends.ggml.tape import GgmlValue, Tape, bound, resident_value
from engines.backends.ggml.weights import load_floats, load_matrix, load_stack
from engines.backends.interface import Backend
from engines.backends.low_rank import LowRank, RowShares, Term, Update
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
from engines.backends.sizes import GGML
from engines.backends.tensors import to_tensor
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix

_GATES = {gelu: bound(steps.gate, gelu, None) for gelu in (False, True)}


class GgmlOps:
    """Activations are f32 at every precision."""

    backend = GGML

    def __init__(self, device: GgmlDevice, tape: Tape, host: Callable[[], Backend]) -> None:
        self._host = host
        self._device = device
        self._tape = tape
        self._record = tape.record

    def upload(self, hidden: HiddenStates, exact: bool) -> GgmlValue:
        if hidden.dtype == "f32":
            return self._tape.input(np.frombuffer(hidden.data, np.float32).reshape(-1, hidden.width))
        return self._tape.input(to_tensor(hidden).float().numpy())

    def download(self, x: GgmlValue) -> HiddenStates:
        array = self._tape.fetch(x)
        return HiddenStates("f32", array.shape[1], array.tobytes())

    def download_floats(self, x: GgmlValue) -> Floats:
        return np.require(self._tape.fetch(x), requirements=["C", "W"])

    def evaluate(self, values: Sequence[GgmlValue]) -> None:
        self._tape.run()

    def embedding(self, table: Matrix, scale: float, exact: bool) -> Callable[[Sequence[int]], GgmlValue]:
        """The table stays in its mapped file, and the host looks the rows up."""
        host = self._host().ops
        embed = host.embedding(table, scale, exact=True)
        return lambda tokens: self._tape.input(host.download_floats(embed(tokens)))

    def linear(self, matrix: Matrix) -> Linear[GgmlValue]:
        loaded = load_matrix(self._ready_device(), matrix)
        record = self._record
        emitter = steps.linear

        def linear(x: GgmlValue, add: GgmlValue | None = None) -> GgmlValue:
            return record(x.rows, (emitter, loaded.resident, x.ref, add and add.ref))

        return linear

    def expert_linear(self, matrix: Matrix) -> Linear[GgmlValue]:
        self._tape.run()  # so that the experts which the cache has dropped are freed first
        return self.linear(matrix)

    def head_linear(self, matrix: Matrix, heads: int, outputs: int) -> Callable[[GgmlValue], GgmlValue]:
        loaded = load_stack(self._ready_device(), matrix, heads, outputs, routed=False)
        return self._applying(bound(steps.head_linear, matrix.inputs), loaded)

    def constant(self, values: Floats) -> GgmlValue:
        return resident_value(load_floats(self._device, values))

    def columns(self, indices: NDArray[np.integer]) -> Callable[[GgmlValue], GgmlValue]:
        starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
        if len(starts) == 1:
            emitter = bound(steps.column_run, int(indices[0]), int(indices[-1]) + 1)
            return lambda x: self._record(x.rows, (emitter, x.ref))
        size = int(np.gcd.reduce([*starts, *indices[starts], len(indices)]))
        blocks = (indices[::size] // size).astype(np.int32)
        loaded = self._device.load([(TensorType(I32, blocks.shape), blocks)])
        return self._applying(bound(steps.column_blocks, size, int(indices.max()) + 1), loaded)

    def bias(self, values: Floats) -> Callable[[GgmlValue], GgmlValue]:
        loaded = self.constant(values)
        return lambda x: self.add(x, loaded)

    def rms_norm(self, weight: Floats, epsilon: float) -> Callable[[GgmlValue], GgmlValue]:
        return self._applying(bound(steps.rms_norm, epsilon), load_floats(self._device, weight))

    def head_norms(self, weights: Floats, epsilon: float) -> Callable[[GgmlValue], GgmlValue]:
        return self._applying(bound(steps.head_norms, epsilon), load_floats(self._device, weights))

    def experts(
        self, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors = NO_VECTORS
    ) -> Callable[[GgmlValue, GgmlValue], GgmlValue]:
        return experts.experts(self._ready_device(), self._tape, mixture, gate_up, down, vectors)

    def add(self, x: GgmlValue, y: GgmlValue) -> GgmlValue:
        return self._record(x.rows, (steps.add, x.ref, y.ref))

    def scale(self, x: GgmlValue, factor: float) -> GgmlValue:
        return self._record(x.rows, (bound(steps.scale, factor), x.ref))

    def to_f32(self, x: GgmlValue) -> GgmlValue:
        return x

    def take_rows(self, x: GgmlValue, rows: Sequence[int]) -> GgmlValue:
        if rows and (min(rows) < 0 or max(rows) >= x.rows):
            raise ValueError(f"expected some of {x.rows} rows, not {min(rows)} to {max(rows)}")
        indices = self._tape.input(np.array(rows, np.int32))
        return self._record(len(rows), (steps.take_rows, x.ref, indices.ref))

    def concat_rows(self, values: Sequence[GgmlValue]) -> GgmlValue:
        rows = sum(value.rows for value in values)
        return self._record(rows, (steps.concat_rows, *[value.ref for value in values]))

    def concat_columns(self, values: Sequence[GgmlValue]) -> GgmlValue:
        return self._record(values[0].rows, (steps.concat_columns, *[value.ref for value in values]))

    def gate(self, gate_up: GgmlValue, gelu: bool) -> GgmlValue:
        return self._record(gate_up.rows, (_GATES[gelu], gate_up.ref))

    def clamped_gate(self, gate_up: GgmlValue, clamp: Clamp) -> GgmlValue:
        return self._record(gate_up.rows, (bound(steps.gate, False, clamp), gate_up.ref))

    def sigmoid_gate(self, x: GgmlValue, gates: GgmlValue) -> GgmlValue:
        return self._record(x.rows, (steps.sigmoid_gate, x.ref, gates.ref))

    def soft_cap(self, x: GgmlValue, cap: float) -> GgmlValue:
        return self._record(x.rows, (bound(steps.soft_cap, cap), x.ref))

    def new_cache(self, heads: Heads, pages: int, exact: bool, q8: bool = False) -> GgmlValue:
        return kv.new_cache(self._ready_device(), heads, pages, exact, q8)

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[GgmlValue], GgmlValue]:
        return rope.rope(self._tape, heads, rotary, batch)

    def attention(self, heads: Heads, batch: Batch) -> Attend[GgmlValue]:
        return attention.attention(self._tape, heads, batch)

    def new_cells(self, heads: DeltaHeads, count: int) -> GgmlValue:
        return delta_net.new_cells(self._ready_device(), heads, count)

    def delta_net(self, heads: DeltaHeads, batch: Batch) -> Recur[GgmlValue]:
        return delta_net.delta_net(self._tape, heads, batch)

    def route(
        self, mixture: Mixture, logits: GgmlValue, vectors: ExpertVectors = NO_VECTORS
    ) -> tuple[NDArray[np.integer], GgmlValue]:
        return experts.route(self._tape, mixture, logits, vectors)

    def mix(self, outputs: GgmlValue, weights: GgmlValue) -> GgmlValue:
        return self._record(weights.rows, (experts.emit_mix, outputs.ref, weights.ref))

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank[GgmlValue]]:
        return low_rank.low_ranks(self._ready_device(), updates, exact)

    def row_shares(self, shares: Mapping[int, float], total: int) -> RowShares[GgmlValue]:
        return low_rank.row_shares(self._tape, shares, total)

    def add_low_ranks(self, x: GgmlValue, y: GgmlValue, terms: Sequence[Term[GgmlValue]]) -> GgmlValue:
        return low_rank.add_low_ranks(self._tape, x, y, terms)

    def _applying(self, emitter: Emitter, loaded: Allocation) -> Callable[[GgmlValue], GgmlValue]:
        record = self._record
        return lambda x: record(x.rows, (emitter, loaded.resident, x.ref))

    def _ready_device(self) -> GgmlDevice:
        """Frees what it can before a large allocation."""
        if self._tape.is_empty:
            self._device.free_dropped()
        return self._device
