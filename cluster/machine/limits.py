"""The memory and cores that this process may really use, inside a container or not."""

import contextlib
import hashlib
import math
import platform
import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from cluster.machine.cores import performance_cores, slow_cpus

ROOT = Path("/")


@dataclass(frozen=True)
class Memory:
    free: int  # the page cache counts as free
    total: int
    pool: str  # the same for every process that draws on this memory


def host_memory(root: Path = ROOT) -> Memory:
    system = psutil.virtual_memory()
    free = system.available
    if platform.system() == "Darwin":
        # macOS keeps little memory free. It makes room by compressing other programs' pages, to about half.
        free += system._asdict()["active"] // 2
    total = system.total
    pool = machine_id(root)
    for folder in _cgroups(root, "memory"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            v2 = (folder / "memory.max").exists()
            limit = int((folder / ("memory.max" if v2 else "memory.limit_in_bytes")).read_text())
            usage = int((folder / ("memory.current" if v2 else "memory.usage_in_bytes")).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            prefix = "" if v2 else "total_"
            cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
            free = min(free, max(0, limit - usage + cache))
            if limit < total:
                total = limit
                pool = f"{machine_id(root)}-{folder.stat().st_ino}"
    return Memory(free, total, pool)


def usable_cores(root: Path = ROOT) -> int:
    """Counts physical performance cores, since a second thread on one only competes for its vector units."""
    logical = psutil.cpu_count() or 1
    cores = performance_cores() or psutil.cpu_count(logical=False) or logical
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # not on macOS
        allowed = set(process.cpu_affinity() or range(logical))
        fast = allowed - slow_cpus(root)
        cores = min(cores, len({_core_of(root, cpu) for cpu in fast or allowed}))
    for folder in _cgroups(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):
            if (folder / "cpu.max").exists():
                quota, period = map(int, (folder / "cpu.max").read_text().split())
            else:
                quota = int((folder / "cpu.cfs_quota_us").read_text())
                period = int((folder / "cpu.cfs_period_us").read_text())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _core_of(root: Path, cpu: int) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's groups and their ancestors, in both versions of cgroups. Any may bind."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def machine_id(root: Path = ROOT) -> str:
    try:
        text = (root / "proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        text = f"{socket.gethostname()} {uuid.getnode()}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]
