"""Recognises a failed allocation, in the ways that Python, the system and torch report one."""

import errno
import re

import torch

_WORDING = re.compile(r"out of memory|(can't|not enough) (allocate )?memory")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # Of torch's allocators, only CUDA's has an exception class of its own.
    return isinstance(error, RuntimeError) and bool(_WORDING.search(str(error)))
