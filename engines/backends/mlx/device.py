"""Finds MLX's devices, and opens one."""

import os
import threading
import weakref
from collections.abc import Callable

import mlx.core as mx

from engines.backends.interface import Accelerator, Backend
from engines.backends.mlx.arithmetic import CPU_ARITHMETIC, METAL_ARITHMETIC
from engines.backends.mlx.fusion import disable_fusion
from engines.backends.mlx.ops import MlxOps
from engines.errors import DeviceError

CPU = "cpu"
METAL = "mps"
CACHE_SHARE = 16  # MLX may keep freed buffers up to one part in so many of the GPU's memory

# MLX has one default device for the whole process, so only one thread can take turns at two.
_opened: weakref.WeakKeyDictionary[MlxOps, tuple[str, threading.Thread]] = weakref.WeakKeyDictionary()


def device_names() -> list[str]:
    if not hasattr(mx.fast, "gated_delta_update"):
        raise DeviceError("the installed MLX is too old; upgrade it with `pip install --upgrade mlx`")
    if mx.metal.is_available() and mx.device_count(mx.gpu):
        return [CPU, METAL]
    return [CPU]


def describe_metal() -> Accelerator:
    """The GPU's memory is as much of the host's as macOS lets it keep resident."""
    total = _working_set()
    free = max(0, total - mx.get_active_memory())
    return Accelerator(METAL, free, total, uuid=None, description=str(mx.device_info(mx.gpu)["device_name"]))


def open_ops(device: str, host: Callable[[], Backend]) -> MlxOps:
    """Raises DeviceError while another thread has MLX's other device open."""
    thread = threading.current_thread()
    for other_device, other_thread in _opened.values():
        if other_device != device and other_thread is not thread and other_thread.is_alive():
            raise DeviceError(f"MLX can't compute on {device} and {other_device} at once")
    # The newest GPUs would otherwise round the inputs of f32 products. MLX reads this at its first product.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    if device == METAL:
        _limit_memory()
    else:
        disable_fusion()
    ops = MlxOps(METAL_ARITHMETIC if device == METAL else CPU_ARITHMETIC, host)
    _opened[ops] = (device, thread)
    return ops


def release_memory() -> None:
    mx.synchronize()  # Metal holds a command's buffers until it has finished
    mx.clear_cache()


def _limit_memory() -> None:
    working_set = _working_set()
    # macOS would otherwise page weights out between two frames.
    mx.set_wired_limit(working_set)
    # Beyond this, MLX waits for a frame's earlier layers to free their working space before it starts on more.
    mx.set_memory_limit(working_set)
    mx.set_cache_limit(working_set // CACHE_SHARE)


def _working_set() -> int:
    return int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])
