"""The operations that the native decoder is written over.

Activations are [rows, width] throughout, and are values of the backend's own. The decoder only passes them
from one operation to the next, so a backend may record the operations and compute nothing until a download.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from engines.backends.delta_net import DeltaHeads, Recur
from engines.backends.low_rank import LowRank, RowShares, Term, Update
from engines.batch import Batch, Span
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix

Floats = NDArray[np.float32]
V = TypeVar("V")  # a backend's type of value

# The C core's limits.
MAX_HEAD_DIM = 576
MAX_SIGMOID_EXPERTS = 1024


class Value:
    """Stands for any backend's values in the decoder's annotations, so that mypy allows no use of one."""


@dataclass(frozen=True)
class Heads:
    """Attention's shape. A `qkv` row is the query heads, then the key heads, then the value heads."""

    queries: int
    kv: int
    dim: int
    scale: float
    window: int = 0  # positions that a query sees, its own included; 0 for all
    cap: float = 0  # scores go through cap * tanh(score / cap); 0 for none
    keys_are_values: bool = False  # as in latent attention. Neither a row nor the cache then has values.
    borrows_kv: bool = False  # a row is only queries, and another layer writes the cache
    unread: int = 0  # nobody reads so many of each output's first dimensions, so a backend may leave them out

    @property
    def kv_vectors(self) -> int:
        """How many vectors the cache holds for each position and KV head."""
        return 1 if self.keys_are_values else 2

    @property
    def rotated(self) -> int:
        """How many of a row's first heads are queries or keys."""
        return self.queries if self.borrows_kv else self.queries + self.kv

    @property
    def qkv_width(self) -> int:
        stored = 0 if self.borrows_kv else self.kv_vectors * self.kv
        return (self.queries + stored) * self.dim


@dataclass(frozen=True)
class Rotary:
    """RoPE's frequencies, in radians a position, for each rotated pair of a head's dimensions."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    # LongRoPE: a sequence longer than `switch` uses these instead, at all of its positions.
    long_frequencies: tuple[float, ...] = ()
    switch: int = 0
    # Queries are multiplied by 1 + query_growth * ln(1 + position // growth_period).
    query_growth: float = 0
    growth_period: int = 1
    sections: tuple[int, ...] = ()  # multimodal RoPE: how many pairs each of its three axes has

    def query_scales(self, batch: Batch) -> Floats | None:
        """Returns [rows, 1], or None if all are 1."""
        if not self.query_growth or all(span.end <= self.growth_period for span in batch.spans):
            return None
        periods = (position // self.growth_period for position in batch.positions())
        return np.array([[1 + self.query_growth * math.log(1 + count)] for count in periods], np.float32)

    def frequencies_for(self, span: Span) -> Floats:
        if self.long_frequencies and max(span.length, span.end) > self.switch:
            return self._long
        return self._short

    @functools.cached_property
    def _short(self) -> Floats:
        return np.array(self.frequencies, np.float32)

    @functools.cached_property
    def _long(self) -> Floats:
        return np.array(self.long_frequencies, np.float32)


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Mixture:
    """The shape of a mixture of experts. Each row goes through the `chosen` that the router scores highest."""

    experts: int
    chosen: int
    mlp_width: int
    normalize: bool  # the chosen ones' weights sum to 1
    sigmoid: bool = False  # an expert's score is the sigmoid of its logit, not a softmax over all
    # With `sigmoid`, experts come only from the `chosen_groups` groups whose two best have the largest sum.
    groups: int = 1
    chosen_groups: int = 1
    gelu: bool = False  # in place of SiLU
    clamp: Clamp | None = None  # likewise


@dataclass(frozen=True, eq=False)
class ExpertVectors:
    """The small weights that some mixtures have beside their matrices."""

    choice_bias: Floats | None = (
        None  # [experts]; adds to a sigmoid's score for the choice, not for the weight
    )
    scales: Floats | None = None  # [experts]; multiplies the weights, after they are normalized
    gate_up_bias: Floats | None = None  # [experts, 2 * mlp_width]
    down_bias: Floats | None = None  # [experts, width]


NO_VECTORS = ExpertVectors()


class Attend(Protocol[V]):
    def __call__(self, qkv: V, cache: V, sinks: V | None = None, /) -> V:
        """Stores the batch's keys and values in a layer's cache, and gives [rows, queries * dim].

        `sinks` is a score for each query head that joins its softmax and has no value. A page number outside
        the cache is a ValueError.
        """


class Linear(Protocol[V]):
    def __call__(self, x: V, add: V | None = None, /) -> V:
        """Returns x @ weights.T + add."""


class Ops(Protocol[V]):
    """One device's operations. They are called only on that device's thread.

    An argument that is "used up" may be overwritten, so the caller must not use it again.
    `exact` is true at `:f32`, where activations and KV must stay in f32.
    """

    @property
    def backend(self) -> str:
        """The backend's name."""

    # Between the host and the device. A frame ends with a download, which also completes its writes to KV.

    def upload(self, hidden: HiddenStates, exact: bool) -> V:
        """Takes any dtype, since the stage before may have another backend."""

    def download(self, x: V) -> HiddenStates: ...

    def download_floats(self, x: V) -> Floats:
        """Returns an array that the caller may write to. `x` is used up."""

    def evaluate(self, values: Sequence[V]) -> None:
        """Waits until the values have been computed, and leaves them on the device."""

    # Operations with weights. Each loads them once, and returns the function that applies them.

    def embedding(self, table: Matrix, scale: float, exact: bool) -> Callable[[Sequence[int]], V]:
        """The function gives each token's row times `scale`, or raises ValueError if there is none."""

    def linear(self, matrix: Matrix) -> Linear[V]: ...

    def expert_linear(self, matrix: Matrix) -> Linear[V]:
        """Like `linear`, for an expert in a cache. Unless the backend reads in place, it makes a copy."""

    def head_linear(self, matrix: Matrix, heads: int, outputs: int) -> Callable[[V], V]:
        """The function multiplies each of a row's heads by its own matrix of the stack, of `outputs` rows."""

    def constant(self, values: Floats) -> V:
        """Loads a vector as one row of f32."""

    def columns(self, indices: NDArray[np.integer]) -> Callable[[V], V]:
        """The function gives those columns, in that order."""

    def bias(self, values: Floats) -> Callable[[V], V]:
        """The function adds the values to each row. Its argument is used up."""

    def rms_norm(self, weight: Floats, epsilon: float) -> Callable[[V], V]: ...

    def head_norms(self, weights: Floats, epsilon: float) -> Callable[[V], V]:
        """The function norms a row's first heads, one for each row of `weights`. Its argument is used up."""

    def experts(
        self, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors = NO_VECTORS
    ) -> Callable[[V, V], V]:
        """Each matrix is a stack of all the experts'.

        The function takes x and the router's logits, which are used up. It computes only the chosen experts,
        and gives the weighted sum of their outputs.
        """

    # Operations on values alone.

    def add(self, x: V, y: V) -> V: ...

    def scale(self, x: V, factor: float) -> V:
        """`x` is used up."""

    def to_f32(self, x: V) -> V:
        """The result may be `x` itself."""

    def take_rows(self, x: V, rows: Sequence[int]) -> V: ...

    def concat_rows(self, values: Sequence[V]) -> V: ...

    def concat_columns(self, values: Sequence[V]) -> V: ...

    def gate(self, gate_up: V, gelu: bool) -> V:
        """Returns activation(gate) * up, with tanh's GELU or else SiLU."""

    def clamped_gate(self, gate_up: V, clamp: Clamp) -> V:
        """`gate_up` is used up."""

    def sigmoid_gate(self, x: V, gates: V) -> V:
        """Returns x * sigmoid(gates), with a gate for each value or one for each row. `x` is used up."""

    def soft_cap(self, x: V, cap: float) -> V:
        """Returns cap * tanh(x / cap). `x` is used up."""

    # Attention. `rope` and `attention` are prepared once for a batch, and then called by every layer.

    def new_cache(self, heads: Heads, pages: int, exact: bool, q8: bool = False) -> V:
        """Allocates one layer's KV pages, in a layout of the backend's own. `q8` overrides `exact`."""

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[V], V]:
        """The function rotates the queries and keys of `qkv`, which is used up, and scales the queries."""

    def attention(self, heads: Heads, batch: Batch) -> Attend[V]: ...

    # The gated delta net, which is prepared for a batch in the same way.

    def new_cells(self, heads: DeltaHeads, count: int) -> V:
        """Allocates one layer's recurrent states, as f32 in a layout of the backend's own."""

    def delta_net(self, heads: DeltaHeads, batch: Batch) -> Recur[V]: ...

    # The first and last steps of `experts`, with the same bits, for a caller that runs one expert at a time.

    def route(
        self, mixture: Mixture, logits: V, vectors: ExpertVectors = NO_VECTORS
    ) -> tuple[NDArray[np.integer], V]:
        """Downloads each row's experts, and returns them with their weights. Both are [rows, chosen]."""

    def mix(self, outputs: V, weights: V) -> V:
        """Returns each row's weighted sum of the experts' outputs, which are [rows * chosen, width]."""

    # LoRA.

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank[V]]:
        """Loads all of one adapter's updates in a shard, which are dropped together."""

    def row_shares(self, shares: Mapping[int, float], total: int) -> RowShares[V]:
        """Uploads one adapter's share in some of a batch's `total` rows."""

    def add_low_ranks(self, x: V, y: V, terms: Sequence[Term[V]]) -> V:
        """Returns y[row] + share * update @ x[row], for each term in turn. `y` is used up."""
