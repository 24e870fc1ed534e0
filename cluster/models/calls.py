"""Calls that block a thread on the network, and that stop when whoever awaits them is cancelled."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.1


class Cancelled(Exception):
    """Nobody awaits the call any more. It is no ModelError, so that no other source is tried."""


class Pacer(Protocol):
    """Has background work give way to answers."""

    def is_yielding(self) -> bool: ...

    def pause(self) -> None: ...


class BlockingCall:
    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.limited_until = 0.0  # by `time.monotonic`, while it waits out the hub's rate limit
        self.pacer: Pacer | None = None

    def run(self, function: Callable[[], T]) -> T:
        """Calls the function on this thread, as the `current_call`."""
        token = _CURRENT.set(self)
        try:
            return function()
        finally:
            _CURRENT.reset(token)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def give_way(self) -> None:
        """Ends a piece of the work. Background work may then pause."""
        if self.pacer:
            self.pacer.pause()

    def sleep(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled


_CURRENT = ContextVar[BlockingCall | None]("call", default=None)


def current_call() -> BlockingCall:
    """Returns the call that this thread runs, or else one that is never cancelled."""
    return _CURRENT.get() or BlockingCall()


def within(
    seconds: float, function: Callable[[], T], discard: Callable[[T], object] = lambda late: None
) -> T:
    """Returns the function's result, or raises TimeoutError. A result that comes too late goes to `discard`.

    A socket's timeout starts anew with each byte, so only another thread can keep a deadline.
    """
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    call = current_call()
    call.check()
    deadline = time.monotonic() + seconds
    threading.Thread(target=run, name="hub-request", daemon=True).start()
    while not wait([result], POLL_SECONDS).done:
        if call.cancelled.is_set() or time.monotonic() > deadline:
            result.add_done_callback(lambda late: late.exception() or discard(late.result()))
            call.check()
            raise TimeoutError(f"the hub took over {seconds:.0f} s to answer")
    return result.result()
