import asyncio
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from cluster.config.settings import Budget, Settings
from cluster.machine import hardware
from cluster.machine.limits import Memory, host_memory, usable_cores
from cluster.protocol.errors import SetupError
from engines.backends.devices import Accelerator, accelerator_names, read_accelerator
from engines.errors import DeviceError

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": 2 * GIB,
    "sys/fs/cgroup/pod/memory.current": 2 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB // 2}\nactive_file {GIB}\ninactive_file {GIB // 2}\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_active_file {GIB}\ntotal_inactive_file {GIB // 2}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 100_000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100_000,
}


@pytest.mark.parametrize("files", [V1, V2])
def test_a_container_of_2_gib_with_a_full_page_cache(tmp_path, monkeypatch, files):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * GIB, total=32 * GIB))
    outside = host_memory(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    inside = host_memory(tmp_path)
    assert (outside.free, inside.free, inside.total) == (20 * GIB, 3 * GIB // 2, 2 * GIB)
    assert inside.pool != outside.pool
    assert usable_cores(tmp_path) == 1


@pytest.fixture
def devices(monkeypatch):
    """A machine with 20 GiB free of 32, whose accelerators a test pretends to torch."""
    monkeypatch.setattr(hardware, "host_memory", lambda: Memory(20 * GIB, 32 * GIB, "host"))
    monkeypatch.setattr(hardware, "open_backend", lambda *_: SimpleNamespace(name="", kernels=""))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def find(*memory, devices=()):
        settings = Settings(memory=tuple(map(Budget.parse, memory)), devices=devices)
        workers = asyncio.run(hardware.open_workers(settings, 1))
        for worker in workers:
            worker.thread.close()
        return {w.device.name: (round(w.device.budget / GIB, 2), w.device.spare) for w in workers}

    return find


def test_gpus_come_first_and_the_hosts_ram_is_spare(devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: (10 * GIB, 12 * GIB))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=n, is_integrated=False)
    )
    assert devices() == {"cuda:0": (8.75, False), "cuda:1": (8.75, False), "cpu": (15.75, True)}
    assert devices("cuda:1=2G", "50%") == {"cuda:0": (6, False), "cuda:1": (2, False), "cpu": (16, True)}
    assert devices(devices=("cuda",)) == {"cuda:0": (8.75, False)}


def test_unified_memory_counts_once(devices, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 24 * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 0)
    assert devices() == {"mps": (15.75, False)}


def test_a_device_is_asked_and_opened_only_on_its_own_thread(devices, monkeypatch):
    calls = []

    def recording(result):
        def call(name, *_):
            calls.append((name, threading.current_thread().name))
            return result

        return call

    monkeypatch.setattr(hardware, "accelerator_names", lambda: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(hardware, "read_accelerator", recording(Accelerator("", GIB, GIB, "own")))
    monkeypatch.setattr(hardware, "open_backend", recording(SimpleNamespace(name="", kernels="")))
    devices()
    assert calls == [(name, f"compute-{name}") for name in ("cuda:0", "cuda:1", "cuda:0", "cuda:1", "cpu")]


def test_what_the_machine_lacks_is_refused(devices):
    threads = set(threading.enumerate())
    with pytest.raises(DeviceError, match=r"no device 'cuda:3'.*sees cpu"):
        devices(devices=("cuda:3",))
    with pytest.raises(SetupError, match=r"64\.0 GiB, but it has only 32\.0 GiB"):
        devices("64G")
    assert set(threading.enumerate()) <= threads


@pytest.mark.gpu
def test_a_real_gpu_reports_its_memory():
    assert all(
        0 < read_accelerator(name).free <= read_accelerator(name).total for name in accelerator_names()
    )
