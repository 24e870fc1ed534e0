"""Libraries with pretended GPUs, which compute on the oracle. A trial's child process can import them."""

import os
import sys
import threading
from dataclasses import dataclass, field

import torch

from cluster.machine.choice.process import CallFailed, CallHung
from engines.backends.interface import Accelerator, Measurement
from engines.backends.libraries import Library
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.ops import TorchOps

GIB = 1 << 30


def speed(gigabytes, prompt=10):
    rate = gigabytes * 1e9
    return Measurement(rate, rate, rate, prompt * rate)


@dataclass
class Gpu:
    gigabytes: float = 300  # a second
    fault: str = ""  # "wrong", "no kernel", "busy", "abort" or "hang"
    address: str = ""
    description: str = "Some GPU"
    shares_ram: bool = False
    free: int = 10 * GIB
    total: int = 12 * GIB


class _Ops(TorchOps):
    def __init__(self, fault):
        super().__init__(torch.device("cpu"))
        self.fault = fault

    def gate(self, gate_up, gelu):
        if self.fault == "no kernel":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if self.fault == "abort":
            print("ggml.c:1: GGML_ASSERT(sound) failed", file=sys.stderr, flush=True)
            os.abort()
        if self.fault == "hang":
            threading.Event().wait()
        result = super().gate(gate_up, gelu)
        return -result if self.fault == "wrong" else result


@dataclass(frozen=True)
class PretendedLibrary(Library):
    """It stands for its backend's class too."""

    gpus: dict = field(default_factory=dict)
    listing_error: str = ""
    calls: list = field(default_factory=list)  # each one's kind, device and thread

    def load(self):
        return self

    def gpu_apis(self):
        return {"cuda"}

    def devices(self):
        if self.listing_error:
            raise RuntimeError(self.listing_error)
        return list(dict.fromkeys(["cpu", *self.gpus]))

    def describe(self, device):
        self.calls.append(("describe", device, threading.current_thread().name))
        gpu = self.gpus[device]
        if gpu.fault == "busy":
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        uuid = None if gpu.shares_ram else gpu.address or device
        return Accelerator(device, gpu.free, gpu.total, uuid, gpu.description, gpu.address)

    def __call__(self, device, threads):
        self.calls.append(("open", device, threading.current_thread().name))
        gpu = self.gpus.get(device, Gpu())
        backend = TorchBackend(_Ops(gpu.fault))
        backend.name = backend.kernels = self.backend
        backend.device = device
        backend.measure = lambda: speed(gpu.gigabytes)
        return backend


def library(backend, gpus, listing_error=""):
    return PretendedLibrary(backend, backend, "tests", ("cuda", "mps", "vulkan"), gpus, listing_error)


class InProcess:
    """In place of `TrialProcess`, whose child takes seconds to start."""

    async def call(self, seconds, function, library, *arguments):
        is_trial = function.__name__ == "try_device"
        if is_trial:
            library.calls.append(("trial", arguments[0], ""))
            if library.gpus.get(arguments[0], Gpu()).fault == "hang":
                raise CallHung("it gave no answer")
        try:
            return function(library, *arguments)
        except RuntimeError as error:
            raise CallFailed(str(error)) from None

    async def close(self):
        """There is no process to end."""
