"""Replays a frame by sending its inputs to the program that an earlier frame's tape made."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from engines.backends.ggml.programs import Program
from engines.backends.ggml.tape import GgmlValue, Tape, ref_of
from engines.backends.replay import Recordings

Layers = Callable[[], list[GgmlValue]]


class GgmlRecordings(Recordings[GgmlValue, weakref.ref[Program]]):
    """The device decides how long a program is kept, since all of its shards share the working space."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape.preparation)
        self._tape = tape

    @contextmanager
    def frame(self) -> Iterator[None]:
        self._tape.forget()
        with super().frame():
            yield

    def _describe(self, values: Sequence[GgmlValue]) -> Hashable:
        return tuple(map(ref_of, values)), self._tape.steps

    def _record(self, layers: Layers) -> tuple[list[GgmlValue], weakref.ref[Program]]:
        program = self._tape.program_for(layers())
        return self._tape.finish_with(program), weakref.ref(program)

    def _replay(
        self, graph: weakref.ref[Program], values: Sequence[GgmlValue], layers: Layers
    ) -> list[GgmlValue] | None:
        program = graph()
        if program is None or not self._tape.programs.renew(program):
            return None
        return self._tape.finish_with(program)
