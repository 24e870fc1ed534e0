"""Turns hidden states into torch's tensors and back, for code that is written in torch."""

import torch
from torch import Tensor

from engines.backends.sizes import CORE, TORCH
from engines.buffers import HiddenStates

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def tensor_backend(backend: str) -> str:
    """Returns the backend whose sizes hold for code that is written in torch. ggml and MLX leave it to torch."""
    return CORE if backend == CORE else TORCH


def to_tensor(hidden: HiddenStates) -> Tensor:
    """Returns a copy on the CPU, as [rows, width] in the sender's dtype."""
    dtype = _DTYPES[hidden.dtype]
    if not hidden.data:
        return torch.empty(0, hidden.width, dtype=dtype)
    return torch.frombuffer(bytearray(hidden.data), dtype=dtype).view(-1, hidden.width)


def to_hidden_states(tensor: Tensor) -> HiddenStates:
    """Copies [rows, width] from any device, and keeps its dtype."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return HiddenStates(_NAMES[tensor.dtype], tensor.shape[1], data)
