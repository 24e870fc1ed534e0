"""The limits that `ulimit` sets on this process."""

import contextlib
import sys

WANTED_FILES = 8192  # macOS refuses more than 10,240


def raise_file_limit() -> int:
    """Raises the soft limit as far as is useful and allowed, and returns it. On macOS it starts at 256."""
    if sys.platform == "win32":  # where sockets have no such limit
        return WANTED_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED_FILES
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(WANTED_FILES, hard)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def within_memory_limits(size: int) -> int:
    """Returns that many bytes, or as many as this process may allocate if that is fewer."""
    if sys.platform == "win32":
        return size
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return min([size, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])
