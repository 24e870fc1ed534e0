"""Leaves the cause in the log when native code ends the process."""

import contextlib
import faulthandler
import threading
from collections.abc import Iterator
from pathlib import Path

STDERR = 2
BUS_ERROR = (
    "the cache. A bus error (SIGBUS) means that a file of weights there was truncated, or that its disk failed, "
    "while it was mapped. The next start mends the file."
)


@contextlib.contextmanager
def reporting_crashes(cache: Path) -> Iterator[None]:
    """Has a fatal signal write its name, each thread's stack and the meaning of a bus error to stderr.

    Signals are the main thread's. A node on another thread is a guest of its program, and leaves them alone.
    """
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not faulthandler.is_enabled():
            faulthandler.enable(STDERR)
            stack.callback(faulthandler.disable)
        if faulthandler.is_enabled():
            stack.enter_context(_among_the_stacks(str(cache), BUS_ERROR))
        yield


@contextlib.contextmanager
def _among_the_stacks(file: str, text: str) -> Iterator[None]:
    """Parks a thread in a function whose name is the text.

    faulthandler takes no message, and a handler in Python could wait for ever: a kernel's thread may fault
    while the thread that waits for it holds the GIL.
    """
    done = threading.Event()

    def park() -> None:
        done.wait()

    park.__code__ = park.__code__.replace(co_filename=file, co_name=text)
    threading.Thread(target=park, name="crash-note", daemon=True).start()
    try:
        yield
    finally:
        done.set()
