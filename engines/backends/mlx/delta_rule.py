"""Takes one sequence's state through some tokens of a gated delta net."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from engines.backends.delta_net import DeltaHeads

CHUNK_TOKENS = 64
# So many go through MLX's own operation. For shapes that Metal has no kernel for, it takes several steps a token.
STEPPED_TOKENS = 8


class Tokens(NamedTuple):
    """The inputs of the delta rule, each of [tokens, heads, ...]."""

    queries: mx.array
    keys: mx.array
    values: mx.array
    log_decays: mx.array
    betas: mx.array

    def rows(self, first: int, count: int) -> "Tokens":
        return Tokens(*(each[first : first + count] for each in self))


def advance(heads: DeltaHeads, state: mx.array, tokens: Tokens) -> tuple[mx.array, mx.array]:
    """Returns the outputs as [tokens, value heads, value_dim], and the new state."""
    queries, keys, values, log_decays, betas = tokens
    copies = heads.values // heads.keys
    if heads.tiled:
        queries = mx.tile(queries, (1, copies, 1))
        keys = mx.tile(keys, (1, copies, 1))
    if len(values) <= STEPPED_TOKENS:
        out, state = mx.fast.gated_delta_update(
            queries[None], keys[None], values[None], mx.exp(log_decays)[None], betas[None], state
        )
        return out[0], state
    if not heads.tiled:
        queries = mx.repeat(queries, copies, axis=1)
        keys = mx.repeat(keys, copies, axis=1)
    by_token = (queries, keys, values, log_decays[:, :, None], betas[:, :, None])
    out, state = _advance_by_chunks(state[0], *map(_in_chunks, by_token))
    return out.swapaxes(1, 2).flatten(0, 1)[: len(values)], state[None]


def _in_chunks(x: mx.array) -> mx.array:
    """[tokens, heads, n] -> [chunks, heads, CHUNK_TOKENS, n]. A token of zeros leaves the state as it is."""
    padded = mx.pad(x, [(0, -len(x) % CHUNK_TOKENS), (0, 0), (0, 0)])
    return mx.unflatten(padded, 0, (-1, CHUNK_TOKENS)).swapaxes(1, 2)


def _advance_by_chunks(
    state: mx.array,
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    log_decays: mx.array,
    betas: mx.array,
) -> tuple[mx.array, mx.array]:
    """A token writes its value, less what its key recalls from the state and from the chunk's earlier writes.

    That makes a chunk's writes the solution of a triangular system. Its matrix doesn't depend on the state, so all
    the chunks' are inverted at once.
    """
    since_start = mx.cumsum(log_decays, axis=2)
    left = mx.exp(since_start)  # of the state, at each token
    # This is what a token has left of an earlier one's write.
    between = mx.tril(mx.exp(mx.minimum(since_start - since_start.swapaxes(2, 3), 0)))
    inverses = _inverse_with_unit_diagonal(betas * between * (keys @ keys.swapaxes(2, 3)))
    fresh_writes = inverses @ (betas * values)
    recalling = inverses @ (betas * left * keys)
    reading = left * queries
    overlaps = between * (queries @ keys.swapaxes(2, 3))
    lasting_keys = keys * between[:, :, -1, :, None]
    outputs = []
    for chunk in range(len(values)):
        by_key = state.swapaxes(1, 2)
        writes = fresh_writes[chunk] - recalling[chunk] @ by_key
        outputs.append(reading[chunk] @ by_key + overlaps[chunk] @ writes)
        state = state * left[chunk, :, -1:] + writes.swapaxes(1, 2) @ lasting_keys[chunk]
    return mx.stack(outputs), state


def _inverse_with_unit_diagonal(matrices: mx.array) -> mx.array:
    """Inverts the identity plus the part of each matrix below its diagonal. MLX has no solver on Metal.

    The inverse of [[A, 0], [C, B]] is [[A', 0], [-B' C A', B']], so each step doubles the inverted diagonal blocks.
    """
    indexes = np.arange(CHUNK_TOKENS)
    inverses = mx.eye(CHUNK_TOKENS)
    size = 1
    while size < CHUNK_TOKENS:
        blocks = indexes // size
        corners = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverses = inverses - inverses @ (matrices * mx.array(corners)) @ inverses
        size *= 2
    return inverses
