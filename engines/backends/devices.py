"""Finds this machine's devices, and opens a backend on one."""

import contextlib
from collections.abc import Iterator

import torch

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.interface import Accelerator, Backend
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.errors import DeviceError

TORCH_VERSION = str(torch.__version__)
_OTHER_NAMES = {"cuda": "cuda:0", "mps:0": "mps"}


def accelerator_names() -> list[str]:
    """Lists the devices beside the CPU that some backend can use."""
    names = dict.fromkeys([*CoreBackend.devices(), *TorchBackend.devices()])
    return [name for name in names if name != "cpu"]


def cpu_kernels() -> list[str]:
    """Lists the C core's instruction sets that this CPU runs, fastest first."""
    return instruction_sets()


def canonical_name(name: str) -> str:
    """Returns the name that status shows, or raises DeviceError if this machine has no such device."""
    given = name.strip().lower()
    full = _OTHER_NAMES.get(given, given)
    known = ["cpu", *accelerator_names()]
    if full not in known:
        raise DeviceError(f"there is no device {name!r}; torch {TORCH_VERSION} sees {', '.join(known)}")
    return full


def read_accelerator(name: str) -> Accelerator:
    """Asks an accelerator about its memory. Call it on that device's thread."""
    if name == "mps":
        total = torch.mps.recommended_max_memory()
        return Accelerator(name, total - torch.mps.driver_allocated_memory(), total, None)
    free, total = torch.cuda.mem_get_info(name)
    properties = torch.cuda.get_device_properties(name)
    return Accelerator(name, free, total, None if properties.is_integrated else str(properties.uuid))


def open_backend(device: str, threads: int, kernels: str = "auto") -> Backend:
    """Opens a device. Call it on that device's thread.

    `kernels` chooses for the CPU: `auto`, `torch`, or one of the C core's instruction sets.
    """
    available = instruction_sets()
    if kernels not in ("auto", "torch", *available):
        raise DeviceError(
            f"there are no {kernels!r} kernels here; choose from {', '.join([*available, 'torch'])}"
        )
    if device in CoreBackend.devices() and kernels != "torch":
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
