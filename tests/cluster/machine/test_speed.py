import asyncio
from dataclasses import astuple, replace
from types import SimpleNamespace

import torch

from cluster.machine.device_thread import DeviceThread
from cluster.machine.speed import SpeedMonitor
from cluster.machine.worker import Worker
from engines.backends.interface import Measurement
from tests.support.states import model, nodes, speed
from topology.placement import offers, place
from topology.state import DeploymentStatus, Device, LoadOptions, StageReport


def monitor_of(measure, readings=1):
    """Returns a monitor that has taken that many readings, and its worker."""
    worker = Worker(Device("cpu", 1 << 32), SimpleNamespace(measure=measure), DeviceThread("cpu"))
    monitor = SpeedMonitor(worker)
    for _ in range(readings):
        asyncio.run(monitor.read())
    worker.thread.close()
    return monitor, worker


def monitor_after(*readings):
    """Each reading is in GB/s, and negative if it was disturbed."""
    script = (Measurement(*astuple(speed(abs(each))), disturbed=each < 0) for each in readings)
    return monitor_of(lambda: next(script), len(readings))


def cluster_of_one(served=None, token_seconds=0, idle=60, ready=True):
    served = served or model()
    (node,) = nodes(4000)
    reports = (StageReport(0, token_seconds=token_seconds),)
    status = DeploymentStatus(place(offers([node]), served), reports, ready, idle_seconds=idle)
    return [replace(node, models=(served,), deployments=(status,))]


def test_the_published_figure_ignores_small_changes_and_one_slow_reading():
    published = [monitor_after(30, then)[1].device.speed for then in (28, 33, 20, 40)]
    assert published == [speed(30), speed(30), speed(30), speed(40)]


def test_only_a_figure_in_doubt_is_taken_again():
    def doubted(*readings, token_seconds=0):
        return monitor_after(*readings)[0].wants_reading(cluster_of_one(token_seconds=token_seconds))

    assert not doubted(30) and not doubted(30, token_seconds=0.036) and not doubted(-10, 30)
    assert doubted(-10) and doubted(30, 15)
    assert doubted(30, token_seconds=0.1) and doubted(30, token_seconds=0.01)


def test_it_is_never_taken_beside_work_or_for_memory_placement():
    monitor = monitor_after(-10)[0]
    by_memory = model(ask=LoadOptions(placement="memory"))
    for state in (cluster_of_one(idle=0), cluster_of_one(ready=False), cluster_of_one(by_memory)):
        assert not monitor.wants_reading(state)


def test_it_waits_for_the_answers_of_a_node_that_shares_the_device_but_not_for_ever(monkeypatch):
    monitor, worker = monitor_after(-10)
    (busy,) = cluster_of_one(idle=0)
    own = replace(busy, id="own", deployments=())
    assert monitor.wants_reading([own, busy])
    worker.device = replace(worker.device, pool="one machine")
    neighbour = replace(busy, devices=(worker.device,))
    assert not monitor.wants_reading([own, neighbour])
    monkeypatch.setattr("cluster.machine.speed.PATIENCE_SECONDS", -60)
    assert monitor.wants_reading([own, neighbour])


def test_a_device_that_cannot_be_measured_still_serves_and_is_tried_again(caplog):
    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory")

    monitor, worker = monitor_of(fail)
    assert not worker.device.speed.q4 and "out of memory" in caplog.text
    assert monitor.wants_reading(cluster_of_one(token_seconds=1))
