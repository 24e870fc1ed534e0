"""One layer's KV pages, which MLX updates in place as long as nothing else refers to them."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engines.backends.mlx.elementwise import Elementwise
from engines.backends.ops import Heads
from engines.batch import PAGE_TOKENS
from engines.formats.layouts import GROUP

LARGEST_LEVEL = 127
LARGEST_SCALE = float(np.finfo(np.float16).max)


class KvCache:
    """Its arrays have a row for each vector. A position's keys come first, by head, and then its values.

    In q8 there are two arrays: the levels, and an f16 scale for each group of them.
    """

    def __init__(self, heads: Heads, pages: int, dtype: mx.Dtype, elementwise: Elementwise) -> None:
        self.pages = pages
        self.q8 = dtype == mx.int8
        self._heads = heads
        self._elementwise = elementwise
        self._padding = -heads.dim % GROUP
        vectors = pages * PAGE_TOKENS * heads.kv_vectors * heads.kv
        self.arrays = [mx.zeros((vectors, heads.dim), dtype)]
        if self.q8:
            self.arrays.append(mx.zeros((vectors, -(-heads.dim // GROUP)), mx.float16))
        mx.eval(self.arrays)

    def take(self, parts: Sequence[int]) -> list[mx.array]:
        """A frame uses the whole pool."""
        return self.arrays

    def put(self, parts: Sequence[int], arrays: Sequence[mx.array]) -> None:
        self.arrays = list(arrays)

    def store(self, rows: mx.array, vectors: mx.array) -> None:
        """Writes f32 [vectors, dim] to those rows."""
        stored = self._quantized(vectors) if self.q8 else [vectors]
        for array, values in zip(self.arrays, stored, strict=True):
            array[rows] = values.astype(array.dtype)

    def gather(self, rows: mx.array, half: bool) -> mx.array:
        """Returns a copy of those rows' vectors. Levels become f16 with `half`, and otherwise f32."""
        vectors = self.arrays[0][rows]
        if not self.q8:
            return vectors
        scales = self.arrays[1][rows].astype(mx.float16 if half else mx.float32)
        groups = self._elementwise.dequantize(self._grouped(vectors), scales[..., None])
        return groups.flatten(-2)[..., : self._heads.dim]

    def view(self, places: range) -> mx.array:
        """Returns consecutive places with no copy, as [keys and values, 1, kv, positions, dim]. Not for q8."""
        heads = self._heads
        by_place = self.arrays[0].reshape(1, -1, heads.kv_vectors, heads.kv, heads.dim)
        return by_place[:, places.start : places.stop].transpose(2, 0, 3, 1, 4)

    def read_page(self, index: int) -> bytes:
        return b"".join(page.tobytes() for page in self._pages(index)) + self._tag

    def write_page(self, index: int, data: memoryview) -> None:
        pages = self._pages(index)
        if data[sum(page.nbytes for page in pages) :] != self._tag:
            raise ValueError(f"the data is not a page of {pages[0].size} values of {pages[0].dtype}")
        start = 0
        for page in pages:
            page[:] = np.frombuffer(data, page.dtype, page.size, start)
            start += page.nbytes

    @property
    def _tag(self) -> bytes:
        """It follows a page's values, so that no other backend's page passes for one of these."""
        return str(self.arrays[0].dtype).encode()

    def _pages(self, index: int) -> list[NDArray[np.generic]]:
        """Returns views of a page in each array. The host shares their memory, and no frame is running."""
        return [np.array(array, copy=False).reshape(self.pages, -1)[index] for array in self.arrays]

    def _quantized(self, vectors: mx.array) -> list[mx.array]:
        groups = self._grouped(vectors)
        scales = mx.minimum(mx.abs(groups).max(axis=-1) / LARGEST_LEVEL, LARGEST_SCALE).astype(mx.float16)
        steps = mx.maximum(scales.astype(mx.float32), 1e-30)
        levels = mx.clip(groups / steps[..., None], -LARGEST_LEVEL, LARGEST_LEVEL).round()
        return [levels.flatten(-2)[:, : self._heads.dim], scales]

    def _grouped(self, vectors: mx.array) -> mx.array:
        if self._padding:
            vectors = mx.pad(vectors, [*[(0, 0)] * (vectors.ndim - 1), (0, self._padding)])
        return mx.unflatten(vectors, -1, (-1, GROUP))
