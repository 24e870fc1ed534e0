"""Any device that torch can use."""

import torch
from torch import Tensor

from engines.backends.errors import is_out_of_memory
from engines.backends.interface import Measurement
from engines.backends.probe import Workload, probe
from engines.backends.sizes import TORCH
from engines.backends.torch.ops import TorchOps
from engines.precision import FORMATS, Format

# A GPU needs a large matrix to outlast its launch. torch is slow to pack one for a CPU.
GPU_WORKLOAD = Workload(outputs=7680, inputs=4096, format_bytes=160 << 20, load_seconds=1)
CPU_WORKLOAD = Workload(outputs=384, inputs=2048, load_seconds=0.05)


class TorchBackend:
    name = TORCH
    kernels = "torch"
    layout = None

    def __init__(self, ops: TorchOps) -> None:
        self.device = str(ops.device)
        self.ops = ops
        self.tensor_ops = ops

    @staticmethod
    def devices() -> list[str]:
        """ROCm builds of torch call their devices `cuda` too."""
        names = ["cpu"]
        if torch.cuda.is_available():
            names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if torch.backends.mps.is_available():
            names.append("mps")
        return names

    def supports(self, form: Format) -> bool:
        return form in FORMATS

    def measure(self) -> Measurement:
        return probe(self.ops, CPU_WORKLOAD if self.device == "cpu" else GPU_WORKLOAD)

    def read_page(self, state: Tensor, index: int, count: int) -> bytes:
        """The dtype's name follows the values, since one GPU keeps bf16 where another keeps f16."""
        page = state.view(count, -1)[index].cpu().view(torch.uint8)
        return page.numpy().tobytes() + str(state.dtype).encode()

    def write_page(self, state: Tensor, index: int, count: int, data: memoryview) -> None:
        page = state.view(count, -1)[index]
        if data[page.nbytes :] != str(state.dtype).encode():
            raise ValueError(f"the data is not a page of {page.numel()} values of {state.dtype}")
        page.copy_(torch.frombuffer(bytearray(data[: page.nbytes]), dtype=state.dtype))

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)

    def release_memory(self) -> None:
        if self.device == "mps":
            torch.mps.empty_cache()
        elif self.device != "cpu":
            torch.cuda.empty_cache()
