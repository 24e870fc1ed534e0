"""The operations on MLX. They only add to a graph, which a frame's download evaluates."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engines.backends.delta_net import DeltaHeads
from engines.backends.interface import Backend
from engines.backends.low_rank import LowRank, RowShares, Term, Update
from engines.backends.mlx import experts, low_rank
from engines.backends.mlx.arithmetic import Arithmetic
from engines.backends.mlx.attention import PagedAttention
from engines.backends.mlx.cells import Cells
from engines.backends.mlx.delta_net import DeltaNet
from engines.backends.mlx.frame import Frame
from engines.backends.mlx.kv_cache import KvCache
from engines.backends.mlx.matrices import LoadedMatrix
from engines.backends.mlx.rope import prepare_rope
from engines.backends.mlx.selection import selection
from engines.backends.ops import NO_VECTORS, Clamp, ExpertVectors, Floats, Heads, Mixture, Rotary
from engines.backends.sizes import MLX
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix

Step = Callable[[mx.array], mx.array]


class MlxOps:
    """Every activation is f32. MLX gives each thread a stream of its own, and a graph can't move to another."""

    backend = MLX

    def __init__(self, arithmetic: Arithmetic, host: Callable[[], Backend]) -> None:
        self._host = host
        self._arithmetic = arithmetic
        self._elementwise = arithmetic.elementwise
        self.frame = Frame()
        self._evaluated: list[weakref.ref[mx.array]] = []  # by the latest evaluation
        mx.set_default_device(arithmetic.device)

    def upload(self, hidden: HiddenStates, exact: bool) -> mx.array:
        values: NDArray[np.floating]
        if hidden.dtype == "bf16":  # which is the upper half of an f32
            values = (np.frombuffer(hidden.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(hidden.data, np.float32 if hidden.dtype == "f32" else np.float16)
        return self._frame_input(values.astype(np.float32, copy=False).reshape(hidden.rows, hidden.width))

    def download(self, x: mx.array) -> HiddenStates:
        self.evaluate([x])
        return HiddenStates("f32", x.shape[1], np.array(x, copy=False).tobytes() if x.size else b"")

    def download_floats(self, x: mx.array) -> Floats:
        self.evaluate([x])
        return np.array(x, order="C")

    def evaluate(self, values: Sequence[mx.array]) -> None:
        self.frame.preparation.close()  # a frame in whose middle the host waits is not one graph
        done = [id(weak()) for weak in self._evaluated]
        if not self.frame.written and all(id(value) in done for value in values):
            return
        try:
            mx.eval(*values, self.frame.written)
        finally:
            self.frame.forget_writes()
        self._evaluated = [weakref.ref(value) for value in values]

    def embedding(self, table: Matrix, scale: float, exact: bool) -> Callable[[Sequence[int]], mx.array]:
        """The table stays in its mapped file, and the host looks the rows up."""
        host = self._host().ops
        embed = host.embedding(table, scale, exact=True)
        return lambda tokens: self._frame_input(host.download_floats(embed(tokens)))

    def linear(self, matrix: Matrix) -> LoadedMatrix:
        return LoadedMatrix(matrix, self._arithmetic)

    def expert_linear(self, matrix: Matrix) -> LoadedMatrix:
        return LoadedMatrix(matrix, self._arithmetic)

    def head_linear(self, matrix: Matrix, heads: int, outputs: int) -> Step:
        stack = LoadedMatrix(matrix, self._arithmetic, heads, outputs)

        def linear(x: mx.array) -> mx.array:
            by_head = mx.unflatten(x, 1, (heads, -1)).swapaxes(0, 1)
            return stack(by_head).swapaxes(0, 1).flatten(1)

        return linear

    def constant(self, values: Floats) -> mx.array:
        return mx.array(values[None])

    def columns(self, indices: NDArray[np.integer]) -> Step:
        chosen = selection(indices)
        return lambda x: x[:, chosen]

    def bias(self, values: Floats) -> Step:
        loaded = mx.array(values)
        return lambda x: x + loaded

    def rms_norm(self, weight: Floats, epsilon: float) -> Step:
        loaded = mx.array(weight)
        return lambda x: mx.fast.rms_norm(x, loaded, epsilon)

    def head_norms(self, weights: Floats, epsilon: float) -> Step:
        loaded = mx.array(weights)

        def norm(qkv: mx.array) -> mx.array:
            by_head = mx.unflatten(qkv[:, : loaded.size], 1, loaded.shape)
            normed = (mx.fast.rms_norm(by_head, None, epsilon) * loaded).flatten(1)
            if loaded.size == qkv.shape[1]:
                return normed
            return mx.concatenate([normed, qkv[:, loaded.size :]], axis=1)

        return norm

    def experts(
        self, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors = NO_VECTORS
    ) -> Callable[[mx.array, mx.array], mx.array]:
        return experts.Experts(self._arithmetic, mixture, gate_up, down, vectors)

    def add(self, x: mx.array, y: mx.array) -> mx.array:
        return x + y

    def scale(self, x: mx.array, factor: float) -> mx.array:
        return x * float(factor)

    def to_f32(self, x: mx.array) -> mx.array:
        return x

    def take_rows(self, x: mx.array, rows: Sequence[int]) -> mx.array:
        self.frame.preparation.note(*rows)
        return x[selection(rows)]

    def concat_rows(self, values: Sequence[mx.array]) -> mx.array:
        return mx.concatenate([*values])

    def concat_columns(self, values: Sequence[mx.array]) -> mx.array:
        return mx.concatenate([*values], axis=1)

    def gate(self, gate_up: mx.array, gelu: bool) -> mx.array:
        gate, up = mx.split(gate_up, 2, axis=1)
        return self._elementwise.gelu_gate(gate, up) if gelu else self._elementwise.silu_gate(gate, up)

    def clamped_gate(self, gate_up: mx.array, clamp: Clamp) -> mx.array:
        gate, up = mx.split(gate_up, 2, axis=1)
        return self._elementwise.clamped_gate(gate, up, clamp.limit, clamp.alpha)

    def sigmoid_gate(self, x: mx.array, gates: mx.array) -> mx.array:
        return self._elementwise.sigmoid_gate(x, gates)

    def soft_cap(self, x: mx.array, cap: float) -> mx.array:
        return self._elementwise.soft_cap(x, cap)

    def new_cache(self, heads: Heads, pages: int, exact: bool, q8: bool = False) -> KvCache:
        dtype = mx.float32 if exact else mx.float16
        return KvCache(heads, pages, mx.int8 if q8 else dtype, self._elementwise)

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Step:
        return prepare_rope(heads, rotary, batch, self._elementwise, self.frame)

    def attention(self, heads: Heads, batch: Batch) -> PagedAttention:
        return PagedAttention(heads, batch, self._arithmetic, self.frame)

    def new_cells(self, heads: DeltaHeads, count: int) -> Cells:
        return Cells(heads, count)

    def delta_net(self, heads: DeltaHeads, batch: Batch) -> DeltaNet:
        return DeltaNet(heads, batch, self._elementwise, self.frame)

    def route(
        self, mixture: Mixture, logits: mx.array, vectors: ExpertVectors = NO_VECTORS
    ) -> tuple[NDArray[np.integer], mx.array]:
        self.frame.preparation.close()
        choices, weights = experts.Router(mixture, vectors)(logits)
        return np.array(choices).astype(np.int64), weights

    def mix(self, outputs: mx.array, weights: mx.array) -> mx.array:
        return experts.mix(outputs, weights)

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank[mx.array]]:
        return low_rank.load_updates(updates, exact)

    def row_shares(self, shares: Mapping[int, float], total: int) -> RowShares[mx.array]:
        return low_rank.load_shares(shares, total, self.frame)

    def add_low_ranks(self, x: mx.array, y: mx.array, terms: Sequence[Term[mx.array]]) -> mx.array:
        return low_rank.add_updates(x, y, terms, self._arithmetic.half)

    def _frame_input(self, values: Floats) -> mx.array:
        """Makes this device the default again, in case the thread's last frame ran on MLX's other one."""
        mx.set_default_device(self._arithmetic.device)
        self.frame.preparation.note(values.shape)
        return mx.array(values)
