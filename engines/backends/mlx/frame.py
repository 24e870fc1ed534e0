"""What the operations of one frame share: its inputs, and the states that it writes."""

from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx
from numpy.typing import NDArray

from engines.backends.replay import Preparation

LAYERS_AHEAD = 4  # that the host describes before the device starts on them


class State(Protocol):
    """A layer's KV or cells. `parts` names those of its arrays that a frame uses."""

    def take(self, parts: Sequence[int]) -> list[mx.array]: ...

    def put(self, parts: Sequence[int], arrays: Sequence[mx.array]) -> None:
        """Replaces the arrays that `take` gives."""


class Frame:
    """One serves all of a device's frames in turn."""

    def __init__(self) -> None:
        self.preparation = Preparation()
        self.is_traced = False  # its arrays are placeholders, which can't be evaluated
        # These are collected only while the preparation is open.
        self.inputs: list[mx.array] = []
        self.parts: list[Sequence[int]] = []  # for each prepared operation, those that it uses of any state
        self.states: dict[State, int] = {}  # each with the place in `parts` of the operation that uses it
        # The states' arrays that it has written. Its output need not depend on them.
        self.written: list[mx.array] = []
        self._layers_waiting = 0

    def input(self, values: NDArray[Any]) -> mx.array:
        """Uploads numbers that may differ between the frames of one graph. Only the layers may compute with them."""
        array = mx.array(values)
        if self.preparation.is_open:
            self.preparation.note(values.shape, values.dtype)
            self.inputs.append(array)
        return array

    def declare_parts(self, parts: Sequence[int]) -> int:
        """Returns the number that the operation gives `use`."""
        if self.preparation.is_open:
            self.parts.append(parts)
        return len(self.parts) - 1

    def use(self, state: State, declared: int) -> None:
        if self.preparation.is_open:
            self.states.setdefault(state, declared)

    def note_writes(self, arrays: Sequence[mx.array]) -> None:
        """Has the device start on the first layers, which hides the time that describing the rest takes."""
        if self.is_traced:
            return
        self.written.extend(arrays)
        self._layers_waiting += 1
        if self._layers_waiting == LAYERS_AHEAD:
            self._layers_waiting = 0
            mx.async_eval(*arrays)  # type: ignore[no-untyped-call]

    def forget_writes(self) -> None:
        """Lets go of the states that a frame wrote. One that failed halfway would keep them in memory."""
        self.written.clear()
        self._layers_waiting = 0

    def forget_prepared(self) -> None:
        self.inputs.clear()
        self.parts.clear()
        self.states.clear()
