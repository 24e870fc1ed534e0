"""The memory that weights and KV take on each backend. A node works these out for backends that it lacks, too."""

import math

from engines.backends.mlx import sizes as mlx_sizes
from engines.backends.ops import Heads
from engines.formats.layouts import fits_nibbles
from engines.formats.matrix import GROUP, blocks_shape
from engines.precision import Format

CORE = "core"
GGML = "ggml"
MLX = "mlx"
TORCH = "torch"

LANES = 16  # the C core pads a head's dimensions to a multiple of this
UNPACK_WEIGHTS = 1 << 25  # the most that torch's operations unpack at once
# torch's attention works within these.
GATHER_TOKENS = 1 << 14  # positions gathered at once, unless one sequence is longer
SCORE_PAIRS = 1 << 19  # queries times positions, for each head


def reads_in_place(backend: str) -> bool:
    """Says whether the backend computes on a matrix where it is stored, and so makes no copy of it."""
    return backend == CORE


def records_graphs(backend: str) -> bool:
    """Says whether the backend runs a frame as one graph, so that each result that the host waits for costs time."""
    return backend in (GGML, MLX)


def tensor_backend(backend: str) -> str:
    """Names the backend whose sizes hold for that one's `tensor_ops`."""
    return TORCH if records_graphs(backend) else backend


def matrix_bytes(form: Format, outputs: int, inputs: int, backend: str) -> int:
    """Returns the bytes that a matrix takes once that backend has loaded it."""
    if backend == MLX:
        return mlx_sizes.matrix_bytes(form, outputs, inputs)
    if form.quantized and backend not in (CORE, GGML):
        return packed_bytes(form, outputs, inputs)
    return math.prod(blocks_shape(form, outputs, inputs))


def packed_bytes(form: Format, outputs: int, inputs: int) -> int:
    """Returns the bytes of a quantized matrix on torch's packed matmul.

    A plane has 16 bytes of nibbles, a 16-bit scale and a 16-bit zero for each group.
    """
    planes = 1 if fits_nibbles(form) else 2
    return planes * (outputs + -outputs % 32) * -(-inputs // GROUP) * (GROUP // 2 + 4)


def padded_dim(heads: Heads) -> int:
    return -(-heads.dim // LANES) * LANES


def kv_token_bytes(heads: Heads, exact: bool) -> int:
    """Returns the bytes of one position's keys and values in one layer. No backend takes more."""
    return heads.kv_vectors * heads.kv * padded_dim(heads) * (4 if exact else 2)


def q8_vector_bytes(dim: int) -> int:
    """Returns the bytes of one key or value in q8: a level for each dimension, and an f16 scale for each group."""
    return dim + 2 * -(-dim // GROUP)


def q8_token_bytes(heads: Heads) -> int:
    """Like `kv_token_bytes`, for KV in q8."""
    return heads.kv_vectors * heads.kv * q8_vector_bytes(padded_dim(heads))


def attention_scratch_bytes(heads: Heads, context: int, exact: bool, backend: str) -> int:
    """Returns the working space of attention, which the C core does without."""
    if backend == CORE:
        return 0
    gathered = 2 * max(GATHER_TOKENS, context) * kv_token_bytes(heads, exact)
    return gathered + 12 * SCORE_PAIRS * heads.queries


def head_linear_scratch_bytes(weights: int, backend: str) -> int:
    """Returns the working space of `Ops.head_linear`, where torch unpacks all of the stack for each call."""
    return 12 * weights if backend == TORCH else 0


def scratch_bytes(stored: int, weights: int, backend: str) -> int:
    """Returns what a backend needs for a moment to load a matrix: the stored bytes, and a slice unpacked."""
    return 0 if reads_in_place(backend) else stored + 8 * min(weights, UNPACK_WEIGHTS)
