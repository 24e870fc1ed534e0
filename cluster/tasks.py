"""Small tools for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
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


async def stop_all(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The result or exception of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await stop_all(tasks)


async def merged(
    streams: Sequence[AsyncGenerator[T, None]], quiet_seconds: float
) -> AsyncGenerator[tuple[int, T] | None, None]:
    """Each stream's items with its index, and None whenever all have been quiet that long."""
    pending = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, timeout=quiet_seconds, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                yield None
            for task in done:
                index = pending.pop(task)
                if not isinstance(task.exception(), StopAsyncIteration):
                    yield index, task.result()
                    pending[asyncio.ensure_future(anext(streams[index]))] = index
    finally:
        await stop_all(list(pending))
        for stream in streams:
            await stream.aclose()


async def drain(queue: asyncio.Queue[T]) -> AsyncIterator[T]:
    while True:
        yield await queue.get()
