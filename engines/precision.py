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


class GgufType(StrEnum):
    """GGUF's types that the kernels run as they are. Nothing here quantizes to them."""

    Q4_K = "Q4_K"
    Q5_K = "Q5_K"
    Q6_K = "Q6_K"
    Q2_K = "Q2_K"
    Q3_K = "Q3_K"
    Q4_1 = "Q4_1"
    Q5_0 = "Q5_0"
    Q5_1 = "Q5_1"
    IQ4_NL = "IQ4_NL"
    IQ4_XS = "IQ4_XS"
    MXFP4 = "MXFP4"
    IQ1_S = "IQ1_S"
    IQ1_M = "IQ1_M"
    IQ2_XXS = "IQ2_XXS"
    IQ2_XS = "IQ2_XS"
    IQ2_S = "IQ2_S"
    IQ3_XXS = "IQ3_XXS"
    IQ3_S = "IQ3_S"

    @property
    def quantized(self) -> bool:
        return True


Format = Precision | GgufType
FORMATS: tuple[Format, ...] = (*Precision, *GgufType)  # in the order of the C core's `Format`

# In place of a precision, for a checkpoint that is quantized already.
AS_STORED: Final = "gguf2"  # each tensor keeps its own type
FIRST_TYPES: Final = "gguf"  # only the types that first had kernels do, and the others are held as q8
StoragePrecision = Precision | Literal["gguf2", "gguf"]

# A checkpoint of one of these tools is held AS_STORED, under the tool's name.
QUANTIZING_TOOLS = ("awq", "compressed-tensors", "fp8", "gptq", "mlx")
CONVERTED = "-to-q8"  # follows that name if some of its matrices fit no format exactly


def storage_precision(name: str) -> StoragePrecision:
    """Returns how weights are held at the precision that a model's record names."""
    if name == FIRST_TYPES:
        return FIRST_TYPES
    if name == AS_STORED or name.removesuffix(CONVERTED) in QUANTIZING_TOOLS:
        return AS_STORED
    return Precision(name)
