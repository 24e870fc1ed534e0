"""Paged attention for a whole batch through torch's fused kernel.

Sequences of like shape are padded to one bucket, and a bucket is one call. A batch needs more
than one bucket only to keep the gathered KV and the scores within the working space.
"""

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
    """Consecutive rows of one span."""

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
        positions = torch.from_numpy((lengths - counts + queries).repeat(sharing, 1)).to(device)
        self.rows = torch.from_numpy(rows).to(device)
        self.places = torch.from_numpy(places).to(device)
        self.real = torch.from_numpy(real).to(device)
        self.real_rows = torch.from_numpy(rows.ravel()[real]).to(device)
        self.mask = visible(heads, positions[:, None], places.shape[1])


def _pieces(batch: Batch, window: int) -> list[_Piece]:
    pieces = []
    row = 0
    for span in batch.spans:
        seen = cache_rows(span)
        step = max(1, SCORE_PAIRS // span.end)
        for start in range(0, span.count, step):
            count = min(step, span.count - start)
            first = max(0, span.position + start + 1 - window) if window else 0
            pieces.append(_Piece(row + start, count, seen[first : span.position + start + count]))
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
            stored = from_stored(cache[bucket.places], heads.dim, qkv.dtype).permute(2, 0, 3, 1, 4)
            keys = stored[0]
            values = stored[-1]
            if heads.cap or sinks is not None:  # the fused kernel has neither
                mixed = _weights(heads, q, keys, bucket.mask, sinks) @ values
            else:
                mixed = scaled_dot_product_attention(q, keys, values, bucket.mask, scale=heads.scale)
            padded = mixed.unflatten(2, (-1, sharing)).transpose(1, 2).reshape(-1, out.shape[1])
            out[bucket.real_rows] = padded[bucket.real]
        return out

    return attend
