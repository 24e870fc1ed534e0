"""Keeps `mx.compile` from fusing kernels, which only MLX's C++ interface can ask for."""

import ctypes
import os

import mlx.core as mx

SET_COMPILE_MODE = "_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"  # mlx::core::set_compile_mode
NO_FUSE = 2  # of mlx::core::CompileMode


def disable_fusion() -> None:
    """It holds for the whole process. The CPU device would run g++ for each fused kernel, in the middle of a frame."""
    if "MLX_DISABLE_COMPILE" in os.environ:
        return
    set_mode = getattr(ctypes.CDLL(mx.__file__), SET_COMPILE_MODE, None)
    if set_mode is None:
        mx.disable_compile()  # each frame then runs its layers
    else:
        set_mode(NO_FUSE)
