"""The one thread that may touch a device. Frames, loads and measurements take turns on it."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


class DeviceThread:
    """Runs tasks in the order in which they were submitted."""

    def __init__(self, device: str) -> None:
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

    def close(self) -> None:
        """Waits for the tasks that are queued, and ends the thread."""
        self._tasks.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            task = self._tasks.get()
            if task is None:
                return
            try:
                task()
            except Exception:
                log.exception("A task on %s failed", self._thread.name)
            del task  # it may hold a shard's memory
