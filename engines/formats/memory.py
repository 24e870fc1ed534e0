"""Host memory for weights and KV."""

import contextlib
import math
import mmap
import platform
import sys
import warnings

import torch
from torch import Tensor


def prefer_huge_pages(region: mmap.mmap) -> None:
    """Asks for huge pages. Decode reads every byte once a token, and small pages slow that with TLB misses."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)


def map_file(descriptor: int) -> mmap.mmap:
    """Maps a whole file that nobody will write to. It is copy-on-write where that is free, as torch prefers."""
    if not _charges_copies():
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    warnings.filterwarnings("ignore", "The given buffer is not writable", UserWarning, r"engines\.")
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def _charges_copies() -> bool:
    """Windows charges all of a copy-on-write mapping to the commit limit, written or not."""
    return platform.system() == "Windows"


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros that take no memory until they are written, and give all of it back when dropped."""
    access = mmap.ACCESS_WRITE if _charges_copies() else mmap.ACCESS_COPY
    region = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=access)
    prefer_huge_pages(region)
    return torch.frombuffer(region, dtype=dtype).view(shape)
