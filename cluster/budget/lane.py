"""Threads that let small work pass large work."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

DOUBLING_SECONDS = 5  # work is passed by work of half its size that arrives within this time


class Lane:
    """Runs work in order of its arrival plus a delay for its size, so that neither small nor large work starves."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._order: list[tuple[float, int, Future[Any]]] = []
        self._work: dict[Future[Any], Callable[[], Any]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def submit(self, size: int, work: Callable[[], T]) -> Future[T]:
        """Queues the work. Cancelling the future before it starts frees all that the work refers to."""
        future = Future[T]()
        due = monotonic() + DOUBLING_SECONDS * math.log2(1 + size)
        with self._lock:
            self._work[future] = work
            heapq.heappush(self._order, (due, next(self._numbers), future))
        future.add_done_callback(self._work.pop)
        self._threads.submit(self._run_next)
        return future

    def close(self) -> None:
        for future in list(self._work):
            future.cancel()
        self._threads.shutdown(wait=False)

    def _run_next(self) -> None:
        with self._lock:
            _, _, future = heapq.heappop(self._order)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._work[future]())
            except BaseException as error:
                future.set_exception(error)
