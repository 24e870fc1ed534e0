"""Any device that the installed build of ggml can use."""

import functools

import numpy as np
import torch

from engines.backends.errors import is_out_of_memory
from engines.backends.fallback import host_fallback
from engines.backends.ggml.device import GgmlDevice, describe, listed_devices
from engines.backends.ggml.library import Tensor, is_installed
from engines.backends.ggml.ops import GgmlOps
from engines.backends.ggml.recordings import GgmlRecordings
from engines.backends.ggml.tape import GgmlValue, Tape
from engines.backends.ggml.weights import LAYOUT, can_multiply
from engines.backends.interface import Accelerator, Measurement, TensorOps
from engines.backends.probe import Workload, probe
from engines.backends.sizes import GGML
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.precision import Format

GPU_WORKLOAD = Workload(outputs=7680, inputs=4096, format_bytes=160 << 20, load_seconds=1)
CPU_WORKLOAD = Workload(outputs=1536, inputs=2048, load_seconds=0.2)


class GgmlBackend:
    name = GGML
    layout = LAYOUT

    def __init__(self, device: str, threads: int) -> None:
        self._device = GgmlDevice(device, threads)
        self._tape = Tape(self._device)
        self.device = device
        self.kernels = self._device.kernels
        self.fallback = host_fallback(threads)
        self.ops = GgmlOps(self._device, self._tape, self.fallback)
        self._can_multiply = functools.cache(functools.partial(can_multiply, self._device))

    @staticmethod
    def devices() -> list[str]:
        return list(listed_devices()) if is_installed() else []

    @staticmethod
    def describe(device: str) -> Accelerator:
        return describe(device)

    @functools.cached_property
    def tensor_ops(self) -> TensorOps:
        """The engines that are written in torch run on torch: on this device if it has it, or else on the CPU."""
        return DeviceOps(torch.device(self.device if self.device in TorchBackend.devices() else "cpu"))

    def supports(self, form: Format) -> bool:
        return self._can_multiply(form)

    def new_recordings(self) -> GgmlRecordings:
        return GgmlRecordings(self._tape)

    def measure(self) -> Measurement:
        try:
            return probe(self.ops, CPU_WORKLOAD if self.device == "cpu" else GPU_WORKLOAD)
        finally:
            self._tape.release()

    def read_page(self, state: GgmlValue, index: int, count: int) -> bytes:
        pieces = []
        for tensor, size in self._page_sizes(state, index, count):
            pieces.append(np.empty(size, np.uint8))
            self._device.read(tensor, pieces[-1], index * size)
        return b"".join(piece.tobytes() for piece in pieces)

    def write_page(self, state: GgmlValue, index: int, count: int, data: memoryview) -> None:
        sizes = self._page_sizes(state, index, count)
        if len(data) != sum(size for _, size in sizes):
            raise ValueError(f"{len(data)} bytes are not a page of this layer")
        start = 0
        for tensor, size in sizes:
            self._device.write(tensor, np.frombuffer(data, np.uint8, size, start), index * size)
            start += size

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)

    def release_memory(self) -> None:
        self._tape.release()
        if "tensor_ops" in vars(self):
            assert isinstance(self.tensor_ops, DeviceOps)
            TorchBackend(self.tensor_ops).release_memory()

    def _page_sizes(self, state: GgmlValue, index: int, count: int) -> list[tuple[Tensor, int]]:
        """Returns each of the state's tensors with its bytes in a page, once all recorded writes are done."""
        if not 0 <= index < count:
            raise ValueError(f"there is no page {index} among {count}")
        self._tape.run()
        return [
            (tensor, self._device.ggml.nbytes(tensor) // count) for tensor in state.owned.resident.tensors
        ]
