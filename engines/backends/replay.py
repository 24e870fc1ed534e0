"""Runs a frame on the graph of an earlier one, without the calls that described that graph.

A frame has two phases. The first prepares all that depends on the batch: uploads, RoPE, attention, recurrent cells
and adapters' shares. It runs for every frame, and each operation notes what its part of the graph depends on. The
second phase is the layers, which only apply what was prepared. It is skipped if an earlier frame had equal notes.
Layers that upload, download or prepare anything add a note too, and such a frame is not kept.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

V = TypeVar("V")  # a backend's type of value
G = TypeVar("G")  # what a backend keeps of a graph

KEPT_RECORDINGS = 32  # for each shard

Check = Callable[[int], None]  # raises ValueError unless the batch fits a pool of that size
CheckCall = tuple[int, int]  # a check's place among the frame's, and the pool's size


class Preparation:
    """What a device's operations have prepared for a frame. It collects nothing unless it is open."""

    def __init__(self) -> None:
        self.is_open = False
        self.notes: list[Hashable] = []
        self.check_calls: list[CheckCall] = []
        self._checks: list[Check] = []

    def close(self) -> None:
        """The frame's remaining operations run as they do in a frame that is not recorded."""
        self.is_open = False
        self.notes.clear()
        self.check_calls.clear()
        self._checks.clear()

    def note(self, *facts: Hashable) -> None:
        """Only frames with equal facts, in the same order, may share a graph."""
        if self.is_open:
            self.notes.append(facts)

    def for_each_pool(self, check: Check) -> Check:
        """Returns the check for layers to call. It runs once for each size, also when a replay skips the layers."""
        place = len(self._checks)
        passed: set[int] = set()
        if self.is_open:
            self._checks.append(check)

        def check_once(size: int) -> None:
            if size not in passed:
                check(size)
                passed.add(size)
                if self.is_open:
                    self.check_calls.append((place, size))

        return check_once

    def repeat(self, calls: Iterable[CheckCall]) -> None:
        for place, size in calls:
            self._checks[place](size)


class Recordings(ABC, Generic[V, G]):
    """The graphs of one shard's latest frames. The shard keeps their weights and states alive."""

    def __init__(self, preparation: Preparation) -> None:
        self._preparation = preparation
        self._recent = OrderedDict[Hashable, tuple[G, tuple[CheckCall, ...]]]()  # the latest last

    @contextmanager
    def frame(self) -> Iterator[None]:
        """Surrounds both phases of a frame."""
        self._preparation.is_open = True
        try:
            yield
        finally:
            self._preparation.close()

    def run(self, key: Hashable, values: Sequence[V], layers: Callable[[], list[V]]) -> list[V]:
        """Returns what `layers` would, and uses `values` up.

        `layers` may read only the shard's weights and states, `values`, and what this frame has prepared. `key`
        stands for anything else that decides which operations it calls.
        """
        preparation = self._preparation
        if not preparation.is_open:
            return layers()
        shapes = (key, self._describe(values), *preparation.notes)
        if shapes in self._recent:
            self._recent.move_to_end(shapes)
            graph, check_calls = self._recent[shapes]
            preparation.repeat(check_calls)
            replayed = self._replay(graph, values, layers)
            if replayed is not None:
                return replayed
        noted = len(preparation.notes)
        results, graph = self._record(layers)
        if preparation.is_open and len(preparation.notes) == noted:
            self._recent[shapes] = (graph, tuple(preparation.check_calls))
            if len(self._recent) > KEPT_RECORDINGS:
                self._recent.popitem(last=False)
        return results

    def clear(self) -> None:
        self._recent.clear()

    @abstractmethod
    def _describe(self, values: Sequence[V]) -> Hashable:
        """Returns all that a graph depends on in the values that its layers start from."""

    @abstractmethod
    def _record(self, layers: Callable[[], list[V]]) -> tuple[list[V], G]:
        """Calls the layers, and returns their results with their graph."""

    @abstractmethod
    def _replay(self, graph: G, values: Sequence[V], layers: Callable[[], list[V]]) -> list[V] | None:
        """Returns None, having done nothing, if the device no longer has the graph."""


@runtime_checkable
class Replays(Protocol):
    """A backend that can replay frames."""

    def new_recordings(self) -> Recordings[Any, Any]: ...
