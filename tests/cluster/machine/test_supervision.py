"""Background tasks that fail, and devices that are slow or hang."""

import asyncio
import errno
import threading
from types import SimpleNamespace

import pytest

from cluster import tasks
from cluster.machine import supervisor
from cluster.machine.device_thread import DeviceTask
from cluster.machine.watchdog import Watchdog
from cluster.machine.worker import Worker
from tests.support.rings import fake_worker
from topology.state import Device


class Panic(BaseException):
    pass


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), asyncio.CancelledError(), Panic()])
async def test_a_chore_is_tried_again_and_a_failed_task_ends_no_other(monkeypatch, caplog, error):
    async def chore():
        seen.append(group.warnings())
        if len(seen) < 4:
            raise error
        worked.set()

    async def once():
        raise error

    monkeypatch.setattr(supervisor, "FIRST_RETRY_SECONDS", 0.001)
    seen = []
    worked = asyncio.Event()
    async with supervisor.Supervisor() as group:
        await group.create_task(once())
        group.keep_running("Saving", chore)
        await worked.wait()
    assert [len(warnings) for warnings in seen] == [0, 1, 1, 1] and not group.warnings()
    assert len(caplog.records) == 2 and "Saving failed" in caplog.text


def test_a_frame_gets_time_by_its_size_and_by_the_devices_past():
    def hangs_after(expected):
        thread.current_task = DeviceTask(expected)
        watchdog.look(1)
        seconds = 0
        while not worker.hang:
            watchdog.look(1)
            seconds += 1
        return seconds - 1

    thread = SimpleNamespace(current_task=None)
    worker = Worker(Device("cpu", 0), None, thread)
    watchdog = Watchdog(worker)
    assert [hangs_after(expected) for expected in (None, 0.1, 0.1, 100)] == [600, 30, 93, 300]


async def test_a_freeze_counts_for_little(monkeypatch):
    monkeypatch.setattr(tasks, "time", SimpleNamespace(monotonic=iter([0, 3600]).__next__))
    assert await tasks.sleep_awake(0.001) == 0.002


async def test_a_panic_does_not_end_a_devices_thread():
    def panic():
        raise Panic

    with fake_worker() as worker:
        worker.thread.submit(panic)
        assert await worker.thread.run(lambda: threading.current_thread().name) == "compute-cpu"
