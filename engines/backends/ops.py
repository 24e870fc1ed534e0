"""The operations that the decoder is written over. Activations are [rows, width] throughout."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engines.backends.low_rank import LowRank, Term, Update
from engines.batch import Batch
from engines.formats.matrix import Matrix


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
    """RoPE: radians a position, for each rotated pair of a head's dimensions."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    # LongRoPE: a sequence longer than `switch` uses these instead, at all of its positions.
    long_frequencies: tuple[float, ...] = ()
    switch: int = 0

    @functools.cached_property
    def _table(self) -> Tensor:
        return torch.tensor(
            [self.frequencies, self.long_frequencies or self.frequencies], dtype=torch.float32
        )

    def by_row(self, batch: Batch) -> Tensor:
        """[rows, pairs]"""
        long = [int(max(s.length, s.end) > self.switch) for s in batch.spans for _ in range(s.count)]
        return self._table.index_select(0, torch.tensor(long))


@dataclass(frozen=True)
class Mixture:
    """Each row goes through the `chosen` experts that the router's softmax likes best."""

    experts: int
    chosen: int
    mlp_width: int
    normalize: bool  # the chosen ones' weights sum to 1


class Linear(Protocol):
    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """x @ weights.T + add"""


# qkv -> qkv with queries and keys rotated. The argument is used up.
Rope = Callable[[Tensor], Tensor]
# (qkv, one layer's cache) -> [rows, queries * dim]. It stores the batch's keys and values first.
Attend = Callable[[Tensor, Tensor], Tensor]
# (x, the router's logits) -> the weighted sum of the chosen experts' outputs. The logits are used up.
Experts = Callable[[Tensor, Tensor], Tensor]


class Ops(Protocol):
    """One device's operations, for one thread at a time."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def backend(self) -> str: ...

    def activation_dtype(self, exact: bool) -> torch.dtype:
        """`exact` is true at `:f32`."""

    def new_cache(self, heads: Heads, pages: int, exact: bool) -> Tensor:
        """One layer's KV pages. Their layout is this implementation's own."""

    def linear(self, matrix: Matrix) -> Linear: ...

    def low_ranks(self, updates: Sequence[Update], exact: bool) -> list[LowRank]:
        """All of one adapter's in a shard, which are dropped together. Any thread may call this."""

    def add_low_ranks(self, x: Tensor, y: Tensor, terms: Sequence[Term]) -> None:
        """y[row] += share * update @ x[row], in place, for each of one or more terms in turn."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        """Norms each row's first heads, one for each row of `weights`. `qkv` is used up."""

    def gate(self, gate_up: Tensor, gelu: bool) -> Tensor:
        """activation(gate) * up, with tanh's GELU or else SiLU."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). `x` is used up."""

    def experts(self, mixture: Mixture, gate_up: Matrix, down: Matrix) -> Experts:
        """Each matrix is a stack of all the experts'. Only the chosen ones are computed."""

    def route(self, mixture: Mixture, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their f32 weights, both [rows, chosen]. `logits` is left as it is."""

    def mix(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """The weighted sums of [rows, chosen, width]. With `route`, it gives the bits of `experts`."""

    def rope(self, heads: Heads, rotary: Rotary, batch: Batch) -> Rope:
        """Prepared once for a batch, and then called by every layer. So is `attention`."""

    def attention(self, heads: Heads, batch: Batch) -> Attend: ...
