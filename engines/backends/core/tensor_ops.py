"""The C core's matrix products, on torch's tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from engines.backends.core.ops import CoreOps
from engines.backends.sizes import CORE
from engines.formats.matrix import Matrix


class CoreTensorOps:
    backend = CORE
    device = torch.device("cpu")

    def __init__(self, ops: CoreOps) -> None:
        self._ops = ops

    def activation_dtype(self, exact: bool) -> torch.dtype:
        return torch.float32

    def linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        multiply = self._ops.linear(matrix)

        def linear(x: Tensor) -> Tensor:
            # torch allocates the result, because its own kernels' bits can depend on an array's alignment.
            out = torch.empty(x.shape[0], matrix.outputs, dtype=torch.float32, device=self.device)
            multiply(x.detach().numpy(), out=out.numpy())
            return out

        return linear

    def expert_linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        return self.linear(matrix)
