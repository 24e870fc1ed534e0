"""Times a device on its own kernels, in about a third of a second."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engines.backends.interface import Measurement
from engines.backends.ops import Linear, Ops, V
from engines.backends.quantize import to_blocks
from engines.backends.sizes import matrix_bytes
from engines.buffers import HiddenStates
from engines.formats.matrix import Matrix, blocks_shape
from engines.formats.memory import zeros
from engines.precision import Precision

FORMATS = (Precision.Q4, Precision.Q8, Precision.BF16)
TINY_WIDTH = 128
DISTINCT_ROWS = 96
PROMPT_ROWS = 32
LAYER_STEPS = 16  # this many norms and tiny matmuls take as long as all of a layer's small operations
# A container's CPU quota is dealt out ten times a second. Where there is such a pattern, look for longer.
CALM_SECONDS = 0.2
DISTURBED_SECONDS = 0.6
CALM_SHARE = 0.8


@dataclass(frozen=True)
class Workload:
    """The matrices that suit a kind of device."""

    outputs: int
    inputs: int
    format_bytes: int = 40 << 20  # the formats take turns, and together they outgrow a processor's cache
    # Where loading takes longer, fewer matrices do: such kernels are not held back by memory.
    load_seconds: float = math.inf

    def matrix_bytes(self, form: Precision, backend: str) -> int:
        return matrix_bytes(form, self.outputs, self.inputs, backend)


def probe(ops: Ops[V], workload: Workload) -> Measurement:
    """Measures a device. The speeds are means, so one that is throttled or shared shows as slow."""
    stacks = {form: _stack(ops, form, workload) for form in FORMATS}
    row = _ones(ops, 1, workload.inputs)
    chunk = _ones(ops, PROMPT_ROWS, workload.inputs)
    small = _ones(ops, 1, TINY_WIDTH)
    tiny = ops.linear(_matrix(Precision.Q4, (DISTINCT_ROWS, TINY_WIDTH)))
    norm = ops.rms_norm(np.ones(TINY_WIDTH, np.float32), 1e-5)

    def decode(form: Precision) -> None:
        ops.evaluate([linear(row) for linear in stacks[form]])

    def prefill() -> None:
        ops.evaluate([stacks[Precision.Q4][0](chunk)])

    def layer() -> None:
        ops.evaluate([tiny(norm(small)) for _ in range(LAYER_STEPS)])

    times, share = _time([*(functools.partial(decode, form) for form in FORMATS), prefill, layer])
    *decode_seconds, prefill_seconds, layer_seconds = times
    rates = {
        form: len(stacks[form]) * workload.matrix_bytes(form, ops.backend) / seconds
        for form, seconds in zip(FORMATS, decode_seconds, strict=True)
    }
    return Measurement(
        q4=rates[Precision.Q4],
        q8=rates[Precision.Q8],
        dense=rates[Precision.BF16],
        prompt=PROMPT_ROWS * workload.matrix_bytes(Precision.Q4, ops.backend) / prefill_seconds,
        layer_seconds=layer_seconds,
        disturbed=share < CALM_SHARE,
    )


def _time(works: list[Callable[[], None]]) -> tuple[list[float], float]:
    """Returns each one's seconds, and the share of the time that the device was ours.

    A pause falls on whichever work is running. So their proportions come from their quicker runs, and
    all the time that was lost is spread over them.
    """

    def once(work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    for work in works:
        once(work)
    rounds: list[list[float]] = []
    start = time.perf_counter()
    for seconds in (CALM_SECONDS, DISTURBED_SECONDS):
        while not rounds or time.perf_counter() - start < seconds:
            rounds.append([once(work) for work in works])
        quick = [sorted(times)[len(times) // 4] for times in zip(*rounds, strict=True)]
        share = len(rounds) * sum(quick) / sum(map(sum, rounds))
        if share >= CALM_SHARE:
            break
    return [each / share for each in quick], share


def _ones(ops: Ops[V], rows: int, width: int) -> V:
    return ops.upload(HiddenStates("f32", width, np.ones(rows * width, np.float32).tobytes()), exact=False)


def _stack(ops: Ops[V], form: Precision, workload: Workload) -> list[Linear[V]]:
    deadline = time.perf_counter() + workload.load_seconds
    stack: list[Linear[V]] = []
    while len(stack) * workload.matrix_bytes(form, ops.backend) < workload.format_bytes:
        stack.append(ops.linear(_matrix(form, (workload.outputs, workload.inputs))))
        if time.perf_counter() > deadline:
            break
    return stack


def _matrix(form: Precision, shape: tuple[int, int]) -> Matrix:
    pattern = _pattern(form, shape[1])
    blocks = zeros(blocks_shape(form, *shape), torch.uint8)
    blocks.view(-1, *pattern.shape)[:] = pattern
    return Matrix(form, *shape, blocks)


@functools.cache
def _pattern(form: Precision, inputs: int) -> Tensor:
    return to_blocks(form, torch.randn(DISTINCT_ROWS, inputs, generator=torch.Generator().manual_seed(0)))
