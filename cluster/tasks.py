"""Small tools for asyncio."""

import asyncio
import contextlib
import socket
import time
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Signal:
    """Says that something changed. Take `next()` before looking at the thing, so no change is missed."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def next(self) -> asyncio.Event:
        return self._event

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def sleep_awake(seconds: float) -> float:
    """Sleeps, and returns the time that passed, less most of any for which the process was frozen or asleep."""
    began = time.monotonic()
    await asyncio.sleep(seconds)
    return min(time.monotonic() - began, 2 * seconds)


async def stop_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def accept(listener: socket.socket) -> socket.socket:
    """Returns the next connection, and can be cancelled at any moment.

    asyncio's `sock_accept` logs an error if it is cancelled just before its socket's callback runs.
    Timers run after those callbacks, so a timer cancels it.
    """
    loop = asyncio.get_running_loop()
    accepting = asyncio.create_task(loop.sock_accept(listener))
    try:
        connection, _ = await asyncio.shield(accepting)
    except asyncio.CancelledError:
        loop.call_later(0, accepting.cancel)
        with contextlib.suppress(asyncio.CancelledError, OSError):
            late, _ = await asyncio.shield(accepting)
            late.close()
        raise
    return connection


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Returns or raises as whichever coroutine ends first does. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await stop_all(tasks)


async def run_all(
    coroutines: Iterable[Coroutine[Any, Any, None]], tick: Callable[[], Awaitable[float]] | None = None
) -> None:
    """Runs the coroutines to their ends. If one raises, the others are cancelled and its error is raised.

    `tick` is called while they run, and returns the seconds until its next call.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        pending = set(tasks)
        while pending:
            seconds = await tick() if tick else None
            done, pending = await asyncio.wait(pending, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
    finally:
        await stop_all(tasks)


@types.coroutine
def before_each_wait(coroutine: Coroutine[Any, Any, T], hook: Callable[[], None]) -> Generator[Any, Any, T]:
    """Awaits the coroutine, and calls `hook` each time that it is about to give way to the event loop.

    Work can so be batched for exactly as long as more of it is ready. `hook` must not raise.
    """
    resume: Callable[[Any], Any] = coroutine.send
    value: Any = None
    while True:
        try:
            future = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        hook()
        try:
            value = yield future
            resume = coroutine.send
        except BaseException as error:  # a cancellation too is the coroutine's to handle
            value = error
            resume = coroutine.throw


def run_now(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine that never waits, from code that can't await."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    coroutine.close()
    raise RuntimeError(f"{coroutine!r} had to wait")


async def drain(queue: asyncio.Queue[T]) -> AsyncIterator[T]:
    while True:
        yield await queue.get()
