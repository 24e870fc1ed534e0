"""Functions for the tests to run in a sandbox, which imports this module."""

import os
import sys
import time
from pathlib import Path

from cluster.protocol.errors import ContextExceeded


class Counted:
    """Each copy knows how often it was warmed up and called."""

    def __init__(self):
        self.warmed = 0
        self.calls = 0


def warm(counted):
    counted.warmed += 1


def count(counted, padding=b""):
    counted.calls += 1
    return os.getpid(), counted.warmed, counted.calls


def residents(_):
    import gc

    return sum(isinstance(value, Counted) for value in gc.get_objects())


def modules(_):
    import cluster.entry.preprocessor  # noqa: F401

    return set(sys.modules)


def spin(_, mark=None, padding=b""):
    """Never lets go of the GIL."""
    if mark:
        Path(mark).write_text(str(os.getpid()))
    base = 9
    return base ** (base**base)


def sleep(_, seconds):
    time.sleep(seconds)
    return "rested"


def hoard(_):
    held = []
    while True:
        held.append(b"a" * (1 << 20))


def leak(counted):
    counted.leaked = b"a" * (100 << 20)
    return os.getpid()


def abort(_):
    os._exit(1)


def refuse(_):
    raise ContextExceeded("too long", "prompt", 9, 8)


def fail(_):
    print("this goes to standard error")
    raise KeyError("a bug")


def tokens(_, count):
    return tuple(range(count))
