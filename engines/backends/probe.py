"""Times a device on its own kernels, in about a third of a second."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from engines.backends.interface import Measurement
from engines.backends.ops import Linear, Ops
from engines.backends.quantize import to_blocks
from engines.backends.sizes import matrix_bytes
from engines.formats.matrix import Matrix, blocks_shape
from engines.formats.memory import zeros
from engines.precision import Precision

FORMATS = (Precision.Q4, Precision.Q8, Precision.BF16)
FORMAT_BYTES = 40 << 20  # the three take turns, and together they outgrow a processor's cache
DISTINCT_ROWS = 96
PROMPT_ROWS = 32
LAYER_STEPS = 16  # this many norms and tiny matmuls take as long as all of a layer's small operations
# A container's CPU quota is dealt out ten times a second. Where there is such a pattern, look for longer.
CALM_SECONDS = 0.2
DISTURBED_SECONDS = 0.6
CALM_SHARE = 0.8


def probe(ops: Ops) -> Measurement:
    """The speeds are means over the whole time, so a device that is throttled or shared shows as slow."""
    # A GPU needs a large matrix to outlast its launch. torch is slow to pack one for a CPU.
    gpu = ops.device.type != "cpu"
    shape = (7680, 4096) if gpu else (3072 if ops.backend == "core" else 384, 2048)
    stacks = [_stack(ops, form, shape, seconds=1 if gpu else 0.05) for form in FORMATS]
    sizes = [len(stack) * _bytes(ops, form, shape) for form, stack in zip(FORMATS, stacks, strict=True)]
    row, chunk, small = (
        torch.ones(size, dtype=ops.activation_dtype(exact=False), device=ops.device)
        for size in ((1, shape[1]), (PROMPT_ROWS, shape[1]), (1, 128))
    )
    tiny = ops.linear(_matrix(Precision.Q4, (DISTINCT_ROWS, 128)))
    weight = small[0].float()

    def through(stack: list[Linear], x: Tensor) -> Tensor:
        return [linear(x) for linear in stack][-1]

    def layer() -> Tensor:
        return [tiny(ops.rms_norm(small, weight, 1e-5)) for _ in range(LAYER_STEPS)][-1]

    works = [functools.partial(through, stack, row) for stack in stacks]
    (q4, q8, dense, prompt, overhead), share = _time([*works, lambda: stacks[0][0](chunk), layer])
    prompt_bytes = PROMPT_ROWS * _bytes(ops, Precision.Q4, shape)
    return Measurement(
        sizes[0] / q4, sizes[1] / q8, sizes[2] / dense, prompt_bytes / prompt, overhead, share < CALM_SHARE
    )


def _time(works: list[Callable[[], Tensor]]) -> tuple[list[float], float]:
    """Each one's seconds, and the share of the time that the device was ours.

    A pause falls on whichever work is running. So their proportions come from their quicker runs, and
    all the time that was lost is spread over them.
    """

    def once(work: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        work()[0, 0].item()  # waits for a GPU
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


def _stack(ops: Ops, form: Precision, shape: tuple[int, int], seconds: float) -> list[Linear]:
    """Fewer where loading is slow: such kernels are not held back by memory."""
    deadline = time.perf_counter() + seconds
    stack = list[Linear]()
    while len(stack) * _bytes(ops, form, shape) < FORMAT_BYTES * (4 if ops.device.type != "cpu" else 1):
        stack.append(ops.linear(_matrix(form, shape)))
        if ops.backend != "core" and time.perf_counter() > deadline:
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


def _bytes(ops: Ops, form: Precision, shape: tuple[int, int]) -> int:
    """As a model's costs count them."""
    return matrix_bytes(form, *shape, ops.backend)
