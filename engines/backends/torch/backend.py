"""Any device that torch can use."""

import torch

from engines.backends.errors import is_out_of_memory
from engines.backends.interface import Measurement
from engines.backends.probe import probe
from engines.backends.sizes import TORCH
from engines.backends.torch.ops import TorchOps
from engines.precision import FORMATS, Format


class TorchBackend:
    name = TORCH
    kernels = "torch"

    def __init__(self, ops: TorchOps) -> None:
        self.device = str(ops.device)
        self.ops = ops
        self.tensor_ops = ops

    def supports(self, form: Format) -> bool:
        return form in FORMATS

    def measure(self) -> Measurement:
        return probe(self.ops)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)

    def release_memory(self) -> None:
        if self.device == "mps":
            torch.mps.empty_cache()
        elif self.device != "cpu":
            torch.cuda.empty_cache()
