"""RoPE from tables that the host makes once for a batch. MLX's own takes one set of frequencies for all rows."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engines.backends.mlx.elementwise import Elementwise
from engines.backends.mlx.frame import Frame
from engines.backends.ops import Heads, Rotary
from engines.batch import Batch


def prepare_rope(
    heads: Heads, rotary: Rotary, batch: Batch, elementwise: Elementwise, frame: Frame
) -> Callable[[mx.array], mx.array]:
    """Each dimension becomes itself times a cosine, plus its partner times a signed sine."""
    by_span = np.stack([rotary.frequencies_for(span) for span in batch.spans])
    frequencies = by_span.repeat([span.count for span in batch.spans], axis=0)
    angles = np.array(batch.positions(), np.float32)[:, None, None] * frequencies[:, None]
    pairs = angles.shape[2]
    cosines = np.cos(angles) * np.float32(rotary.scale)
    sines = np.sin(angles) * np.float32(rotary.scale)
    unrotated = np.zeros((len(angles), 1, heads.dim - 2 * pairs), np.float32)
    cos = frame.input(np.concatenate([cosines, cosines, unrotated], axis=2))  # [rows, 1, dim]
    sin = frame.input(np.concatenate([-sines, sines, unrotated], axis=2))

    scales = rotary.query_scales(batch)
    head_scales = None
    if scales is not None:
        is_query = _head_numbers(heads) < heads.queries
        head_scales = frame.input(np.where(is_query, scales[:, None], np.float32(1)))
    frame.preparation.note(heads, pairs)
    pairing = functools.cache(functools.partial(_pairing, heads, pairs))  # a replay never needs it

    def rope(qkv: mx.array) -> mx.array:
        partners, rotated = pairing()
        by_head = mx.unflatten(qkv, 1, (-1, heads.dim))
        by_head = elementwise.rotate(by_head, mx.take(by_head, partners, axis=2), cos, sin, rotated)
        if head_scales is not None:
            by_head = by_head * head_scales
        return by_head.flatten(1)

    return rope


def _pairing(heads: Heads, pairs: int) -> tuple[mx.array, mx.array]:
    """Returns each dimension's partner, and says for [heads, dim] what is rotated."""
    dimensions = np.arange(heads.dim, dtype=np.int32)
    rotated: NDArray[Any] = (_head_numbers(heads) < heads.rotated) & (dimensions < 2 * pairs)
    return mx.array((dimensions + pairs) % (2 * pairs)), mx.array(rotated)


def _head_numbers(heads: Heads) -> NDArray[np.integer]:
    return np.arange(heads.qkv_width // heads.dim)[:, None]
