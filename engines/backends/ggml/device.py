"""One of ggml's devices, and the memory that stays on it: weights, KV and recurrent states."""

import ctypes
import re
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.library import (
    DEVICE_CPU,
    DEVICE_GPU,
    DEVICE_IGPU,
    USAGE_WEIGHTS,
    DeviceProperties,
    InitParams,
    Tensor,
    library,
)
from engines.backends.interface import Accelerator
from engines.errors import DeviceError

# Our names for ggml's. torch calls AMD's devices `cuda` too, and only Macs with one GPU are supported.
_NAMES = {"CPU": "cpu", r"(?:CUDA|ROCm)(\d+)": r"cuda:\1", r"Vulkan(\d+)": r"vulkan:\1", "MTL0": "mps"}


class TensorType(NamedTuple):
    kind: int  # a `ggml_type`
    sizes: Sequence[int]  # innermost first


@dataclass(frozen=True, eq=False)
class Resident:
    """Tensors in the device's memory. A recorded graph names them by this, and doesn't keep them alive."""

    tensors: tuple[Tensor, ...]


class Allocation:
    """Owns the memory of some resident tensors."""

    def __init__(self, resident: Resident) -> None:
        self.resident = resident


def listed_devices() -> dict[str, int]:
    """Returns ggml's handle for each device, by our name. The first call starts the GPUs' drivers."""
    ggml = library()
    found = {}
    for index in range(ggml.backend_dev_count()):
        handle = ggml.backend_dev_get(index)
        if ggml.backend_dev_type(handle) in (DEVICE_CPU, DEVICE_GPU, DEVICE_IGPU):
            for pattern, name in _NAMES.items():
                match = re.fullmatch(pattern, ggml.backend_dev_name(handle).decode())
                if match:
                    found[match.expand(name)] = handle
    return found


def describe(name: str) -> Accelerator:
    properties = DeviceProperties()
    library().backend_dev_get_props(_handle(name), ctypes.byref(properties))
    address = (properties.device_id or b"").decode()
    has_own_memory = properties.type == DEVICE_GPU and name != "mps"
    return Accelerator(
        name=name,
        free=properties.memory_free,
        total=properties.memory_total,
        uuid=address or name if has_own_memory else None,
        description=properties.description.decode(errors="replace"),
        pci_address=address,
    )


class GgmlDevice:
    def __init__(self, name: str, threads: int) -> None:
        self.ggml = library()
        self.name = name
        self.handle = _handle(name)
        self.buffer_type: int = self.ggml.backend_dev_buffer_type(self.handle)
        self.alignment: int = self.ggml.backend_buft_get_alignment(self.buffer_type)
        # ggml's scheduler wants the CPU last, and gives it any operation that the GPU lacks.
        self.backends = [self._open(each, threads) for each in dict.fromkeys([name, "cpu"])]
        self.repacking_types = self._repacking_types()
        self._dropped = deque[tuple[int, int]]()

    @property
    def kernels(self) -> str:
        """For example "cuda", "rocm" or "vulkan"."""
        name: str = self.ggml.backend_dev_name(self.handle).decode().rstrip("0123456789").lower()
        return {"cpu": "ggml-cpu", "mtl": "metal"}.get(name, name)

    def supports(self, operation: Tensor) -> bool:
        return bool(self.ggml.backend_dev_supports_op(self.handle, operation))

    def allocate(self, types: Sequence[TensorType], weights: bool, buffer_type: int = 0) -> Allocation:
        """Allocates tensors in one buffer, or raises MemoryError. Those that are no weights start as zeros."""
        ggml = self.ggml
        context = ggml.init(InitParams(len(types) * ggml.tensor_overhead(), None, True))
        tensors = tuple(ggml.new_tensor_4d(context, kind, *(*sizes, 1, 1, 1)[:4]) for kind, sizes in types)
        buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type or self.buffer_type)
        if not buffer:
            ggml.free(context)
            raise MemoryError(f"{self.name} is out of memory")
        if weights:
            ggml.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
        else:
            ggml.backend_buffer_clear(buffer, 0)
        allocation = Allocation(Resident(tensors))
        weakref.finalize(allocation, self._dropped.append, (context, buffer)).atexit = False
        return allocation

    def load(self, arrays: Sequence[tuple[TensorType, NDArray[Any]]], buffer_type: int = 0) -> Allocation:
        """Allocates weights, and copies each array's bytes to its tensor."""
        allocation = self.allocate([kind for kind, _ in arrays], weights=True, buffer_type=buffer_type)
        for tensor, (_, array) in zip(allocation.resident.tensors, arrays, strict=True):
            if array.nbytes != self.ggml.nbytes(tensor):
                raise ValueError(f"expected {self.ggml.nbytes(tensor)} bytes of weights, not {array.nbytes}")
            self.write(tensor, np.ascontiguousarray(array))
        return allocation

    def write(self, tensor: Tensor, array: NDArray[Any], offset: int = 0) -> None:
        self.ggml.backend_tensor_set(tensor, array.ctypes.data, offset, array.nbytes)

    def read(self, tensor: Tensor, array: NDArray[Any], offset: int = 0) -> None:
        self.ggml.backend_tensor_get(tensor, array.ctypes.data, offset, array.nbytes)

    def free_dropped(self) -> None:
        """Frees the allocations that nothing owns any more. No recorded operation may be waiting to run.

        Python may drop one on any thread, and while an operation on it waits, so it is not freed at that time.
        """
        while self._dropped:
            context, buffer = self._dropped.popleft()
            self.ggml.backend_buffer_free(buffer)
            self.ggml.free(context)

    def _open(self, name: str, threads: int) -> int:
        handle = _handle(name)
        backend: int = self.ggml.backend_dev_init(handle, None)
        if not backend:
            raise DeviceError(f"ggml can't open {name}")
        set_threads = self._extension(handle, b"ggml_backend_set_n_threads")
        if set_threads:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(set_threads)(backend, threads)
        return backend

    def _repacking_types(self) -> list[int]:
        """Returns the kinds of buffer that rearrange a matrix for faster kernels, as the CPU has."""
        address = self._extension(self.handle, b"ggml_backend_dev_get_extra_bufts")
        if not address:
            return []
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(self.handle)
        types: list[int] = []
        while listed and listed[len(types)]:
            types.append(listed[len(types)])
        return types

    def _extension(self, handle: int, name: bytes) -> int | None:
        address: int | None = self.ggml.backend_reg_get_proc_address(
            self.ggml.backend_dev_backend_reg(handle), name
        )
        return address


def _handle(name: str) -> int:
    devices = listed_devices()
    if name not in devices:
        raise DeviceError(f"ggml has no device {name!r}; this build sees {', '.join(devices)}")
    return devices[name]
