"""Paged attention for a whole batch through torch's fused kernel.

Sequences of like shape are padded to one bucket, whose KV is gathered once. A batch needs more than one bucket,
and a bucket more than one call, only to keep the gathered KV and the scores within the working space.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engines.backends.ops import Attend, Heads
from engines.backends.sizes import GATHER_TOKENS, SCORE_PAIRS
from engines.backends.torch.kv_rows import from_stored, to_stored
from engines.backends.torch.ops import cache_rows, page_check, softmax_with_sinks, visible
from engines.batch import Batch


@dataclass(frozen=True, eq=False)
class _Piece:
    """One span's rows."""

    first_row: int
    count: int
    seen: NDArray[np.int64]  # the cache rows that its queries see


class _Bucket:
    def __init__(self, pieces: list[_Piece], heads: Heads, device: torch.device) -> None:
        sharing = heads.queries // heads.kv
        counts = np.array([piece.count for piece in pieces])[:, None]
        lengths = np.array([len(piece.seen) for piece in pieces])[:, None]
        # Padding repeats a piece's last query and last position, so it never reads unwritten memory.
        queries = np.minimum(np.arange(counts.max()), counts - 1)
        rows = np.array([piece.first_row for piece in pieces])[:, None] + queries
        places = np.stack([np.pad(p.seen, (0, lengths.max() - len(p.seen)), mode="edge") for p in pieces])
        real = np.flatnonzero(np.arange(counts.max()) < counts)
        self.rows = torch.from_numpy(rows).to(device)
        self.places = torch.from_numpy(places).to(device)
        self.real = torch.from_numpy(real).to(device)
        self.real_rows = torch.from_numpy(rows.ravel()[real]).to(device)
        self._heads = heads
        positions = torch.from_numpy((lengths - counts + queries).repeat(sharing, 1)).to(device)
        self.queries_at_once = sharing * max(1, SCORE_PAIRS // places.size)
        self._positions = positions[:, None].split(self.queries_at_once, dim=2)
        self.is_one_call = len(self._positions) == 1
        self._kept_mask = self._mask(self._positions[0]) if self.is_one_call else None

    def masks(self) -> Iterator[Tensor]:
        """Yields each call's mask. Those of a long prompt would together outgrow the working space."""
        if self._kept_mask is None:
            yield from map(self._mask, self._positions)
        else:
            yield self._kept_mask

    def _mask(self, positions: Tensor) -> Tensor:
        return visible(self._heads, positions, self.places.shape[1])


def _pieces(batch: Batch, window: int) -> list[_Piece]:
    pieces = []
    row = 0
    for span in batch.spans:
        first = max(0, span.position + 1 - window) if window else 0
        pieces.append(_Piece(row, span.count, cache_rows(span)[first:]))
        row += span.count
    return pieces


def _group(pieces: list[_Piece]) -> list[list[_Piece]]:
    groups: list[list[_Piece]] = []
    for piece in sorted(pieces, key=lambda piece: (piece.count > 1, len(piece.seen))):
        if groups and (groups[-1][0].count > 1) == (piece.count > 1):
            gathered = (len(groups[-1]) + 1) * len(piece.seen)
            queries = max(other.count for other in (piece, *groups[-1]))
            if gathered <= GATHER_TOKENS and gathered * queries <= SCORE_PAIRS:
                groups[-1].append(piece)
                continue
        groups.append([piece])
    return groups


def _weights(heads: Heads, q: Tensor, keys: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
    scores = (q @ keys.mT).float()
    scores = (scores * (heads.scale / heads.cap)).tanh() * heads.cap if heads.cap else scores * heads.scale
    if sinks is not None:
        rows = q.shape[2] * heads.kv // heads.queries
        sinks = sinks.view(heads.kv, -1, 1).repeat(1, rows, 1)
    return softmax_with_sinks(scores.masked_fill(~mask, -torch.inf), sinks).to(q.dtype)


def _attend(heads: Heads, q: Tensor, stored: Tensor, mask: Tensor, sinks: Tensor | None) -> Tensor:
    keys = stored[0]
    values = stored[-1]
    if heads.cap or sinks is not None:  # the fused kernel has neither
        return _weights(heads, q, keys, mask, sinks) @ values
    return scaled_dot_product_attention(q, keys, values, mask, scale=heads.scale)


def _attend_bucket(heads: Heads, bucket: _Bucket, q: Tensor, cache: Tensor, sinks: Tensor | None) -> Tensor:
    stored = from_stored(cache[bucket.places], heads.dim, q.dtype).permute(2, 0, 3, 1, 4)
    if bucket.is_one_call:
        return _attend(heads, q, stored, next(bucket.masks()), sinks)
    stored = stored.contiguous()  # or some kernels would copy it for each call
    calls = zip(q.split(bucket.queries_at_once, dim=2), bucket.masks(), strict=True)
    return torch.cat([_attend(heads, some, stored, mask, sinks) for some, mask in calls], dim=2)


def batched_attention(heads: Heads, batch: Batch, device: torch.device) -> Attend[Tensor]:
    sharing = heads.queries // heads.kv
    check_pages = page_check(batch)
    buckets = [_Bucket(group, heads, device) for group in _group(_pieces(batch, heads.window))]
    written = torch.from_numpy(np.concatenate([cache_rows(s)[s.position :] for s in batch.spans])).to(device)

    def attend(qkv: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        check_pages(cache)
        split = qkv.unflatten(1, (-1, heads.dim))
        if not heads.borrows_kv:
            cache[written] = to_stored(split[:, heads.queries :].unflatten(1, (-1, heads.kv)), cache.dtype)
        queries = split[:, : heads.queries].unflatten(1, (heads.kv, sharing))
        out = qkv.new_empty(len(qkv), heads.queries * heads.dim)
        for bucket in buckets:
            # The heads that share a KV head go in as more rows of it, so KV is never repeated.
            q = queries[bucket.rows].transpose(1, 2).flatten(2, 3)  # [pieces, kv, rows * sharing, dim]
            mixed = _attend_bucket(heads, bucket, q, cache, sinks)
            padded = mixed.unflatten(2, (-1, sharing)).transpose(1, 2).reshape(-1, out.shape[1])
            out[bucket.real_rows] = padded[bucket.real]
        return out

    return attend
