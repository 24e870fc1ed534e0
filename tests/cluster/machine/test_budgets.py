"""An automatic budget follows free memory."""

import platform
from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from cluster.machine import budgets
from cluster.machine.budgets import IDLE_POLLS, BudgetMonitor, automatic_budget
from cluster.machine.device_thread import DeviceThread
from cluster.machine.limits import host_memory
from cluster.machine.worker import Worker
from tests.support.gpus import GIB
from tests.support.states import nodes
from topology.state import Device, ModelProblem


def test_a_16_gb_mac_with_6_gib_available_has_room_for_an_8b(tmp_path, monkeypatch):
    memory = namedtuple("Memory", "total available active")(16 * GIB, 6 * GIB, 6 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(budgets, "host_memory", lambda: host_memory(tmp_path))
    needed = 6.8 * GIB  # at q4, with its KV and working space
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    assert automatic_budget(host_memory(tmp_path)) < needed
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert needed < automatic_budget(host_memory(tmp_path)) < 8 * GIB


@pytest.fixture
def watch(machine):
    """Gives the budget in GiB after some polls. It starts as that of 20 GiB free."""
    device = Device("cpu", automatic_budget(machine.host), pool="host")
    worker = Worker(device, SimpleNamespace(name="core", device="cpu"), DeviceThread("cpu"))
    monitor = BudgetMonitor(worker)

    async def after(polls, free, used=0, waiting=False):
        machine.host = replace(machine.host, free=free * GIB)
        (node,) = nodes((replace(worker.device, used=used),))
        node = replace(node, unplaced=(ModelProblem("m", "It does not fit."),) if waiting else ())
        for _ in range(polls):
            await monitor.review(lambda: [node])
        return round(worker.device.budget / GIB, 2)

    yield after
    worker.thread.close()


async def test_an_idle_devices_budget_follows_all_but_small_changes(watch):
    assert await watch(IDLE_POLLS, free=21) == 15.75
    assert await watch(1, free=10) == 7.75
    assert await watch(1, free=30) == 23.75


async def test_a_running_plan_is_not_disturbed(watch):
    assert await watch(IDLE_POLLS, free=5, used=GIB, waiting=True) == 15.75
    assert await watch(IDLE_POLLS, free=30, used=GIB) == 15.75
    assert await watch(IDLE_POLLS - 1, free=5) == 15.75  # the last plan's layers are still loaded


async def test_a_model_that_waits_gets_memory_that_was_freed(watch):
    assert await watch(1, free=30, used=GIB, waiting=True) == 23.75
