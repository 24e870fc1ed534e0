"""Records the decoder's operations, and runs them as one graph when the host asks for a result.

A step says what is done to which values, and holds none of a frame's numbers. Two frames of the same shape
therefore have equal tapes, and the second only sends its inputs to the graph that the first one built.
"""

import functools
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.device import Allocation, GgmlDevice, Resident
from engines.backends.ggml.library import I32, Tensor, fields, shape
from engines.backends.ggml.programs import Emitter, Input, Key, Program, Programs, Step
from engines.backends.replay import Preparation


class GgmlValue:
    """The backend's value: a step's result, resident tensors, or an array that goes to the device when used."""

    __slots__ = ("__weakref__", "array", "owned", "ref", "result", "rows", "tape")

    ref: int | Resident  # what a step names it by. An array has none until a step on this tape uses it.
    rows: int
    owned: Allocation
    tape: "Tape"
    array: NDArray[Any] | None  # None while it is only in `result`
    result: Tensor


class _Unrecorded(GgmlValue):
    """A value that enters the tape when its `ref` is read. The hook slows every attribute, so only these have it."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "ref":
                raise AttributeError(name)
            return self.tape.enter(self)


ref_of = operator.attrgetter("ref")


@functools.lru_cache(maxsize=1024)
def bound(emitter: Emitter, *settings: Hashable) -> Emitter:
    """Gives an emitter its first arguments. Equal ones give the same object, so that tapes compare quickly."""
    return functools.partial(emitter, *settings)


def resident_value(allocation: Allocation, rows: int = 1) -> GgmlValue:
    value = GgmlValue()
    value.ref = allocation.resident
    value.rows = rows
    value.owned = allocation
    return value


class Tape:
    def __init__(self, device: GgmlDevice) -> None:
        self.programs = Programs(device)
        self.preparation = Preparation()
        self._device = device
        self._steps: list[Step] = []
        self._values: list[weakref.ref[GgmlValue]] = []  # one for each step
        self._arrays: list[NDArray[Any]] = []  # one for each input
        self._results: list[weakref.ref[GgmlValue]] = []  # those that lie in the last graph's working space

    @property
    def is_empty(self) -> bool:
        return not self._steps

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._steps)

    def record(self, rows: int, step: Step) -> GgmlValue:
        value = GgmlValue()
        value.ref = len(self._steps)
        value.rows = rows
        self._steps.append(step)
        self._values.append(weakref.ref(value))
        return value

    def input(self, array: NDArray[Any]) -> GgmlValue:
        """Takes f32, f16 or int32. The caller leaves the array as it is."""
        value = _Unrecorded()
        value.rows = len(array)
        value.tape = self
        value.array = array
        if self.preparation.is_open:  # a replay skips the step that would first use it
            self.enter(value)
        return value

    def enter(self, value: GgmlValue) -> int:
        """Makes an array, or an earlier graph's result, an input of this tape."""
        array = self._on_host(value)
        value.ref = len(self._steps)
        self._steps.append(Input(array.dtype.char, array.shape))
        self._values.append(weakref.ref(value))
        self._arrays.append(array)
        self.preparation.note("input")
        return value.ref

    def run(self) -> None:
        """Computes all that has been recorded. The values that anyone still holds can be used after it."""
        self.preparation.close()  # the host waits in the middle of this frame, so it is not one graph
        if self._steps:
            self._save_results()
            self._run()
        self._device.free_dropped()

    def program_for(self, outputs: Sequence[GgmlValue]) -> Program:
        """Returns the program of all that has been recorded, which keeps only those results."""
        places = tuple(map(ref_of, outputs))
        self._save_results()
        return self.programs.get(Key(self.steps, places))

    def finish_with(self, program: Program) -> list[GgmlValue]:
        """Runs the program on this tape's inputs, in place of its steps, and returns the program's results."""
        self._save_results()
        arrays = self._arrays
        self._take()
        program.run(arrays)
        self._device.free_dropped()
        results = [GgmlValue() for _ in program.outputs]
        for value, tensor in zip(results, program.outputs, strict=True):
            value.rows = shape(tensor)[1]
            self._keep_result(value, tensor)
        return results

    def forget(self) -> None:
        """Drops any steps that a failed frame left."""
        if self._steps:
            self._take()

    def fetch(self, value: GgmlValue) -> NDArray[Any]:
        """Returns the value as [rows, width]."""
        if not hasattr(value, "tape"):
            self.run()
        if not hasattr(value, "tape"):
            raise ValueError("the value is resident, or its graph failed")
        return self._on_host(value)

    def release(self) -> None:
        """Frees all working space, and forgets any steps that a failed frame left."""
        self._save_results()
        self.forget()
        self.programs.clear()
        self._device.free_dropped()

    def _run(self) -> None:
        arrays = self._arrays
        steps, held = self._take()
        program = self.programs.get(Key(steps, tuple(held)))
        program.run(arrays)
        for value, tensor in zip(held.values(), program.outputs, strict=True):
            self._keep_result(value, tensor)

    def _keep_result(self, value: GgmlValue, tensor: Tensor) -> None:
        value.__class__ = _Unrecorded
        value.tape = self
        value.array = None
        value.result = tensor
        self._results.append(weakref.ref(value))

    def _take(self) -> tuple[tuple[Step, ...], dict[int, GgmlValue]]:
        """Starts a new tape. It returns the old one's steps, and the results that someone holds."""
        steps = tuple(self._steps)
        held = {}
        for value in filter(None, map(weakref.ref.__call__, self._values)):
            index = value.ref
            assert isinstance(index, int)
            del value.ref
            if not isinstance(steps[index], Input):
                held[index] = value
        self._steps = []
        self._values = []
        self._arrays = []
        return steps, held

    def _save_results(self) -> None:
        for weak in self._results:
            value = weak()
            if value is not None:
                self._on_host(value)
        self._results.clear()

    def _on_host(self, value: GgmlValue) -> NDArray[Any]:
        if value.array is None:
            width, rows, _, _ = shape(value.result)
            value.array = np.empty(
                (rows, width), np.int32 if fields(value.result).type == I32 else np.float32
            )
            if rows:
                self._device.read(value.result, value.array)
        return value.array
