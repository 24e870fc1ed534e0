"""Replays frames with `mx.compile`, which traces a function once and then builds its graph without Python.

A trace treats every array that is not an argument as a constant. So weights are captured, and a frame's inputs and
states are arguments. The states are results too, and nothing holds the old ones, so MLX still writes KV in place.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx

from engines.backends.mlx.frame import Frame
from engines.backends.replay import Recordings

Arrays = list[mx.array]
Layers = Callable[[], Arrays]


class CompiledLayers:
    """It is traced at its first call, which is the second frame of its shape. Many shapes come only once."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._states = dict(frame.states)
        # The traced function must not refer to this object, or only the garbage collector would free the weights.
        pending: list[Callable[[Arrays, list[Arrays]], tuple[Arrays, list[Arrays]]]] = []
        self._pending = pending
        self._compiled = mx.compile(lambda inputs, states: pending[0](inputs, states))

    def __call__(self, values: Sequence[mx.array], layers: Layers) -> Arrays:
        frame = self._frame
        inputs = [*values, *frame.inputs]

        def traced(placeholders: Arrays, states: list[Arrays]) -> tuple[Arrays, list[Arrays]]:
            for array, placeholder in zip(inputs, placeholders, strict=True):
                array[:] = placeholder  # the prepared operations hold these objects
            with self._tracing(states):
                return layers(), self._take_states()

        self._pending.append(traced)
        try:
            results, states = self._compiled(inputs, self._take_states())
        finally:
            self._pending.clear()
        self._put_states(states)
        for arrays in states:
            frame.written += arrays
        outputs: Arrays = results
        return outputs

    @contextmanager
    def _tracing(self, placeholders: list[Arrays]) -> Iterator[None]:
        real = self._take_states()
        self._put_states(placeholders)
        self._frame.is_traced = True
        try:
            yield
        finally:
            self._frame.is_traced = False
            self._put_states(real)

    def _take_states(self) -> list[Arrays]:
        parts = self._frame.parts
        return [state.take(parts[declared]) for state, declared in self._states.items()]

    def _put_states(self, states: list[Arrays]) -> None:
        parts = self._frame.parts
        for (state, declared), arrays in zip(self._states.items(), states, strict=True):
            state.put(parts[declared], arrays)


class MlxRecordings(Recordings[mx.array, CompiledLayers]):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame.preparation)
        self._frame = frame

    @contextmanager
    def frame(self) -> Iterator[None]:
        try:
            with super().frame():
                yield
        finally:
            self._frame.forget_prepared()

    def _describe(self, values: Sequence[mx.array]) -> Hashable:
        return tuple(value.shape for value in values)

    def _record(self, layers: Layers) -> tuple[Arrays, CompiledLayers]:
        results = layers()
        return results, CompiledLayers(self._frame)

    def _replay(self, graph: CompiledLayers, values: Sequence[mx.array], layers: Layers) -> Arrays:
        return graph(values, layers)
