"""Where a layer runs when its device's backend has no kernel for its weights."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.interface import Backend
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.ops import TorchOps
from engines.precision import Format


@runtime_checkable
class FallsBack(Protocol):
    """A backend that doesn't support every format."""

    @property
    def fallback(self) -> Callable[[], Backend]:
        """The function gives the backend that takes the other formats. It is used on this one's thread."""


@dataclass(frozen=True)
class Fallback:
    """The backend that a part runs on in place of its device's own."""

    backend: Backend
    formats: frozenset[Format]  # that the device's own lacks, in the part or in one that shares its state


def backend_of(part: str, fallbacks: Mapping[str, Fallback], own: Backend) -> Backend:
    """Returns the backend that runs the part, on a device whose own backend is `own`."""
    return fallbacks[part].backend if part in fallbacks else own


def host_fallback(threads: int) -> Callable[[], Backend]:
    """Returns a function that gives a backend on the CPU. The first call opens it, since most models need none."""

    @functools.cache
    def opened() -> Backend:
        available = instruction_sets()
        if available:
            # A core of its own, since the CPU's thread may be in another at the same time.
            return CoreBackend(CoreOps(available[0], threads))
        return TorchBackend(TorchOps(torch.device("cpu")))

    return opened
