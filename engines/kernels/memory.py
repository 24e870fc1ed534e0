"""Host memory for weights and KV."""

import contextlib
import mmap
import sys


def prefer_huge_pages(region: mmap.mmap) -> None:
    """Decoding reads every byte once a token, and small pages slow that with TLB misses."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)


def untouched(size: int) -> mmap.mmap:
    """Zeros that take no memory until they are written."""
    region = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    prefer_huge_pages(region)
    return region
