"""The operations that the decoder is written over. Activations are [rows, width] throughout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engines.batch import Batch
from engines.kernels.matrix import Matrix


@dataclass(frozen=True)
class Heads:
    """Attention's shape. A `qkv` row is the query heads, then the key heads, then the value heads."""

    queries: int
    kv: int
    dim: int
    scale: float

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.dim


class Linear(Protocol):
    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """x @ weights.T + add"""


# qkv -> qkv with queries and keys rotated. The argument is used up.
Rope = Callable[[Tensor], Tensor]
# (qkv, one layer's cache) -> [rows, queries * dim]. It stores the batch's keys and values first.
Attend = Callable[[Tensor, Tensor], Tensor]


class Ops(Protocol):
    """One device's operations, for one thread at a time."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def on_core(self) -> bool: ...

    def activation_dtype(self, exact: bool) -> torch.dtype:
        """`exact` is true at `:f32`."""

    def new_cache(self, heads: Heads, pages: int, exact: bool) -> Tensor:
        """One layer's KV pages. Their layout is this implementation's own."""

    def linear(self, matrix: Matrix) -> Linear: ...

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def swiglu(self, gate_up: Tensor) -> Tensor: ...

    def rope(self, heads: Heads, frequencies: Tensor, batch: Batch) -> Rope:
        """Prepared once for a batch, and then called by every layer. So is `attention`."""

    def attention(self, heads: Heads, batch: Batch) -> Attend: ...
