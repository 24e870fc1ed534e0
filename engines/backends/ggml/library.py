"""ggml's C interface, in the one build that has been tested."""

import ctypes
import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from typing import Any

from engines.errors import DeviceError

log = logging.getLogger(__name__)

PACKAGE = "llama_cpp"
PACKAGE_VERSION = "0.3.38"
GGML_VERSION = "1.0.0"

Tensor = int  # the address of a `ggml_tensor`

# `ggml_type`, which GGUF shares.
F32 = 0
F16 = 1
Q8_0 = 8
I8 = 24
I32 = 26

PREC_F32 = 10
PREC_BF16 = 15
ROPE_NEOX = 2
USAGE_WEIGHTS = 1
STATUS_ALLOC_FAILED = -2
DEVICE_CPU = 0
DEVICE_GPU = 1
DEVICE_IGPU = 2
LOG_ERROR = 4


class TensorFields(ctypes.Structure):
    """The start of `ggml_tensor`. Dimensions are listed innermost first, and there are always four."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int * 16),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("caps", c_bool * 5),
    )


_TYPES: dict[str, Any] = {
    "v": None,
    "p": c_void_p,
    "i": c_int,
    "l": c_int64,
    "z": c_size_t,
    "f": c_float,
    "b": c_bool,
    "s": c_char_p,
    "u": c_uint8,
    "P": InitParams,
}

# Each makes a tensor in a context. These are the arguments that follow the context, as letters of `_TYPES`.
_OPERATIONS = {
    "add": "pp",
    "add_id": "ppp",
    "argsort_top_k": "pi",
    "cast": "pi",
    "clamp": "pff",
    "concat": "ppi",
    "cont": "p",
    "div": "pp",
    "fill": "pf",
    "flash_attn_ext": "ppppfff",
    "flash_attn_ext_rows": "pppppfff",
    "gated_delta_net": "ppppppl",
    "geglu_split": "pp",
    "get_rows": "pp",
    "mul": "pp",
    "mul_mat": "pp",
    "mul_mat_id": "ppp",
    "new_tensor_4d": "illll",
    "pad_ext": "piiiiiiii",
    "permute": "piiii",
    "repeat_4d": "pllll",
    "reshape_4d": "pllll",
    "rms_norm": "pf",
    "rope_ext": "pppiiiffffff",
    "scale": "pf",
    "set_rows": "ppp",
    "sigmoid": "p",
    "silu": "p",
    "soft_max": "p",
    "soft_max_ext": "ppff",
    "softplus": "p",
    "ssm_conv": "pp",
    "sum_rows": "p",
    "swiglu_oai": "ppff",
    "swiglu_split": "pp",
    "tanh": "p",
    "transpose": "p",
    "view_4d": "pllllzzzz",
}

# The result comes first. These return at once, and so keep the GIL: to get it back can take milliseconds.
_QUICK = {
    **{name: f"pp{arguments}" for name, arguments in _OPERATIONS.items()},
    "backend_buffer_get_base": "pp",
    "backend_buffer_set_usage": "vpi",
    "backend_buft_get_alignment": "zp",
    "backend_dev_backend_reg": "pp",
    "backend_dev_buffer_type": "pp",
    "backend_dev_name": "sp",
    "backend_dev_supports_op": "bpp",
    "backend_dev_type": "ip",
    "backend_reg_get_proc_address": "pps",
    "backend_sched_get_buffer_size": "zpp",
    "backend_sched_get_n_splits": "ip",
    "backend_tensor_alloc": "ippp",
    "build_forward_expand": "vpp",
    "flash_attn_ext_add_sinks": "vpp",
    "free": "vp",
    "graph_overhead_custom": "zzb",
    "init": "pP",
    "is_contiguous": "bp",
    "log_set": "vpp",
    "nbytes": "zp",
    "new_graph_custom": "ppzb",
    "prec_set_acc": "bpi",
    "row_size": "zil",
    "set_output": "vp",
    "soft_max_add_sinks": "vpp",
    "tensor_overhead": "z",
    "version": "s",
}
_BLOCKING = {
    "backend_alloc_ctx_tensors_from_buft": "ppp",
    "backend_buffer_clear": "vpu",
    "backend_buffer_free": "vp",
    "backend_buft_alloc_buffer": "ppz",
    "backend_dev_count": "z",
    "backend_dev_get": "pz",
    "backend_dev_get_props": "vpp",
    "backend_dev_init": "pps",
    "backend_sched_alloc_graph": "bpp",
    "backend_sched_free": "vp",
    "backend_sched_graph_compute": "ipp",
    "backend_sched_new": "pppizbb",
    "backend_tensor_get": "vppzz",
    "backend_tensor_set": "vppzz",
}


def _log(level: int, text: bytes, _: int) -> None:
    severity = logging.WARNING if level == LOG_ERROR else logging.DEBUG
    log.log(severity, "%s", text.decode(errors="replace").rstrip())


_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_log)


class Ggml:
    """Its attributes are ggml's functions, without the prefix `ggml_`."""

    def __init__(self, files: list[ctypes.CDLL]) -> None:
        for signatures, prototype in ((_QUICK, ctypes.PYFUNCTYPE), (_BLOCKING, ctypes.CFUNCTYPE)):
            for name, letters in signatures.items():
                symbol = f"ggml_{name}"
                file = next((file for file in files if hasattr(file, symbol)), None)
                if file is None:
                    raise DeviceError(f"the installed ggml has no {symbol}, so it is not {GGML_VERSION}")
                setattr(self, name, prototype(*(_TYPES[letter] for letter in letters))((symbol, file)))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"ggml_{name} has no signature here")


def is_installed() -> bool:
    return importlib.util.find_spec(PACKAGE) is not None


@functools.cache
def library() -> Ggml:
    """Loads ggml. It raises DeviceError for any build but the tested one, whose structures we read and write."""
    try:
        package = importlib.import_module(PACKAGE)
        if package.__version__ != PACKAGE_VERSION:
            raise DeviceError(
                f"llama-cpp-python is {package.__version__}, and only {PACKAGE_VERSION} has been tested"
            )
        load = importlib.import_module(f"{PACKAGE}._ctypes_extensions").load_shared_library
        folder = Path(package.__path__[0]) / "lib"
        # Only Windows doesn't look for a symbol in a library's dependencies too.
        names = ["ggml", "ggml-base"] if sys.platform == "win32" else ["ggml"]
        loaded = Ggml([load(name, folder) for name in names])
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"llama-cpp-python can't be loaded: {error}") from None
    version = loaded.version().decode()
    if version != GGML_VERSION:
        raise DeviceError(f"ggml is {version}, and only {GGML_VERSION} has been tested")
    loaded.log_set(_LOG_CALLBACK, None)
    return loaded


def fields(tensor: Tensor) -> TensorFields:
    return TensorFields.from_address(tensor)


def shape(tensor: Tensor) -> list[int]:
    sizes: list[int] = TensorFields.from_address(tensor).ne[:]
    return sizes


def strides(tensor: Tensor) -> list[int]:
    """In bytes."""
    steps: list[int] = TensorFields.from_address(tensor).nb[:]
    return steps
