"""The operations for GPUs: plain torch, with a faster one wherever that passes its check.

torch's low-bit kernels are private and differ by device, so none is trusted until it has given
the plain operation's result on this device, for the shape at hand.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engines.backends.errors import is_out_of_memory
from engines.backends.ops import Attend, Heads, Linear
from engines.backends.torch.batched_attention import batched_attention
from engines.backends.torch.kv_rows import to_stored
from engines.backends.torch.ops import TorchOps
from engines.backends.torch.packed_linear import PackedLinear
from engines.batch import PAGE_TOKENS, Batch, Span, pages_for
from engines.formats.matrix import Matrix

log = logging.getLogger(__name__)

TOLERANCE = 0.03  # of the result's norm. bf16 rounding gives a tenth of that, and a wrong layout over 1.
LONG_POSITION = 1030  # MPS has another attention kernel from 1,024 positions on


def _working_dtype(device: torch.device) -> torch.dtype:
    """Chooses bf16 where the device has it. f16 would overflow in some models' residuals."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            supported = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        supported = device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if supported else torch.float32


class DeviceOps(TorchOps):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, _working_dtype(device))
        self._passed: dict[Hashable, bool] = {}
        self._plain_attention: set[Heads] = set()

    def linear(self, matrix: Matrix) -> Linear[Tensor]:
        if not matrix.precision.quantized:
            return super().linear(matrix)
        shape = (matrix.outputs, matrix.inputs)
        loaded = functools.cache(lambda: PackedLinear(matrix, self.device, self._dtype))

        def packed() -> tuple[Tensor, Tensor]:
            x = self._sample(6, matrix.inputs, self._dtype)
            plain = TorchOps(torch.device("cpu")).linear(matrix)
            return torch.cat([loaded().packed(x[:1]), loaded().packed(x[1:])]), plain(x.float().cpu())

        def dense() -> tuple[Tensor, Tensor]:
            x = self._sample(6, matrix.inputs, self._dtype)
            return loaded().dense(x), loaded().packed(x)

        if not self._passes(f"packed {matrix.precision} matmul", shape, packed):
            return super().linear(matrix)
        loaded().unpacks = self._passes(f"dense {matrix.precision} matmul for prompts", shape, dense)
        return loaded()

    def new_cache(self, heads: Heads, pages: int, exact: bool, q8: bool = False) -> Tensor:
        results = functools.partial(self._attention_results, heads, exact, q8)
        if not self._passes("batched attention", (heads, exact, q8), results):
            self._plain_attention.add(heads)
        return super().new_cache(heads, pages, exact, q8)

    def attention(self, heads: Heads, batch: Batch) -> Attend[Tensor]:
        if replace(heads, borrows_kv=False) not in self._plain_attention:
            return batched_attention(heads, batch, self.device)
        return super().attention(heads, batch)

    def _passes(self, what: str, shape: Hashable, results: Callable[[], tuple[Tensor, Tensor]]) -> bool:
        """Says whether the fast result is the plain one. Each shape is tried once."""
        if (what, shape) not in self._passed:
            try:
                fast, plain = (result.float().cpu() for result in results())
                fault = "" if (fast - plain).norm() <= TOLERANCE * plain.norm() else "its result is wrong"
            except (RuntimeError, AttributeError, TypeError) as error:  # this torch lacks it, or refuses it
                if is_out_of_memory(error):
                    raise
                fault = str(error).partition("\n")[0] or type(error).__name__
                self._drop_pending_error()
            if fault:
                log.warning("Using a slower operation than the %s on %s: %s", what, self.device, fault)
            self._passed[what, shape] = not fault
        return self._passed[what, shape]

    def _drop_pending_error(self) -> None:
        """CUDA keeps a failed launch's error for the next operation that asks, which would be an innocent one."""
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.device).item()

    def _sample(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)).to(self.device, dtype)

    def _attention_results(self, heads: Heads, exact: bool, q8: bool) -> tuple[Tensor, Tensor]:
        """Runs two short sequences, and then one that is long. Each batch's results are scaled to count alike."""
        first = np.array([2, 0], dtype=np.int32)
        second = np.array([1], dtype=np.int32)
        long = np.arange(pages_for(LONG_POSITION + 1), dtype=np.int32)
        batches = [
            Batch((Span(0, 0, 19, first, 0), Span(1, 0, 5, second, 0))),
            Batch((Span(0, 19, 1, first, 1), Span(1, 5, 1, second, 1))),
            Batch((Span(0, LONG_POSITION - 5, 5, long, 0),)),
            Batch((Span(0, LONG_POSITION, 1, long, 1),)),
        ]
        dtype = self.activation_dtype(exact)
        cache = super().new_cache(heads, len(long), exact, q8)
        earlier = self._sample(len(long) * PAGE_TOKENS * heads.kv_vectors * heads.kv, heads.dim, dtype)
        cache.copy_(to_stored(earlier, cache.dtype).view(cache.shape))
        plain_cache = cache.clone()
        fast = []
        plain = []
        for batch in batches:
            qkv = self._sample(batch.rows, heads.qkv_width, dtype)
            expected = super().attention(heads, batch)(qkv, plain_cache).float()
            fast.append(batched_attention(heads, batch, self.device)(qkv, cache) / expected.norm())
            plain.append(expected / expected.norm())
        return torch.cat(fast), torch.cat(plain)
