"""Host memory for weights and KV."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor


def prefer_huge_pages(region: mmap.mmap) -> None:
    """Asks for huge pages. Decode reads every byte once a token, and small pages slow that with TLB misses."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros that take no memory until they are written, and give all of it back when dropped."""
    region = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    prefer_huge_pages(region)
    return torch.frombuffer(region, dtype=dtype).view(shape)
