"""Splits a model's layers over devices that stand in a given order, the head first.

It takes two steps. Shares are first counted in average layers, as if all layers were alike. `cut` then
moves each boundary to the nearest real one with which every stage fits. If the layers are alike, the second
step changes nothing. Layers that share state have no boundary between them.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache

from topology.layers import ModelSizes, Sums


class Room:
    """What one device can hold of a model, with a KV pool of `pages`."""

    def __init__(self, sizes: ModelSizes, pages: int, free: int, spare: bool) -> None:
        self.layers = len(sizes.layers)
        self.boundaries = sizes.boundaries
        self.spare = spare
        self._sizes = sizes
        self._bytes = _layer_bytes(sizes, pages)
        self._free = free

    def average_layers(self, head: bool) -> int:
        """How many layers of average size it holds."""
        return max(0, self._free - self._fixed(head)) * self.layers // self._bytes.total

    def fullness(self, average_layers: float, head: bool) -> float:
        """The share of its free memory that so many layers of average size would take."""
        held = self._fixed(head) + int(average_layers * (self._bytes.total / self.layers))
        return held / (self._free or 1e-9)

    def holds_a_layer(self) -> bool:
        """Whether any one of the layers fits, in a stage that is not the head."""
        return any(self.earliest_start(end) < end for end in self.boundaries)

    def furthest_end(self, start: int) -> int:
        """The end of the longest stage from `start` that fits. It is `start` if no layer does."""
        before = self._bytes.before
        most = before[start] + self._free - self._fixed(head=start == 0)
        return max(start, self._boundary_up_to(bisect_right(before, most) - 1))

    def earliest_start(self, end: int) -> int:
        """The start of the longest stage up to `end` that fits, if it is not the head."""
        before = self._bytes.before
        return self.boundary_from(
            min(end, bisect_left(before, before[end] - self._free + self._sizes.working))
        )

    def nearest_boundary(self, average_layers: int) -> int:
        """How many of the first layers come closest to the bytes of so many average ones."""
        before = self._bytes.before
        wanted = average_layers * self._bytes.total / self.layers
        above = self.boundary_from(bisect_left(before, wanted, lo=1, hi=self.layers))
        below = self._boundary_up_to(above - 1)
        return above if before[above] - wanted <= wanted - before[below] else below

    def boundary_from(self, layer: int) -> int:
        """The first boundary at or after that layer's start."""
        return self.boundaries[bisect_left(self.boundaries, min(layer, self.layers))]

    def _boundary_up_to(self, layer: int) -> int:
        return self.boundaries[bisect_right(self.boundaries, max(layer, 0)) - 1]

    def _fixed(self, head: bool) -> int:
        return self._sizes.working + (self._sizes.head if head else 0)


@lru_cache(maxsize=256)
def _layer_bytes(sizes: ModelSizes, pages: int) -> Sums:
    return Sums(sizes.layer_bytes(range(index, index + 1), pages) for index in range(len(sizes.layers)))


def holds(ring: Sequence[Room]) -> bool:
    """Whether any split fits. A device other than the head may get no layers.

    Filling each device in turn decides it, since a stage that starts later never has to end sooner.
    """
    end = ring[0].furthest_end(0)
    if end == 0:
        return False
    for room in ring[1:]:
        end = room.furthest_end(end)
    return end == ring[0].layers


def split_by_memory(ring: Sequence[Room]) -> list[int] | None:
    """Each device's count of layers, in proportion to its memory. None only if no split fits."""
    if not holds(ring):
        return None
    shares = average_shares(ring)
    # A device with no share is too small for an average layer, or one too many. It is the last resort.
    sharing = [index for index, share in enumerate(shares) if share]
    counts = cut([ring[index] for index in sharing], [shares[index] for index in sharing])
    if counts is None:
        return cut(ring, shares)
    by_index = dict(zip(sharing, counts, strict=True))
    return [by_index.get(index, 0) for index in range(len(ring))]


def average_shares(ring: Sequence[Room]) -> list[int]:
    """Each device's share, in average layers. They add up to less than the model if every device is full.

    The head and every device that can hold a layer get one. Each further layer goes to the device that is
    least full with half of it added, which is the rounding that favours neither large nor small.
    """

    def fullness(index: int, layers: float) -> float:
        return ring[index].fullness(layers, head=index == 0)

    most = _most_average_layers(ring)
    able = [index for index in range(1, len(ring)) if most[index]]
    able.sort(key=lambda index: fullness(index, 1))
    chosen = [0, *able[: ring[0].layers - 1]]
    shares = [0] * len(ring)
    for index in chosen:
        shares[index] = 1
    # A spare device is slow beside an accelerator, so it takes only what nothing else has room for.
    queue = [(ring[index].spare, fullness(index, 1.5), index) for index in chosen]
    heapq.heapify(queue)
    left = ring[0].layers - len(chosen)
    while left and queue:
        spare, _, index = heapq.heappop(queue)
        if shares[index] < most[index]:
            shares[index] += 1
            left -= 1
            heapq.heappush(queue, (spare, fullness(index, shares[index] + 0.5), index))
    return shares


def cut(ring: Sequence[Room], shares: Sequence[int]) -> list[int] | None:
    """The counts of real layers that fit and are nearest to `shares`. None only if no split fits.

    A device whose share fills it takes all the real layers that it can.
    """
    layers = ring[0].layers
    full = [share >= most for share, most in zip(shares, _most_average_layers(ring), strict=True)]
    last_with_room = max((index for index in range(len(ring)) if not full[index]), default=-1)
    least_ends = _least_ends(ring)
    waiting = len([share for share in shares if share])  # devices further on that should get a layer
    counts = []
    shared = 0
    start = 0
    for index, room in enumerate(ring):
        end = max(start, least_ends[index])
        if shares[index]:
            waiting -= 1
            shared += shares[index]
            if full[index]:
                wanted = layers
            elif index == last_with_room:
                wanted = end
            else:
                wanted = room.nearest_boundary(shared)
            latest = room.boundaries[max(0, len(room.boundaries) - 1 - waiting)]
            end = max(end, room.boundary_from(start + 1), min(wanted, latest))
        end = min(end, room.furthest_end(start))
        if end < max(1, least_ends[index]):
            return None
        counts.append(end - start)
        start = end
    return counts


def _most_average_layers(ring: Sequence[Room]) -> list[int]:
    return [room.average_layers(head=index == 0) for index, room in enumerate(ring)]


def _least_ends(ring: Sequence[Room]) -> list[int]:
    """How far each stage must reach for the devices after it to hold the rest."""
    ends = [ring[0].layers]
    for room in reversed(ring[1:]):
        ends.append(room.earliest_start(ends[-1]))
    return ends[::-1]
