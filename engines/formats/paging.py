"""Decides which pages of a mapped file are in this process's memory.

It goes through ctypes because `mmap.madvise` keeps the GIL, which a read from disk must not.
Every address here must lie in a file's mapping: dropping any other page would lose its contents.
"""

import ctypes
import errno
import mmap
import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

PAGE = mmap.PAGESIZE
LINUX = sys.platform == "linux"
POPULATE_READ = 22  # since Linux 5.14. Python has no name for it.

_system: Any
if sys.platform == "win32":
    _system = ctypes.WinDLL("kernel32")
    _system.VirtualUnlock.argtypes = ctypes.c_void_p, ctypes.c_size_t
else:
    _system = ctypes.CDLL(None, use_errno=True)
    _system.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _system.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p

_ADVICE = {name.removeprefix("MADV_"): value for name, value in vars(mmap).items() if "MADV_" in name}
if LINUX:
    _ADVICE["POPULATE_READ"] = POPULATE_READ


def _advise(first: int, stop: int, advice: str) -> int:
    """Advises the system about those page numbers, and returns the error's number or 0."""
    if advice not in _ADVICE:
        return errno.EINVAL
    failed = first < stop and _system.madvise(first * PAGE, (stop - first) * PAGE, _ADVICE[advice])
    return ctypes.get_errno() if failed else 0


def _drop(first: int, stop: int) -> None:
    if sys.platform == "win32":  # unlocking pages that aren't locked takes them out of the working set
        _system.VirtualUnlock(first * PAGE, max(0, stop - first) * PAGE)
    else:
        _advise(first, stop, "DONTNEED")


def _pages(data: Tensor) -> tuple[int, int]:
    return data.data_ptr() // PAGE, -(-(data.data_ptr() + data.nbytes) // PAGE)


def drop(data: Tensor) -> None:
    """Takes its pages out of memory. They come back from the file if they are read."""
    _drop(*_pages(data))


@dataclass(frozen=True, slots=True)
class Extent:
    """The pages under one matrix. Only the first and the last may be a neighbour's too."""

    data: Tensor
    first: int
    stop: int
    users: Counter[int]  # of each page that may be shared

    def pin(self) -> None:
        self.users[self.first] += 1
        self.users[self.stop - 1] += 1
        _advise(self.first, self.stop, "NORMAL")

    def release(self) -> None:
        self.users[self.first] -= 1
        self.users[self.stop - 1] -= 1
        first = self.first + 1 if self.users[self.first] else self.first
        stop = self.stop - 1 if self.users[self.stop - 1] else self.stop
        _fence(first, stop)

    def on_disk(self) -> bool:
        """Says whether reading it would wait, going by one page. True where the system doesn't say."""
        if sys.platform == "win32":
            return True
        state = ctypes.create_string_buffer(1)
        middle = (self.first + self.stop) // 2
        failed = _system.mincore(middle * PAGE, 1, state) != 0
        return failed or not state.raw[0] & 1

    def request(self) -> None:
        """Starts the disk on it."""
        _advise(self.first, self.stop, "WILLNEED")

    def read(self) -> None:
        """Returns once it is in memory."""
        error = _advise(self.first, self.stop, "POPULATE_READ")
        if error == errno.EINVAL:
            self.data.view(-1)[::PAGE].max()
        elif error:  # a plain read would have ended the process with SIGBUS
            reason = "the file can't be read" if error == errno.EFAULT else os.strerror(error)
            raise OSError(error, f"can't read an expert from disk: {reason}")


def _fence(first: int, stop: int) -> None:
    """Drops pages, and keeps them out.

    Linux answers a fault by mapping the pages around it too, up to 2 MiB of them. It stops where the
    advice changes, so pages that are out get other advice than those that are pinned.
    """
    _advise(first, stop, "RANDOM")
    _drop(first, stop)


def extents(matrices: Iterable[Tensor]) -> list[Extent]:
    """Makes an extent for each contiguous uint8 view of a mapped file. All start out of memory."""
    users: Counter[int] = Counter()
    found = [Extent(data, *_pages(data), users) for data in matrices]
    starts = {each.data.data_ptr() for each in found}
    ends = {each.data.data_ptr() + each.data.nbytes for each in found}
    for start, end in zip(sorted(starts - ends), sorted(ends - starts), strict=True):
        # A run of matrices shares its outermost pages with tensors that always stay.
        users.update(address // PAGE for address in (start, end) if address % PAGE)
        _advise(start // PAGE, -(-end // PAGE), "NOHUGEPAGE")
        _fence(-(-start // PAGE), end // PAGE)
    return found
