"""What is wrong with this machine, for inference."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from cluster.config.storage import free_bytes
from cluster.machine.choice.trials import Failed
from cluster.machine.gpus import system_gpus
from cluster.machine.limits import ROOT
from engines.backends.devices import TORCH_VERSION, cpu_kernels

log = logging.getLogger(__name__)

DISK_POLL_SECONDS = 10


class Machine:
    def __init__(self, warnings: list[str], cache: Path) -> None:
        self._cache = cache
        self.disk_free = free_bytes(cache)
        self.warnings = warnings
        for warning in self.warnings:
            log.warning("%s", warning)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(DISK_POLL_SECONDS)
            with contextlib.suppress(OSError):
                self.disk_free = await asyncio.to_thread(free_bytes, self._cache)


def hardware_warnings(failed: Sequence[Failed], expects_gpu: bool, root: Path = ROOT) -> list[str]:
    """Lists what makes this machine slower than it could be.

    `expects_gpu` is true if no backend saw a GPU, and no flag kept it from looking.
    """
    warnings = []
    available = cpu_kernels()
    if not available:
        warnings.append(
            "The C kernels were not built, so the CPU is slow. Install a C compiler, then Ringlet again."
        )
    elif available == ["portable"]:
        warnings.append("This CPU has neither AVX2 nor NEON's dot product, so its kernels are slow.")
    warnings += [each.warning for each in failed]
    # A GPU with no compute driver is mostly one that only draws the screen. `doctor` names it, as advice.
    ready = [gpu for gpu in system_gpus(root) if gpu.apis] if expects_gpu else []
    if ready and not failed:
        warnings.append(
            f"This machine has {ready[0].phrase} that torch {TORCH_VERSION} can't use, nor any other backend. "
            "Check its driver, and run `ringlet doctor` there for the line that installs a backend."
        )
    return warnings
