"""The limit on this process's open files, which is 256 on macOS until it is raised."""

import contextlib
import sys

WANTED = 8192  # macOS refuses more than 10,240


def raise_file_limit() -> int:
    """Raises the soft limit as far as is useful and allowed, and returns it."""
    if sys.platform == "win32":  # where sockets have no such limit
        return WANTED
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED
    wanted = WANTED if hard == resource.RLIM_INFINITY else min(WANTED, hard)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
