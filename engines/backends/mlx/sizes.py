"""The form in which MLX holds each format of weights, and the memory that it takes."""

import math

from engines.formats.layouts import GROUP, PANEL
from engines.formats.matrix import DENSE_DTYPES, blocks_shape
from engines.precision import Format, GgufType, Precision

# The bits of a level in MLX's affine mode, where a weight is level * scale + bias.
# Q2_K, Q3_K and IQ1 to IQ3 are left out. They are chosen to save memory, and a form that kept their values would
# take two to six times as much.
AFFINE_BITS: dict[Format, int] = {
    Precision.Q4: 4,
    GgufType.Q4_1: 4,
    GgufType.Q4_K: 4,
    GgufType.Q5_0: 5,
    GgufType.Q5_1: 5,
    GgufType.Q5_K: 5,
    Precision.Q8: 8,
    GgufType.IQ4_NL: 8,  # its 16 levels are unevenly spaced bytes
    GgufType.IQ4_XS: 8,
    GgufType.Q6_K: 8,  # it is requantized, since it has two scales for each of MLX's groups
}
SUPPORTED = frozenset([*DENSE_DTYPES, *AFFINE_BITS, GgufType.MXFP4])


def group_bytes(form: Format) -> tuple[int, ...]:
    """Returns what a group takes in each of a matrix's arrays: the weights or levels, any scales, and any biases."""
    if form in DENSE_DTYPES:
        return (GROUP * DENSE_DTYPES[form].itemsize,)
    if form is GgufType.MXFP4:
        return (GROUP // 2, 1)
    return (GROUP * AFFINE_BITS[form] // 8, 2, 2)


def matrix_bytes(form: Format, outputs: int, inputs: int) -> int:
    """Returns the bytes of a loaded matrix. One that MLX can't hold stays on the C core, as it is stored."""
    if form not in SUPPORTED:
        return math.prod(blocks_shape(form, outputs, inputs))
    return (outputs + -outputs % PANEL) * -(-inputs // GROUP) * sum(group_bytes(form))
