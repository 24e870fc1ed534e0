"""The accelerators that torch can see, and the operations that run on a device."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.interface import Backend
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.errors import DeviceError


@dataclass(frozen=True)
class Accelerator:
    name: str
    free: int
    total: int
    uuid: str | None  # None when its memory is the host's own


def accelerator_names() -> list[str]:
    """ROCm builds of torch call their devices `cuda` too."""
    names = [
        f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    return names + ["mps"] * torch.backends.mps.is_available()


def canonical_name(name: str) -> str:
    """The name that status shows, or a DeviceError if this machine has no such device."""
    full = re.sub(r"^mps:0$", "mps", re.sub(r"^cuda$", "cuda:0", name.strip().lower()))
    known = ["cpu", *accelerator_names()]
    if full not in known:
        raise DeviceError(f"there is no device {name!r}; torch {torch.__version__} sees {', '.join(known)}")
    return full


def probe(name: str) -> Accelerator:
    if name == "mps":
        total = torch.mps.recommended_max_memory()
        return Accelerator(name, total - torch.mps.driver_allocated_memory(), total, None)
    free, total = torch.cuda.mem_get_info(name)
    properties = torch.cuda.get_device_properties(name)
    return Accelerator(name, free, total, None if properties.is_integrated else str(properties.uuid))


def open_backend(device: str, threads: int, kernels: str = "auto") -> Backend:
    """`kernels` chooses for the CPU: `auto`, `torch`, or one of the C core's instruction sets."""
    available = instruction_sets()
    if kernels not in ("auto", "torch", *available):
        raise DeviceError(
            f"there are no {kernels!r} kernels here; choose from {', '.join([*available, 'torch'])}"
        )
    if device == "cpu" and kernels != "torch" and available:
        torch.set_num_threads(1)
        return CoreBackend(CoreOps(available[0] if kernels == "auto" else kernels, threads))
    if device == "cpu":
        torch.set_num_threads(threads)
    return TorchBackend(DeviceOps(torch.device(device)))


@contextlib.contextmanager
def restoring_thread_count() -> Iterator[None]:
    """Puts back torch's thread count, which opening a backend changes for the whole process."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
