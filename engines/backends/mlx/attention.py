"""Paged attention for a whole batch. MLX's own has no pages, so each bucket's KV is gathered for it."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from engines.backends.mlx.arithmetic import Arithmetic
from engines.backends.mlx.buckets import GATHER_STEP, REPLAYED_STEP, Bucket, buckets_of, places_of
from engines.backends.mlx.frame import Frame
from engines.backends.mlx.kv_cache import KvCache
from engines.backends.mlx.selection import selection
from engines.backends.ops import Heads
from engines.backends.sizes import SCORE_PAIRS
from engines.batch import Batch

# The limits of Metal's fused kernels. Beyond them, MLX keeps all of a call's scores in memory.
LARGEST_FUSED_DIM = 256
PREFILL_KERNEL_DIMS = (64, 72, 80, 96, 128)
DECODE_KERNEL_QUERIES = 8  # a call with no more goes to the kernel for decode
DECODE_KERNEL_ROWS = 32  # the most queries, times the heads that share a KV head, that it takes
# A replayed graph must gather the KV. Beyond so many consecutive positions, reading them in place matters more.
LONGEST_REPLAYED_RUN = 1024


@dataclass(frozen=True, eq=False)
class _Tile:
    """Some of a bucket's queries, which make one call."""

    queries: slice
    keys: slice
    mask: mx.array | str | None  # as MLX's attention takes it


class PagedAttention:
    """The function that `Ops.attention` returns."""

    def __init__(self, heads: Heads, batch: Batch, arithmetic: Arithmetic, frame: Frame) -> None:
        self._heads = heads
        self._frame = frame
        preparation = frame.preparation
        if any(span.count > DECODE_KERNEL_QUERIES for span in batch.spans):
            preparation.close()  # the kernel for prompts skips work only if it is told that the mask is causal
        buckets = buckets_of(batch, heads.window, REPLAYED_STEP if preparation.is_open else GATHER_STEP)
        if any(bucket.run and len(bucket.run) > LONGEST_REPLAYED_RUN for bucket in buckets):
            preparation.close()
        preparation.note(heads, *(bucket.rows.tobytes() for bucket in buckets))
        self._check_pages = preparation.for_each_pool(functools.partial(_check_pages, batch))
        self._declared = frame.declare_parts(())
        kind = _PaddedAttention if preparation.is_open else _ExactAttention
        self._buckets = [kind(heads, bucket, arithmetic, frame) for bucket in buckets]
        self._batch_order = selection(np.argsort(np.concatenate([bucket.rows.ravel() for bucket in buckets])))
        places = np.concatenate([places_of(span, span.position) for span in batch.spans])
        vectors = heads.kv_vectors * heads.kv
        self._written = frame.input((places[:, None] * vectors + np.arange(vectors, dtype=np.int32)).ravel())

    def __call__(self, qkv: mx.array, cache: KvCache, sinks: mx.array | None = None, /) -> mx.array:
        self._check_pages(cache.pages)
        self._frame.use(cache, self._declared)
        heads = self._heads
        query_width = heads.queries * heads.dim
        if not heads.borrows_kv:
            cache.store(self._written, qkv[:, query_width:].reshape(-1, heads.dim))
            self._frame.note_writes(cache.arrays)
        queries = qkv[:, :query_width]
        outputs: list[mx.array] = []
        for bucket in self._buckets:
            outputs.append(bucket(queries, cache, sinks, outputs[-1:]))
        return mx.concatenate(outputs)[self._batch_order].astype(mx.float32)


class _BucketAttention(ABC):
    def __init__(self, heads: Heads, bucket: Bucket, arithmetic: Arithmetic, frame: Frame) -> None:
        self._heads = heads
        self._bucket = bucket
        self._arithmetic = arithmetic
        self._rows = selection(bucket.rows)
        self._fused = not heads.cap and heads.dim <= LARGEST_FUSED_DIM
        self._places = frame.input(bucket.places)
        self._positions = frame.input(bucket.positions)

    def __call__(
        self, queries: mx.array, cache: KvCache, sinks: mx.array | None, earlier: list[mx.array]
    ) -> mx.array:
        """Gives the output of its own rows. It starts after `earlier`, so that their working space is free again."""
        heads = self._heads
        stored = self._stored(cache, earlier)
        own = queries[self._rows].astype(stored.dtype)
        by_head = own.reshape(*self._bucket.rows.shape, heads.queries, heads.dim).swapaxes(1, 2)
        attend = self._attend_fused if self._fused else self._attend_in_steps
        outputs: list[mx.array] = []
        for tile in self._tiles:
            some = _after(by_head[:, :, tile.queries], outputs[-1:])
            keys = stored[0, :, :, tile.keys]
            values = stored[-1, :, :, tile.keys]
            outputs.append(attend(some, keys, values, tile.mask, sinks).swapaxes(1, 2))
        return mx.concatenate(outputs, axis=1).reshape(-1, heads.queries * heads.dim)

    def _stored(self, cache: KvCache, earlier: list[mx.array]) -> mx.array:
        """Returns [keys and values, sequences, kv, positions, dim]."""
        half = self._arithmetic.half
        run = self._run()
        if run and not cache.q8:
            stored = cache.view(run)
        else:
            rows = _after(self._cache_rows, earlier)
            stored = cache.gather(rows, half)
        return stored if half else stored.astype(mx.float32)

    @functools.cached_property
    def _cache_rows(self) -> mx.array:
        """They come out by head, since Metal would copy several sequences' KV again in any other order."""
        heads = self._heads
        vectors = heads.kv_vectors * heads.kv
        within_place = mx.arange(vectors).reshape(heads.kv_vectors, 1, heads.kv, 1)
        return self._places[:, None] * vectors + within_place

    @functools.cached_property
    def _tiles(self) -> list[_Tile]:
        step = self._tile_queries()
        starts = range(0, self._bucket.positions.shape[1], step)
        return [self._tile(slice(start, start + step)) for start in starts]

    def _tile_queries(self) -> int:
        heads = self._heads
        count = len(self._bucket.positions[0])
        if self._fused and count <= DECODE_KERNEL_QUERIES:
            return max(1, DECODE_KERNEL_ROWS * heads.kv // heads.queries)
        if self._fused and self._arithmetic.half and heads.dim in PREFILL_KERNEL_DIMS:
            return count
        return max(1, SCORE_PAIRS // self._bucket.places.size)

    @abstractmethod
    def _run(self) -> range | None:
        """Returns the places, if they can be read where they lie."""

    @abstractmethod
    def _tile(self, queries: slice) -> _Tile: ...

    def _mask_array(self, queries: slice, keys: range) -> mx.array:
        back = self._positions[:, None, queries, None] - mx.arange(keys.start, keys.stop)
        window = self._heads.window
        return (back >= 0) & (back < window) if window else back >= 0

    def _attend_fused(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        mask: mx.array | str | None,
        sinks: mx.array | None,
    ) -> mx.array:
        by_head = None if sinks is None else sinks.flatten().astype(queries.dtype)
        scale = self._heads.scale
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask, sinks=by_head
        )

    def _attend_in_steps(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        mask: mx.array | str | None,
        sinks: mx.array | None,
    ) -> mx.array:
        """The heads that share a KV head go in as more rows of it, so that its keys are read once."""
        heads = self._heads
        by_kv_head = (len(queries), heads.kv, -1)
        products = (queries * heads.scale).reshape(*by_kv_head, heads.dim) @ keys.swapaxes(2, 3)
        scores = products.reshape(*queries.shape[:3], -1).astype(mx.float32)
        if heads.cap:
            scores = self._arithmetic.elementwise.soft_cap(scores, heads.cap)
        if isinstance(mask, mx.array):
            scores = mx.where(mask, scores, -mx.inf)
        weights = mx.softmax(scores, axis=3).astype(values.dtype)
        mixed = (weights.reshape(*by_kv_head, keys.shape[2]) @ values).reshape(queries.shape)
        if sinks is None:
            return mixed
        # This is the share of the softmax that a sink leaves to the positions.
        return mixed * mx.sigmoid(mx.logsumexp(scores, axis=3, keepdims=True) - sinks.reshape(-1, 1, 1))


class _ExactAttention(_BucketAttention):
    """Reads only the positions that the queries see, so its graph suits one frame."""

    def _run(self) -> range | None:
        return self._bucket.run

    def _tile(self, queries: slice) -> _Tile:
        positions = self._bucket.positions[:, queries]
        end = int(positions.max()) + 1
        window = self._heads.window or end
        first = max(0, int(positions.min()) + 1 - window)
        keys = slice(first, end)
        if end - first <= window:
            if (positions == end - 1).all():
                return _Tile(queries, keys, None)
            if self._fused and (positions == np.arange(end - positions.shape[1], end)).all():
                return _Tile(queries, keys, "causal")
        return _Tile(queries, keys, self._mask_array(queries, range(first, end)))


class _PaddedAttention(_BucketAttention):
    """Gathers and masks all of the bucket's places, so its graph depends only on their number."""

    def _run(self) -> None:
        return None

    def _tile(self, queries: slice) -> _Tile:
        return _Tile(queries, slice(None), self._mask_array(queries, range(self._bucket.places.shape[1])))


def _check_pages(batch: Batch, pages: int) -> None:
    """MLX checks no index."""
    if any(span.pages.min() < 0 or span.pages.max() >= pages for span in batch.spans):
        raise ValueError("a span names a page outside the pool")


def _after(array: mx.array, earlier: list[mx.array]) -> mx.array:
    """Has MLX compute `earlier` before anything that reads the result. It would otherwise run both side by side."""
    if not earlier:
        return array
    ordered: mx.array = mx.depends(array, earlier)
    return ordered
