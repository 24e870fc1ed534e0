import asyncio

import pytest

from cluster.config.options import settings_from
from cluster.machine import budgets, hardware, health
from cluster.machine.choice import chooser, trials
from cluster.machine.limits import Memory
from engines.backends import check
from engines.backends.devices import restoring_thread_count
from engines.backends.libraries import LIBRARIES
from tests.support.gpus import GIB, InProcess, library, speed


class PretendedMachine:
    """It has 20 GiB free of 32, a CPU that reads 30 GB a second, and torch without a GPU."""

    def __init__(self, home, monkeypatch):
        self.home = home
        self.host = Memory(20 * GIB, 32 * GIB, "host")
        self._monkeypatch = monkeypatch
        for name in list(LIBRARIES):
            monkeypatch.delitem(LIBRARIES, name)
        self.install("torch", {})

    def install(self, backend, gpus, listing_error=""):
        self._monkeypatch.setitem(LIBRARIES, backend, library(backend, gpus, listing_error))
        return LIBRARIES[backend]

    def start(self, **options):
        """Returns each offered device's backend, and keeps the rest of what a node would know."""
        opened = asyncio.run(hardware.open_workers(settings_from({"home": self.home, **options}), 1))
        for worker in opened.workers:
            worker.thread.close()
        self.devices = {worker.device.name: worker.device for worker in opened.workers}
        self.warnings = [warning for warning in opened.warnings if "left out" in warning]
        return {name: device.backend for name, device in self.devices.items()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    pretended = PretendedMachine(tmp_path, monkeypatch)
    for module in (budgets, hardware):
        monkeypatch.setattr(module, "host_memory", lambda: pretended.host)
    monkeypatch.setattr(chooser, "driver_apis", lambda: {"cuda"})
    monkeypatch.setattr(chooser, "measure_cpu", lambda *_: speed(30))
    monkeypatch.setattr(health, "system_gpus", lambda _: [])
    monkeypatch.setattr(trials, "TrialProcess", InProcess)
    monkeypatch.setattr(check, "_cases", lambda _: {"gate": check._small_operations})
    with restoring_thread_count():
        yield pretended
