"""An Apple GPU through MLX, or MLX's CPU device, which is slow and serves to test the same code."""

import functools
import importlib
import importlib.util
import re
from typing import TYPE_CHECKING, Any

import torch

from engines.backends.errors import is_out_of_memory
from engines.backends.fallback import host_fallback
from engines.backends.interface import Accelerator, Measurement, TensorOps
from engines.backends.mlx.layout import LAYOUT
from engines.backends.mlx.sizes import SUPPORTED
from engines.backends.ops import Ops
from engines.backends.probe import Workload, probe
from engines.backends.sizes import MLX
from engines.backends.torch.device_ops import DeviceOps
from engines.errors import DeviceError
from engines.precision import Format

if TYPE_CHECKING:
    from engines.backends.mlx.cells import Cells
    from engines.backends.mlx.kv_cache import KvCache
    from engines.backends.mlx.recordings import MlxRecordings

# A GPU needs many weights to outlast a submission. The CPU device multiplies by some 100 million a second.
METAL_WORKLOAD = Workload(outputs=7680, inputs=4096, format_bytes=160 << 20, load_seconds=1)
CPU_WORKLOAD = Workload(outputs=96, inputs=1024, format_bytes=1)

# The first two are the allocator's, and the last is that of a command buffer which Metal could not run.
_OUT_OF_MEMORY = re.compile(r"\[metal::malloc\]|\[malloc\]|Insufficient Memory")


class MlxBackend:
    """MLX is imported only once it is asked for, so that this class is there on every machine."""

    name = MLX
    layout = LAYOUT

    def __init__(self, device: str, threads: int) -> None:
        """`threads` are for the work that the CPU does in MLX's place. MLX has no such setting."""
        _require(device)
        from engines.backends.mlx.device import open_ops

        self.device = device
        self.kernels = "mlx-cpu" if device == "cpu" else "metal"
        self.fallback = host_fallback(threads)
        self._ops = open_ops(device, self.fallback)
        if device == "cpu":
            torch.set_num_threads(threads)

    @property
    def ops(self) -> Ops[Any]:
        return self._ops

    @functools.cached_property
    def tensor_ops(self) -> TensorOps:
        return DeviceOps(torch.device(self.device))

    @staticmethod
    def devices() -> list[str]:
        if importlib.util.find_spec("mlx") is None:
            return []
        try:
            importlib.import_module("mlx.core")
            from engines.backends.mlx.device import device_names

            return device_names()
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"MLX is installed, but it can't be loaded: {error}") from None

    @staticmethod
    def describe(device: str) -> Accelerator:
        """Asks a GPU for its memory and its name."""
        _require(device)
        if device == "cpu":
            raise DeviceError("the CPU is not an accelerator")
        from engines.backends.mlx.device import describe_metal

        return describe_metal()

    def supports(self, form: Format) -> bool:
        return form in SUPPORTED

    def new_recordings(self) -> "MlxRecordings":
        from engines.backends.mlx.recordings import MlxRecordings

        return MlxRecordings(self._ops.frame)

    def measure(self) -> Measurement:
        try:
            return probe(self.ops, CPU_WORKLOAD if self.device == "cpu" else METAL_WORKLOAD)
        finally:
            self.release_memory()

    def read_page(self, state: "KvCache | Cells", index: int, count: int) -> bytes:
        return state.read_page(index)

    def write_page(self, state: "KvCache | Cells", index: int, count: int, data: memoryview) -> None:
        state.write_page(index, data)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
            return True
        return is_out_of_memory(error)

    def release_memory(self) -> None:
        from engines.backends.mlx.device import release_memory

        self._ops.frame.forget_writes()
        release_memory()
        if self.device == "mps" and "tensor_ops" in vars(self):  # torch has an allocator of its own
            torch.mps.empty_cache()


def _require(device: str) -> None:
    known = MlxBackend.devices()
    if not known:
        raise DeviceError("MLX is not installed")
    if device not in known:
        raise DeviceError(f"MLX has no device {device!r}; it sees {', '.join(known)}")
