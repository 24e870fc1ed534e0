"""What is wrong with this machine, for inference."""

import asyncio
import contextlib
import logging
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from cluster.config.storage import free_bytes
from engines.backends.devices import TORCH_VERSION, accelerator_names, cpu_kernels

log = logging.getLogger(__name__)

DISK_POLL_SECONDS = 10


class Machine:
    def __init__(self, devices: Sequence[str], cache: Path) -> None:
        self._cache = cache
        self.disk_free = free_bytes(cache)
        self.warnings = hardware_warnings(devices)
        for warning in self.warnings:
            log.warning("%s", warning)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(DISK_POLL_SECONDS)
            with contextlib.suppress(OSError):
                self.disk_free = await asyncio.to_thread(free_bytes, self._cache)


def hardware_warnings(devices: Sequence[str], root: Path = Path("/")) -> list[str]:
    """Lists what makes this machine slower than it could be. `devices` are those that the user chose."""
    warnings = []
    available = cpu_kernels()
    if not available:
        warnings.append(
            "The C kernels were not built, so the CPU is slow. Install a C compiler, then Ringlet again."
        )
    elif available == ["portable"]:
        warnings.append("This CPU has neither AVX2 nor NEON's dot product, so its kernels are slow.")
    gpu = _gpu_in_sight(root)
    if gpu and not devices and not accelerator_names():
        warnings.append(
            f"This machine has {gpu} that torch {TORCH_VERSION} can't use. "
            "Check its driver, and install the build of torch for it from pytorch.org."
        )
    return warnings


def _gpu_in_sight(root: Path) -> str | None:
    if shutil.which("nvidia-smi") or (root / "proc/driver/nvidia/version").exists():
        return "an NVIDIA GPU"
    if (root / "dev/kfd").exists():
        return "an AMD GPU"
    return "an Apple GPU" if (sys.platform, platform.machine()) == ("darwin", "arm64") else None
