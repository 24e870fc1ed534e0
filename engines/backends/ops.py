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

from engines.backends.low_rank import LowRank, RowShares, Term, Update
from engines.batch import Batch, Span
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix

Floats = NDArray[np.float32]
V = TypeVar("V")  # a backend's type of value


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

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.dim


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
class Mixture:
    """The shape of a mixture of experts. Each row goes through the `chosen` that the router scores highest."""

    experts: int
    chosen: int
    mlp_width: int
    normalize: bool  # the chosen ones' weights sum to 1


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

    def bias(self, values: Floats) -> Callable[[V], V]:
        """The function adds the values to each row. Its argument is used up."""

    def rms_norm(self, weight: Floats, epsilon: float) -> Callable[[V], V]: ...

    def head_norms(self, weights: Floats, epsilon: float) -> Callable[[V], V]:
        """The function norms a row's first heads, one for each row of `weights`. Its argument is used up."""

    def experts(self, mixture: Mixture, gate_up: Matrix, down: Matrix) -> Callable[[V, V], V]:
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

    def soft_cap(self, x: V, cap: float) -> V:
        """Returns cap * tanh(x / cap). `x` is used up."""

    # Attention. `rope` and `attention` are prepared once for a batch, and then called by every layer.

    def new_cache(self, heads: Heads, pages: int, exact: bool) -> V:
        """Allocates one layer's KV pages, in a layout of the backend's own."""

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[V], V]:
        """The function rotates the queries and keys of `qkv`, which is used up, and scales the queries."""

    def attention(self, heads: Heads, batch: Batch) -> Callable[[V, V], V]:
        """The function takes `qkv` and a layer's cache, and gives [rows, queries * dim].

        It stores the batch's keys and values first. A page number outside the cache is a ValueError.
        """

    # The first and last steps of `experts`, with the same bits, for a caller that runs one expert at a time.

    def route(self, mixture: Mixture, logits: V) -> tuple[NDArray[np.integer], V]:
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
