"""The two models, and how many of their layers a machine has the memory, the disk and the time for."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import random_ggufs
from benchmarks.gpu.checks import Checked
from benchmarks.gpu.rows import PROMPT, STREAMS
from benchmarks.random_ggufs import Shapes, Tensor
from engines.backends.sizes import matrix_bytes
from engines.formats.ggml import GGML_FORMATS, from_ggml
from engines.precision import GgufType
from tests.support.ggml_rows import random_ggml

RESERVED_BYTES = 1 << 30  # of a device, for KV and working space
COPIES = 3  # on disk: the GGUF, its parts, and those in a backend's layout. Each takes a pass to make.
DISK_SPEED = 1e9  # bytes a second
# Shares of a model's time.
LOADING_SHARE = 0.4
ONE_SAMPLE_SHARE = 0.06  # for one sample of each row


@dataclass(frozen=True)
class RandomModel:
    name: str
    shapes: Callable[[int], Shapes]
    all_layers: int


MODELS = (
    RandomModel("Llama-3.1-8B", random_ggufs.llama_8b, all_layers=32),
    RandomModel("Qwen3-30B-A3B", random_ggufs.qwen3_30b, all_layers=48),
)


def choose_layers(model: RandomModel, target: Checked, seconds: float, disk_free: int) -> tuple[int, str]:
    """Returns the most layers that will do, and what rules out more. The least is one."""
    loading = COPIES * (_conversion_seconds_a_byte() + 1 / DISK_SPEED)
    limit = ""
    for layers in range(model.all_layers, 0, -1):
        shapes = model.shapes(layers)
        size = sum(tensor.nbytes for tensor in shapes.tensors)
        if _held_bytes(shapes, target.backend) + RESERVED_BYTES > target.budget:
            limit = "the device's memory"
        elif (COPIES + 1) * size > disk_free:
            limit = "the free disk"
        elif size * loading > LOADING_SHARE * seconds:
            limit = "the time to write and convert it"
        elif _sample_seconds(shapes, target) > ONE_SAMPLE_SHARE * seconds:
            limit = "the device's speed"
        else:
            return layers, limit
    return 1, limit


def _conversion_seconds_a_byte() -> float:
    raw = random_ggml("Q4_K", 512, 4096)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        from_ggml(GgufType.Q4_K, raw)
        times.append(time.perf_counter() - start)
    return min(times) / raw.numel()


def _matrices(shapes: Shapes) -> list[Tensor]:
    """Leaves out the embedding, which stays in its file."""
    return [each for each in shapes.tensors if each.kind in GGML_FORMATS and each.name != "token_embd.weight"]


def _held_bytes(shapes: Shapes, backend: str) -> int:
    return sum(
        matrix_bytes(GGML_FORMATS[each.kind], each.rows, each.shape[-1], backend)
        for each in _matrices(shapes)
    )


def _sample_seconds(shapes: Shapes, target: Checked) -> float:
    assert target.speed
    read = 0.0
    for tensor in _matrices(shapes):
        is_stack = len(tensor.shape) == 3
        read += tensor.nbytes * (shapes.settings["expert_used_count"] / tensor.shape[0] if is_stack else 1)
    batched_rows = PROMPT.prompt + STREAMS.streams * STREAMS.tokens
    return read * (2 * STREAMS.tokens / target.speed.q4 + batched_rows / target.speed.prompt)
