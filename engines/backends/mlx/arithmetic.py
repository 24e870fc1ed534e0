"""What differs between Metal and MLX's CPU device."""

from dataclasses import dataclass

import mlx.core as mx

from engines.backends.mlx.elementwise import Elementwise


@dataclass(frozen=True)
class Arithmetic:
    """Activations are f32 on either device, since f16 would overflow in some models' residuals."""

    device: mx.DeviceType
    # Products take 16-bit inputs where their weights or KV have 16 bits. MLX would otherwise convert those for each
    # call. Metal still sums in f32, whereas the CPU device would sum in 16 bits.
    half: bool
    elementwise: Elementwise


METAL_ARITHMETIC = Arithmetic(mx.gpu, half=True, elementwise=Elementwise(compiled=True))
CPU_ARITHMETIC = Arithmetic(mx.cpu, half=False, elementwise=Elementwise(compiled=False))
