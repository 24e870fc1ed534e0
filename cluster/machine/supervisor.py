"""Owns a node's background tasks, none of which can end the node."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 30
RECOVERED_SECONDS = 10  # a chore that has run this long since it failed is well again

Chore = Callable[[], Coroutine[Any, Any, None]]


class Supervisor(asyncio.TaskGroup):
    """A task group in which a failure costs only the task that failed."""

    def __init__(self) -> None:
        super().__init__()
        self._closing = False
        self._failures: dict[str, str] = {}  # by the chore's name

    async def __aexit__(self, *exception: Any) -> None:
        self._closing = True
        await super().__aexit__(*exception)

    def warnings(self) -> list[str]:
        return [f"{name} failed, and is being tried again: {text}." for name, text in self._failures.items()]

    def keep_running(self, name: str, chore: Chore) -> None:
        """Runs the chore until it returns, and again after each failure. `name` can begin a sentence."""
        self.create_task(self._repeat(name, chore))

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        """Runs a coroutine once. Its failure is logged."""

        async def guarded() -> None:
            error = await _failure_of(coro)
            if error:
                log.error("The task %s failed", coro.__qualname__, exc_info=error)

        task = super().create_task(guarded(), **options)
        task.add_done_callback(lambda _: coro.close())  # it may be cancelled before it begins
        return task

    async def _repeat(self, name: str, chore: Chore) -> None:
        async def attempt() -> None:
            await chore()

        loop = asyncio.get_running_loop()
        delay = FIRST_RETRY_SECONDS
        while True:
            recovery = loop.call_later(RECOVERED_SECONDS, self._failures.pop, name, None)
            try:
                error = await _failure_of(attempt())
            finally:
                recovery.cancel()
            if error is None or self._closing:
                self._failures.pop(name, None)
                return
            delay = min(2 * delay, LAST_RETRY_SECONDS) if name in self._failures else FIRST_RETRY_SECONDS
            self._note(name, error)
            await asyncio.sleep(delay)

    def _note(self, name: str, error: BaseException) -> None:
        """Logs a failure unless it repeats the last. One that the system caused needs no traceback."""
        from_system = isinstance(error, OSError)
        text = str(error) if from_system else repr(error)
        if text != self._failures.get(name):
            log.error(
                "%s failed, and will be tried again: %s", name, text, exc_info=not from_system and error
            )
        self._failures[name] = text


async def _failure_of(coroutine: Coroutine[Any, Any, object]) -> BaseException | None:
    """Runs the coroutine, and returns what it raised. A panic in a Rust library is not an `Exception`."""
    try:
        await coroutine
    except (GeneratorExit, KeyboardInterrupt):
        raise
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        return error  # something that it waited for was cancelled, as a closed gRPC channel is
    except BaseException as error:
        return error
    return None
