"""How a model's weights are held."""

from enum import StrEnum


class Precision(StrEnum):
    """From largest to smallest, which is also the order of the C core's `Format`."""

    F32 = "f32"
    BF16 = "bf16"
    Q8 = "q8"
    Q4 = "q4"

    @property
    def quantized(self) -> bool:
        return self in (Precision.Q8, Precision.Q4)
