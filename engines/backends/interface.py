"""What the engines and the cluster ask of a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engines.backends.layout import Layout
from engines.backends.ops import Ops
from engines.formats.matrix import Matrix
from engines.precision import Format


@dataclass(frozen=True)
class Measurement:
    """A device's speed on its own kernels."""

    # Bytes of weights a second, for one token.
    q4: float
    q8: float
    dense: float
    prompt: float  # the same at q4, for each token of a long chunk
    layer_seconds: float = 0  # what a layer takes beside reading its weights
    disturbed: bool = False  # something else had the device for part of the time


@dataclass(frozen=True)
class Accelerator:
    """A device beside the CPU, as one backend sees it."""

    name: str
    free: int
    total: int
    uuid: str | None  # None when its memory is the host's own
    description: str = ""  # its maker's name for it
    pci_address: str = ""  # as "0000:01:00.0", where the backend knows it


class TensorOps(Protocol):
    """A backend's matrix products, for the engines that are written in torch."""

    @property
    def backend(self) -> str:
        """The backend's name."""

    @property
    def device(self) -> torch.device: ...

    def activation_dtype(self, exact: bool) -> torch.dtype:
        """The dtype that the products take and give. `exact` is true at `:f32`."""

    def linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        """Loads the matrix, and returns x -> x @ matrix.T for contiguous [rows, inputs]."""

    def expert_linear(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        """Like `linear`, for an expert in a cache. Unless the backend reads in place, it makes a copy."""


class Backend(Protocol):
    """One device. It is opened, and then only ever used, on that device's thread."""

    @property
    def name(self) -> str:
        """The kind of backend, by which a model's costs are listed: a name of `sizes.py`."""

    @property
    def device(self) -> str:
        """For example "cpu", "cuda:0" or "mps"."""

    @property
    def kernels(self) -> str:
        """What status shows, for example "avx512" or "torch"."""

    @property
    def ops(self) -> Ops[Any]: ...

    @property
    def tensor_ops(self) -> TensorOps: ...

    @property
    def layout(self) -> Layout | None:
        """How it wants matrices, or None if it takes the stored blocks."""

    @staticmethod
    def devices() -> list[str]:
        """Lists the devices of this machine that this kind of backend can use. It opens none of them.

        There are none if its library is not installed. One that is installed but unusable is a DeviceError.
        """

    def supports(self, form: Format) -> bool:
        """Says whether it can multiply by weights of that format."""

    def measure(self) -> Measurement:
        """Times the device, in about a third of a second."""

    def read_page(self, state: Any, index: int, count: int) -> bytes:
        """Copies out one of the `count` pages or cells of a layer's state, in a form of this kind of backend's."""

    def write_page(self, state: Any, index: int, count: int, data: memoryview) -> None:
        """The inverse of `read_page`. It raises ValueError if the data has another size or type."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def release_memory(self) -> None:
        """Hands back to the system what an allocator kept after weights or pages were dropped."""
