import asyncio
from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest
import torch

from cluster.machine import probe
from cluster.machine.probe import Reading
from cluster.machine.speed import SpeedMonitor
from cluster.machine.worker import Worker
from engines.backends.devices import open_ops
from tests.support.states import model, nodes, speed
from topology.placement import offers, place
from topology.state import DeploymentStatus, Device, LoadOptions, StageReport


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_every_figure_of_a_real_device_is_measured(kernels, monkeypatch):
    monkeypatch.setattr(probe, "DISTURBED_SECONDS", probe.CALM_SECONDS)
    assert all(0 < figure < 1e14 for figure in astuple(probe.probe(open_ops("cpu", 1, kernels)).speed))


@pytest.mark.parametrize(("running", "disturbed"), [(1, False), (0.25, True)])
def test_pauses_slow_every_figure_alike(monkeypatch, running, disturbed):
    """The clock is of a process that runs for only a part of each tenth of a second."""
    used = [0.0]

    def work(seconds):
        used[0] += seconds
        return torch.zeros(1, 1)

    def clock():
        periods, within = divmod(used[0], 0.1 * running)
        return 0.1 * periods + within

    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=clock))
    times, share = probe._time([lambda: work(0.0011), lambda: work(0.0002)])
    assert times == pytest.approx([0.0011 / running, 0.0002 / running], rel=0.1)
    assert (share < probe.CALM_SHARE) == disturbed


def gauge_after(*readings):
    """Each is GB/s, and negative if it was disturbed."""
    worker, script = Worker(Device("cpu", 1 << 32), None), iter(readings)
    monitor = SpeedMonitor(worker, lambda _: Reading(speed(abs(each := next(script))), each < 0))
    for _ in readings:
        asyncio.run(monitor.read())
    return monitor, worker


def cluster_of_one(wanted=None, token_seconds=0, idle=60, ready=True):
    wanted = wanted or model()
    (node,) = nodes(4000)
    reports = (StageReport(0, token_seconds=token_seconds),)
    holding = DeploymentStatus(place(offers([node]), wanted), reports, ready, idle_seconds=idle)
    return [replace(node, models=(wanted,), deployments=(holding,))]


def test_the_published_figure_ignores_small_changes():
    assert [gauge_after(30, then)[1].device.speed for then in (28, 33, 20)] == [
        speed(30),
        speed(30),
        speed(20),
    ]


def test_only_a_figure_in_doubt_is_taken_again():
    def wanted(*readings, token_seconds=0):
        return gauge_after(*readings)[0].wants_reading(cluster_of_one(token_seconds=token_seconds))

    assert not wanted(30) and not wanted(30, token_seconds=0.036) and not wanted(-10, 30)
    assert wanted(-10) and wanted(30, 15)
    assert wanted(30, token_seconds=0.1) and wanted(30, token_seconds=0.01)


def test_it_is_never_taken_beside_work_or_for_memory_placement():
    monitor, by_memory = gauge_after(-10)[0], model(ask=LoadOptions(placement="memory"))
    for state in (cluster_of_one(idle=0), cluster_of_one(ready=False), cluster_of_one(by_memory)):
        assert not monitor.wants_reading(state)


def test_a_device_that_cannot_be_measured_still_serves_and_is_tried_again(caplog):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monitor = SpeedMonitor(worker := Worker(Device("cpu", 1), None), fail)
    asyncio.run(monitor.read())
    assert not worker.device.speed.q4 and "out of memory" in caplog.text
    assert monitor.wants_reading(cluster_of_one(token_seconds=1))
