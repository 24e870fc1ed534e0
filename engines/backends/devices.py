"""Opens a backend on a device of this machine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.interface import Accelerator, Backend, Measurement
from engines.backends.libraries import LIBRARIES, Library
from engines.backends.sizes import CORE, TORCH
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.errors import DeviceError

TORCH_VERSION = str(torch.__version__)
_OTHER_NAMES = {"cuda": "cuda:0", "vulkan": "vulkan:0", "mps:0": "mps"}


class TorchDevices(TorchBackend):
    """The torch backend, made and asked as those of the other libraries are."""

    def __init__(self, device: str, threads: int) -> None:
        super().__init__(DeviceOps(torch.device(device)))

    @staticmethod
    def describe(device: str) -> Accelerator:
        if device == "mps":
            total = torch.mps.recommended_max_memory()
            return Accelerator(device, total - torch.mps.driver_allocated_memory(), total, None)
        free, total = torch.cuda.mem_get_info(device)
        properties = torch.cuda.get_device_properties(device)
        uuid = None if properties.is_integrated else str(properties.uuid)
        return Accelerator(device, free, total, uuid, properties.name, _pci_address(properties))


def _pci_address(properties: Any) -> str:
    if not hasattr(properties, "pci_bus_id"):  # older versions of torch don't say
        return ""
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"


def accelerator_names() -> list[str]:
    """Lists the GPUs that torch sees. It starts their driver in this process."""
    return [name for name in TorchBackend.devices() if name != "cpu"]


def cpu_kernels() -> list[str]:
    """Lists the C core's instruction sets that this CPU runs, fastest first."""
    return instruction_sets()


def canonical_name(name: str) -> str:
    """Returns the name that status shows."""
    given = name.strip().lower()
    return _OTHER_NAMES.get(given, given)


def backend_sources() -> list[Path]:
    """Lists the files of the backends' own code, which may change while Ringlet's version doesn't."""
    return sorted(Path(__file__).parent.rglob("*.py"))


def read_accelerator(name: str, backend: str = TORCH) -> Accelerator:
    """Asks an accelerator about its memory. Call it on that device's thread."""
    accelerator: Accelerator = LIBRARIES[backend].load().describe(name)
    return accelerator


def check_kernels(kernels: str) -> None:
    available = instruction_sets()
    if kernels not in ("auto", "torch", *available):
        raise DeviceError(
            f"there are no {kernels!r} kernels here; choose from {', '.join([*available, 'torch'])}"
        )


def open_backend(device: str, threads: int, kernels: str = "auto", backend: str = "auto") -> Backend:
    """Opens a device. Call it on that device's thread.

    `kernels` chooses for the CPU: `auto`, `torch`, or one of the C core's instruction sets. With no
    `backend`, it takes the C core where that runs, and otherwise torch.
    """
    check_kernels(kernels)
    if backend == "auto":
        backend = CORE if device in CoreBackend.devices() and kernels != "torch" else TORCH
    if backend != CORE:
        return open_library(LIBRARIES[backend], device, threads)
    if device not in CoreBackend.devices():
        raise DeviceError(f"the C core doesn't run on {device} here")
    torch.set_num_threads(1)
    return CoreBackend(CoreOps(instruction_sets()[0] if kernels == "auto" else kernels, threads))


def open_library(library: Library, device: str, threads: int) -> Backend:
    if device == "cpu":
        torch.set_num_threads(threads)
    backend: Backend = library.load()(device, threads)
    return backend


def measure_cpu(threads: int, kernels: str) -> Measurement:
    """Times the CPU on the C core or on torch, and leaves nothing open."""
    with restoring_thread_count():
        return open_backend("cpu", threads, kernels).measure()


@contextlib.contextmanager
def restoring_thread_count() -> Iterator[None]:
    """Puts back torch's thread count, which opening a backend changes for the whole process."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
