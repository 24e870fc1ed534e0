"""Notices that a device hangs, and that it has come back."""

import logging
import sys
from collections.abc import Callable

from cluster.machine.device_thread import DeviceTask
from cluster.machine.worker import Worker
from cluster.tasks import sleep_awake

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
FRAME_SECONDS = 30.0  # the least that a frame is given
TASK_SECONDS = 600.0  # for a task that can't say how long it takes, such as the load of a part
MARGIN = 3  # over the time that a frame is expected to take, and over the longest that one has taken
DISK_WEIGHT = 0.05  # what a second counts for, if the process read from disk in it


class Watchdog:
    """Times the task on a device's thread. Time in which this process was frozen or asleep doesn't count."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._task: DeviceTask | None = None
        self._seconds = 0.0  # that the task has taken
        self._longest_frame = 0.0

    async def run(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` whenever it has changed the worker's `hang`."""
        reads = _disk_reads()
        while True:
            seconds = await sleep_awake(TICK_SECONDS)
            reads_before = reads
            reads = _disk_reads()
            hang = self._worker.hang
            self.look(seconds if reads == reads_before else seconds * DISK_WEIGHT)
            if self._worker.hang != hang:
                on_change()

    def look(self, seconds: float) -> None:
        """Brings the worker's `hang` up to date, that many seconds after the last look."""
        worker = self._worker
        task = worker.thread.current_task
        if task is not self._task:
            self._move_on(task)
        elif task:
            self._seconds += seconds
            if self._seconds > self._patience(task) and not worker.hang:
                work = "task" if task.expected_seconds is None else "frame"
                worker.hang = f"{worker.device.name} hangs: one {work} has taken over {self._seconds:.0f} s"
                log.error("%s. It is left out until it responds.", worker.hang)

    def _move_on(self, task: DeviceTask | None) -> None:
        if self._task and self._task.expected_seconds is not None:
            self._longest_frame = max(self._longest_frame, self._seconds)
        if self._worker.hang:
            log.info("%s responds again, after %.0f s", self._worker.device.name, self._seconds)
            self._worker.hang = ""
        self._task = task
        self._seconds = 0

    def _patience(self, task: DeviceTask) -> float:
        if task.expected_seconds is None:
            return TASK_SECONDS
        learned = min(MARGIN * self._longest_frame, TASK_SECONDS)
        return max(FRAME_SECONDS, MARGIN * task.expected_seconds, learned)


def _disk_reads() -> int:
    """Returns a count that grows while this process reads from disk, as when mapped weights are paged in."""
    if sys.platform == "win32":  # it counts page faults of every kind together
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock
