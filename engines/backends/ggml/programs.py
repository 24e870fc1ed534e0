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
from engines.backends.ggml.library import F16, F32, I8, I32, STATUS_ALLOC_FAILED, Tensor, fields, strides

log = logging.getLogger(__name__)

# Each graph has its own working space. Beside the two that ran last, a device keeps as many as fit in these.
KEPT_BYTES = 64 << 20
KEPT_TENSORS = 12_000
MASK_TILE_ROWS = 64  # CUDA scans a mask in tiles of up to so many rows, also past its end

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


class Program:
    """One graph. Its inputs lie in one buffer, so that a frame sends them in one copy."""

    def __init__(self, device: GgmlDevice, key: Key) -> None:
        self.key = key
        self.bytes = 0  # on the device
        self._scheduler = 0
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
        self.tensors = len(graph.tensors)

    @property
    def is_split(self) -> bool:
        """Says whether some of it runs on the CPU, behind a GPU."""
        return bool(self._device.ggml.backend_sched_get_n_splits(self._scheduler) > 1)

    def allocate(self) -> None:
        """A scheduler is never passed on, since it would keep its plan of memory for a graph of as many nodes."""
        ggml = self._device.ggml
        backends = self._device.backends
        self._allocate_inputs()
        self._cgraph, size = self._graph.finish()
        listed = (ctypes.c_void_p * len(backends))(*backends)
        self._scheduler = ggml.backend_sched_new(listed, None, len(backends), size, False, False)
        if not ggml.backend_sched_alloc_graph(self._scheduler, self._cgraph):
            raise MemoryError(f"{self._device.name} is out of memory")
        self.bytes += ggml.backend_sched_get_buffer_size(self._scheduler, backends[0])

    def run(self, arrays: Sequence[NDArray[Any]]) -> None:
        device = self._device
        for staged, array in zip(self._staged, arrays, strict=True):
            staged[...] = array
        device.write(self._all_inputs, self._staging)
        status = device.ggml.backend_sched_graph_compute(self._scheduler, self._cgraph)
        if status == STATUS_ALLOC_FAILED:
            raise MemoryError(f"{device.name} is out of memory")
        if status:
            raise RuntimeError(f"ggml failed on {device.name}, with status {status}")

    def free(self) -> None:
        self._device.ggml.backend_sched_free(self._scheduler)
        self._device.ggml.backend_buffer_free(self._buffer)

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
        mask_row = max((strides(tensor)[1] for tensor, step in self._inputs if step.letter == "e"), default=0)
        self.bytes = total + MASK_TILE_ROWS * mask_row
        self._buffer = ggml.backend_buft_alloc_buffer(device.buffer_type, self.bytes)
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
        self._device = device
        self._recent: list[Program] = []  # the latest first
        self._warned = False

    def get(self, key: Key) -> Program:
        # Keys that differ mostly do so in their first steps, which makes this quicker than hashing one.
        for index, program in enumerate(self._recent):
            if program.key == key:
                self._recent.insert(0, self._recent.pop(index))
                return program
        self._evict()
        try:
            program = self._build(key)
        except MemoryError:
            self.clear()
            program = self._build(key)
        self._recent.insert(0, program)
        if not self._warned and program.is_split:
            self._warned = True
            log.warning("%s lacks some of a model's operations, which run on the CPU", self._device.name)
        return program

    def renew(self, program: Program) -> bool:
        """Makes it the latest, or returns False if it has been freed."""
        if program not in self._recent:
            return False
        self._recent.remove(program)
        self._recent.insert(0, program)
        return True

    def clear(self) -> None:
        while self._recent:
            self._recent.pop().free()

    def _build(self, key: Key) -> Program:
        program = Program(self._device, key)
        try:
            program.allocate()
        except MemoryError:
            program.free()
            raise
        return program

    def _evict(self) -> None:
        """Keeps the latest, whatever its size, since a large decode step may take turns with prompts' chunks."""
        kept = self._recent[:1]
        size = 0
        tensors = 0
        for program in self._recent[1:]:
            if size + program.bytes <= KEPT_BYTES and tensors + program.tensors <= KEPT_TENSORS:
                kept.append(program)
                size += program.bytes
                tensors += program.tensors
            else:
                program.free()
        self._recent = kept


def _resolved(ref: int | Resident | None, values: Sequence[Columns]) -> Columns | None:
    if isinstance(ref, Resident):
        return ref.tensors
    return None if ref is None else values[ref]
