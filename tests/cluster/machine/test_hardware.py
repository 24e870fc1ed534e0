import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from cluster.machine.limits import host_memory, usable_cores
from cluster.protocol.errors import SetupError
from engines.backends.devices import Accelerator, accelerator_names, read_accelerator
from engines.errors import DeviceError
from tests.support.gpus import Gpu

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


def budgets(machine, **options):
    machine.start(**options)
    return {name: (round(device.budget / GIB, 2), device.spare) for name, device in machine.devices.items()}


def test_gpus_come_first_and_the_hosts_ram_is_spare(machine):
    machine.install("torch", {"cuda:0": Gpu(), "cuda:1": Gpu()})
    assert budgets(machine) == {"cuda:0": (8.75, False), "cuda:1": (8.75, False), "cpu": (15.75, True)}
    fixed = budgets(machine, memory=["cuda:1=2G", "50%"])
    assert fixed == {"cuda:0": (6, False), "cuda:1": (2, False), "cpu": (16, True)}
    assert budgets(machine, device="cuda") == {"cuda:0": (8.75, False)}
    assert budgets(machine, device=["cpu", "cuda:1"]) == {"cuda:1": (8.75, False), "cpu": (15.75, False)}


def test_unified_memory_counts_once(machine):
    machine.install("torch", {"mps": Gpu(shares_ram=True, free=24 * GIB, total=24 * GIB)})
    assert budgets(machine) == {"mps": (15.75, False)}


def test_gpus_at_one_address_of_two_machines_are_two_pools(machine, monkeypatch):
    machine.install("ggml", {"cuda:0": Gpu(address="0000:01:00.0")})
    machine.start()
    pool = machine.devices["cuda:0"].pool
    monkeypatch.setattr("cluster.machine.budgets.machine_id", lambda: "another")
    machine.start()
    assert machine.devices["cuda:0"].pool != pool


def test_the_node_asks_and_opens_a_device_only_on_its_own_thread(machine):
    installed = machine.install("torch", {"cuda:0": Gpu(), "cuda:1": Gpu()})
    machine.start()
    calls = [call for call in installed.calls if call[2] not in ("", threading.current_thread().name)]
    names = ("cuda:0", "cuda:1")
    assert calls == [(kind, name, f"compute-{name}") for name in names for kind in ("describe", "open")]


def test_installeddescribes_a_gpu_by_its_address(monkeypatch):
    properties = SimpleNamespace(
        uuid="id", is_integrated=False, name="T4", pci_domain_id=0, pci_bus_id=59, pci_device_id=0
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: (10, 12))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda name: properties)
    assert read_accelerator("cuda:0") == Accelerator("cuda:0", 10, 12, "id", "T4", "0000:3b:00.0")


def test_what_the_machine_lacks_is_refused(machine):
    machine.install("torch", {"cuda:0": Gpu()})
    threads = set(threading.enumerate())
    with pytest.raises(DeviceError, match=r"no device 'cuda:3'.*sees cpu, cuda:0"):
        machine.start(device="cuda:3")
    with pytest.raises(SetupError, match=r"64\.0 GiB, but it has only 32\.0 GiB"):
        machine.start(memory="cpu=64G")
    with pytest.raises(SetupError, match="names mps, but this node uses only cuda:0, cpu"):
        machine.start(memory="mps=1G")
    assert set(threading.enumerate()) <= threads


@pytest.mark.gpu
def test_a_real_gpu_reports_its_memory():
    assert all(
        0 < read_accelerator(name).free <= read_accelerator(name).total for name in accelerator_names()
    )
