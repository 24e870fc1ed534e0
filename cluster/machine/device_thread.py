"""The one thread that may touch a device. Frames, loads and measurements take turns on it."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")

CLOSE_SECONDS = 3


@dataclass(eq=False, slots=True)
class DeviceTask:
    """What the watchdog sees of the task that is running."""

    expected_seconds: float | None = None


class DeviceThread:
    """Runs tasks in the order in which they were submitted."""

    def __init__(self, device: str) -> None:
        self.current_task: DeviceTask | None = None
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"compute-{device}", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> None:
        """Queues a task that handles its own errors. Any thread may call this, the device's own included."""
        self._tasks.put(task)

    async def run(self, function: Callable[[], T]) -> T:
        """Waits for the function's result. If the caller is cancelled before its turn, it never runs."""
        future: Future[T] = Future()

        def task() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.submit(task)
        return await asyncio.wrap_future(future)

    def expect(self, seconds: float) -> None:
        """Lets the task that is running say how long it should take at most."""
        assert self.current_task
        self.current_task.expected_seconds = seconds

    def close(self) -> None:
        """Ends the thread after the tasks that are queued. It waits only briefly, since the device may hang."""
        self._tasks.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning("Stopping without %s, which is still in a task", self._thread.name)

    def _work(self) -> None:
        while True:
            task = self._tasks.get()
            if task is None:
                return
            self.current_task = DeviceTask()
            try:
                task()
            except BaseException:  # a panic in a Rust library is not an `Exception`
                log.exception("A task on %s failed", self._thread.name)
            del task  # it may hold a shard's memory
            self.current_task = None
