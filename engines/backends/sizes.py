"""The memory that weights take on each backend. A node works these out for backends that it lacks, too."""

import math

from engines.formats.matrix import BITS, GROUP, blocks_shape
from engines.precision import Format

CORE = "core"
TORCH = "torch"
UNPACK_WEIGHTS = 1 << 25  # the most that torch's operations unpack at once


def reads_in_place(backend: str) -> bool:
    """Says whether the backend computes on a matrix where it is stored, and so makes no copy of it."""
    return backend == CORE


def matrix_bytes(form: Format, outputs: int, inputs: int, backend: str) -> int:
    """Returns the bytes that a matrix takes once that backend has loaded it."""
    if form.quantized and not reads_in_place(backend):
        return packed_bytes(form, outputs, inputs)
    return math.prod(blocks_shape(form, outputs, inputs))


def packed_bytes(form: Format, outputs: int, inputs: int) -> int:
    """Returns the bytes of a quantized matrix on torch's packed matmul.

    A plane has 16 bytes of nibbles, a 16-bit scale and a 16-bit zero for each group.
    """
    planes = 1 if BITS[form] == 4 else 2
    return planes * (outputs + -outputs % 32) * -(-inputs // GROUP) * (GROUP // 2 + 4)


def scratch_bytes(stored: int, weights: int, backend: str) -> int:
    """Returns what a backend needs for a moment to load a matrix: the stored bytes, and a slice unpacked."""
    return 0 if reads_in_place(backend) else stored + 8 * min(weights, UNPACK_WEIGHTS)
