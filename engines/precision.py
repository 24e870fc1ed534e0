"""How a model's weights are held."""

from enum import StrEnum
from typing import Final, Literal


class Precision(StrEnum):
    """What a user can ask for, from largest to smallest."""

    F32 = "f32"
    BF16 = "bf16"
    Q8 = "q8"
    Q4 = "q4"

    @property
    def quantized(self) -> bool:
        return self in (Precision.Q8, Precision.Q4)


class KQuant(StrEnum):
    """GGUF's types that the kernels run as they are. Nothing here quantizes to them."""

    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"

    @property
    def quantized(self) -> bool:
        return True


Format = Precision | KQuant
FORMATS: tuple[Format, ...] = (*Precision, *KQuant)  # in the order of the C core's `Format`

AS_STORED: Final = "gguf"  # in place of a precision: each tensor keeps the GGUF's own type
StoragePrecision = Precision | Literal["gguf"]
