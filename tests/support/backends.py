"""Every backend on every device that it lists, as parameters with ids such as `ggml-vulkan:0`."""

import functools
import importlib

import pytest
import torch

from engines.backends.core.backend import CoreBackend
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.errors import DeviceError
from tests.support.shards import core_backend

OPTIONAL = {"ggml": "GgmlBackend", "mlx": "MlxBackend"}
NAMES = ("core", "torch", *OPTIONAL)


def _class_of(name):
    if name in OPTIONAL:
        return getattr(importlib.import_module(f"engines.backends.{name}.backend"), OPTIONAL[name])
    return CoreBackend if name == "core" else TorchBackend


@functools.cache
def opened(name, device):
    """One backend serves all the tests, as one serves all of a node's models."""
    if name == "core":
        return core_backend()
    if name == "torch":
        return TorchBackend(DeviceOps(torch.device(device)))
    return _class_of(name)(device, 1)


def _case(name, device, *marks):
    return pytest.param((name, device), id=f"{name}-{device}", marks=marks)


def _cases(name):
    try:
        devices = _class_of(name).devices()
    except ModuleNotFoundError as error:
        return [_case(name, "cpu", pytest.mark.skip(reason=f"the {name} backend can't be imported: {error}"))]
    except DeviceError:  # It is installed but unusable, so its tests fail with the reason when they open it.
        return [_case(name, "cpu")]
    absent = pytest.mark.skipif("cpu" not in devices, reason=f"the {name} backend is not installed")
    others = [_case(name, device, pytest.mark.gpu) for device in devices if device != "cpu"]
    return [_case(name, "cpu", absent), *others]


BACKENDS = [case for name in NAMES for case in _cases(name)]
