"""Turns a tape into a graph with memory of its own, and keeps that for the next tape that is the same."""

import ctypes
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.device import GgmlDevice, Resident
from engines.backends.ggml.graph import Columns, Graph
from engines.backends.ggml.library import F16, F32, I8, I32, STATUS_ALLOC_FAILED, Tensor, fields

log = logging.getLogger(__name__)

# A graph keeps its working space. Small ones, which decode, are kept several at a time, and a large one alone.
SMALL_PROGRAMS = 6
SMALL_TENSOR_BYTES = 6 << 20

# An emitter adds one operation to a graph. After the graph it takes `Columns` for each value, or None.
Emitter = Callable[..., Columns]
# An emitter and its arguments. Each is an earlier step's place on the tape, resident tensors, or None.
Step = tuple[Any, ...]

_KINDS = {"f": F32, "e": F16, "i": I32}  # by numpy's letter


class Input(NamedTuple):
    """The step that stands for an array on the host. Its values may differ each time that the graph runs."""

    letter: str
    sizes: tuple[int, ...]  # numpy's shape


class Key(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


class GraphScheduler:
    """ggml's scheduler, whose working space passes from one graph to the next."""

    def __init__(self, device: GgmlDevice, size: int) -> None:
        self.size = size
        count = len(device.backends)
        backends = (ctypes.c_void_p * count)(*device.backends)
        self.handle: int = device.ggml.backend_sched_new(backends, None, count, size, False, False)


class Program:
    """One graph. Its inputs lie in one buffer, so that a frame sends them in one copy."""

    def __init__(self, device: GgmlDevice, key: Key) -> None:
        self.key = key
        self.scheduler: GraphScheduler | None = None
        self._device = device
        self._graph = graph = Graph(device)
        self._inputs: list[tuple[Tensor, Input]] = []
        self._buffer = 0
        values: list[Columns] = []
        for step in key.steps:
            if isinstance(step, Input):
                tensor = graph.new(_KINDS[step.letter], *reversed(step.sizes))
                self._inputs.append((tensor, step))
                values.append([tensor])
            else:
                values.append(step[0](graph, *(_resolved(ref, values) for ref in step[1:])))
                for tensor in values[-1]:
                    graph.compute(tensor)
        self.outputs = [self._output(values[index]) for index in key.outputs]
        own = (tensor for tensor in graph.tensors if not fields(tensor).view_src)
        self.is_small = all(device.ggml.nbytes(tensor) <= SMALL_TENSOR_BYTES for tensor in own)

    def allocate(self, scheduler: GraphScheduler | None) -> None:
        """Takes over a scheduler that another graph has given up, or else makes one."""
        ggml = self._device.ggml
        self.scheduler = scheduler
        self._allocate_inputs()
        self._cgraph, size = self._graph.finish()
        if scheduler and scheduler.size < size:
            ggml.backend_sched_free(scheduler.handle)
            self.scheduler = None
        self.scheduler = self.scheduler or GraphScheduler(self._device, size + size // 2)
        ggml.backend_sched_reset(self.scheduler.handle)
        if not ggml.backend_sched_alloc_graph(self.scheduler.handle, self._cgraph):
            raise MemoryError(f"{self._device.name} is out of memory")

    def run(self, arrays: Sequence[NDArray[Any]]) -> None:
        assert self.scheduler
        device = self._device
        for staged, array in zip(self._staged, arrays, strict=True):
            staged[...] = array
        device.write(self._all_inputs, self._staging)
        status = device.ggml.backend_sched_graph_compute(self.scheduler.handle, self._cgraph)
        if status == STATUS_ALLOC_FAILED:
            raise MemoryError(f"{device.name} is out of memory")
        if status:
            raise RuntimeError(f"ggml failed on {device.name}, with status {status}")

    def give_up(self) -> GraphScheduler | None:
        """Frees the inputs, and returns the scheduler."""
        self._device.ggml.backend_buffer_free(self._buffer)
        return self.scheduler

    def _output(self, value: Columns) -> Tensor:
        tensor = self._graph.whole(value)
        self._graph.compute(tensor)
        self._device.ggml.set_output(tensor)
        self._device.ggml.set_output(fields(tensor).view_src or tensor)
        return tensor

    def _allocate_inputs(self) -> None:
        device = self._device
        ggml = device.ggml
        offsets = []
        total = 0
        for tensor, _ in self._inputs:
            offsets.append(total)
            total += math.ceil(ggml.nbytes(tensor) / device.alignment) * device.alignment
        total += device.alignment  # an empty input needs an address too
        self._buffer = ggml.backend_buft_alloc_buffer(device.buffer_type, total)
        if not self._buffer:
            raise MemoryError(f"{device.name} is out of memory")
        base = ggml.backend_buffer_get_base(self._buffer)
        self._all_inputs = self._graph.new(I8, total)
        ggml.backend_tensor_alloc(self._buffer, self._all_inputs, base)
        self._staging = np.zeros(total, np.uint8)
        self._staged: list[NDArray[Any]] = []
        for (tensor, step), offset in zip(self._inputs, offsets, strict=True):
            ggml.backend_tensor_alloc(self._buffer, tensor, base + offset)
            self._staged.append(np.ndarray(step.sizes, step.letter, self._staging, offset))


class Programs:
    """The graphs that ran last on a device."""

    def __init__(self, device: GgmlDevice) -> None:
        self.built = 0
        self._device = device
        self._recent: list[Program] = []  # the latest first
        self._warned = False

    def get(self, key: Key) -> Program:
        # Keys that differ do so in their first steps, which makes this quicker than hashing one.
        for index, program in enumerate(self._recent):
            if program.key == key:
                self._recent.insert(0, self._recent.pop(index))
                return program
        program = Program(self._device, key)
        alike = [each for each in self._recent if each.is_small == program.is_small]
        scheduler = None
        if len(alike) >= (SMALL_PROGRAMS if program.is_small else 1):
            self._recent.remove(alike[-1])
            scheduler = alike[-1].give_up()
        try:
            program.allocate(scheduler)
        except MemoryError:
            self._free(program)
            raise
        self._recent.insert(0, program)
        self.built += 1
        self._warn_of_splits(program)
        return program

    def clear(self) -> None:
        while self._recent:
            self._free(self._recent.pop())

    def _free(self, program: Program) -> None:
        scheduler = program.give_up()
        if scheduler:
            self._device.ggml.backend_sched_free(scheduler.handle)

    def _warn_of_splits(self, program: Program) -> None:
        assert program.scheduler
        if not self._warned and self._device.ggml.backend_sched_get_n_splits(program.scheduler.handle) > 1:
            self._warned = True
            log.warning("%s lacks some of a model's operations, which run on the CPU", self._device.name)


def _resolved(ref: int | Resident | None, values: Sequence[Columns]) -> Columns | None:
    if isinstance(ref, Resident):
        return ref.tensors
    return None if ref is None else values[ref]
