"""Compares each kind of a backend's operations with the oracle, on small random inputs, in about a second."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from engines.backends.delta_net import CONV_TAPS, DeltaHeads
from engines.backends.interface import Backend
from engines.backends.low_rank import Patch, Update
from engines.backends.ops import Floats, Heads, Mixture, Ops, Rotary, V
from engines.backends.quantize import to_blocks
from engines.backends.tensors import to_hidden_states
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch, Save, Span, pages_for
from engines.formats.ggml import from_ggml
from engines.formats.matrix import Matrix
from engines.precision import Format, GgufType, Precision

TOLERANCE = (
    0.05  # of a result's norm. Rounding to bf16 or to 8 bits gives a fifth of that, and a fault far more.
)
WIDTH = 512
OUTPUTS = 96
ROW_COUNTS = (1, 5, 70)  # GPUs have one kernel for a single row, one for a few and one for many
COMMON_FORMATS = (*Precision, GgufType.Q4_K, GgufType.Q6_K)
# Each frame's rows for two sequences. The first passes 1,024 positions, where MPS changes its kernel.
ATTENTION_FRAMES = ((500, 3), (500, 1), (70, 9), (1, 1))
SHORT_FRAMES = ((70, 3), (1, 1))
_SCALE_OFFSETS = {GgufType.Q4_K: (0, 2), GgufType.Q6_K: (208,)}  # of the f16 numbers in a block of GGUF's

Case = Callable[[Ops[Any]], Iterator[Floats]]


@dataclass(frozen=True)
class Fault:
    text: str
    wrong: bool  # the operation gave a wrong result. Otherwise it raised an error, as a busy device does.


def check(backend: Backend) -> list[str]:
    """Returns a clause for each kind of operation that fails. Call it on the device's thread.

    A faulty driver may also abort or hang, so a node calls it in a child process.
    """
    return [fault.text for fault in find_faults(backend)]


def find_faults(backend: Backend) -> Iterator[Fault]:
    oracle = TorchOps(torch.device("cpu"))
    for name, case in _cases(backend).items():
        try:
            results = list(case(backend.ops))
        except Exception as error:  # each library has errors of its own
            yield Fault(f"its {name} fails: {first_line(error)}", wrong=False)
            continue
        if not all(map(_is_close, results, case(oracle))):
            yield Fault(f"its {name} gives a wrong result", wrong=True)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _cases(backend: Backend) -> dict[str, Case]:
    cases: dict[str, Case] = {"embedding, norm or gate": _small_operations}
    for form in filter(backend.supports, COMMON_FORMATS):
        cases[f"{form} matmul"] = functools.partial(_matmul, form)
    cases["paged attention"] = _attention
    cases["mixture of experts"] = _experts
    cases["delta net"] = _delta_net
    cases["LoRA"] = _low_rank
    return cases


def _is_close(result: Floats, expected: Floats) -> bool:
    if result.shape != expected.shape:
        return False
    return bool(np.linalg.norm(result - expected) <= TOLERANCE * np.linalg.norm(expected))


def _noise(*shape: int, seed: int = 0) -> Tensor:
    """Returns normal values that bf16 holds exactly, so that every backend starts from the same ones."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def _input(ops: Ops[V], rows: int, width: int, seed: int = 1, exact: bool = False) -> V:
    return _computed(ops, _noise(rows, width, seed=seed), exact)


def _computed(ops: Ops[V], values: Tensor, exact: bool) -> V:
    """Returns the values as an operation's result. Unlike an upload, that may be used up."""
    half = ops.upload(to_hidden_states(values / 2), exact)
    return ops.add(half, half)


def _matrix(form: Format, outputs: int, inputs: int) -> Matrix:
    if isinstance(form, Precision):
        return Matrix(form, outputs, inputs, to_blocks(form, _noise(outputs, inputs) / inputs**0.5))
    weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[form]]
    shape = (outputs, inputs // weights, length)
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for offset in _SCALE_OFFSETS[form]:
        blocks[..., offset : offset + 2] = torch.tensor([2.0**-12], dtype=torch.float16).view(torch.uint8)
    return Matrix(form, outputs, inputs, from_ggml(form, blocks.flatten(1)))


def _small_operations(ops: Ops[V]) -> Iterator[Floats]:
    embed = ops.embedding(_matrix(Precision.Q8, OUTPUTS, WIDTH), 2.0, exact=False)
    norm = ops.rms_norm(_noise(WIDTH).numpy(), 1e-5)
    for gelu in (False, True):
        x = ops.add(norm(embed([5, OUTPUTS - 1, 0])), _input(ops, 3, WIDTH))
        yield ops.download_floats(ops.take_rows(ops.gate(x, gelu), [2, 0]))


def _matmul(form: Format, ops: Ops[V]) -> Iterator[Floats]:
    linear = ops.linear(_matrix(form, OUTPUTS, WIDTH))
    for rows in ROW_COUNTS:
        yield ops.download_floats(linear(_input(ops, rows, WIDTH, exact=form is Precision.F32)))


def _batches(frames: tuple[tuple[int, int], ...], pages: int) -> Iterator[Batch]:
    """Yields each frame's batch. The two sequences have shuffled pages, and a cell each."""
    tables = np.random.default_rng(0).permutation(pages).astype(np.int32)
    positions = [0, 0]
    for counts in frames:
        spans = []
        for slot, count in enumerate(counts):
            end = positions[slot] + count
            table = tables[::-1] if slot else tables
            own = table[: pages_for(end)].copy()
            saves = (Save(end, slot),)
            spans.append(Span(slot, positions[slot], count, own, 1, source_cell=slot, saves=saves))
            positions[slot] = end
        yield Batch(tuple(spans))


def _attention(ops: Ops[V]) -> Iterator[Floats]:
    yield from _attended(ops, Heads(queries=4, kv=2, dim=128, scale=128**-0.5), ATTENTION_FRAMES)
    # A position's keys are more than one group of a GPU's threads copies.
    yield from _attended(ops, Heads(queries=18, kv=18, dim=128, scale=128**-0.5), SHORT_FRAMES)


def _attended(ops: Ops[V], heads: Heads, frames: tuple[tuple[int, int], ...]) -> Iterator[Floats]:
    rotary = Rotary(tuple(10000 ** (-pair / 64) for pair in range(64)))
    pages = 72
    cache = ops.new_cache(heads, pages, exact=False)
    for seed, batch in enumerate(_batches(frames, pages)):
        qkv = ops.rope(heads, rotary, batch)(_input(ops, batch.rows, heads.qkv_width, seed))
        result = ops.download_floats(ops.attention(heads, batch)(qkv, cache))
        # A long sequence's values are means of many, and so small. The other's would hide a fault in them.
        yield from np.split(result, [batch.spans[0].count])


def _experts(ops: Ops[V]) -> Iterator[Floats]:
    mixture = Mixture(experts=8, chosen=2, mlp_width=64, normalize=True)
    gate_up = _matrix(Precision.Q4, mixture.experts * 2 * mixture.mlp_width, WIDTH)
    down = _matrix(Precision.Q4, mixture.experts * WIDTH, mixture.mlp_width)
    experts = ops.experts(mixture, gate_up, down)
    for rows in ROW_COUNTS:
        # No two experts' logits are close, or rounding could choose between them.
        ranks = _noise(rows, mixture.experts).argsort(dim=1)
        logits = _computed(ops, ranks / 2, exact=True)
        yield ops.download_floats(experts(_input(ops, rows, WIDTH), logits))


def _delta_net(ops: Ops[V]) -> Iterator[Floats]:
    heads = DeltaHeads(keys=1, values=2, key_dim=128, value_dim=128, epsilon=1e-6)
    cells = ops.new_cells(heads, 2)
    taps = ops.constant(_noise(CONV_TAPS * heads.channels).numpy())
    decay = ops.constant(np.array([-0.01, -0.5, 0.25, -0.25], np.float32))
    norm = ops.constant(_noise(heads.value_dim).numpy())
    for seed, batch in enumerate(_batches(SHORT_FRAMES, pages=8)):
        qkvz = _input(ops, batch.rows, heads.qkvz_width, seed)
        strengths = _input(ops, batch.rows, 2 * heads.values, seed)
        yield ops.download_floats(ops.delta_net(heads, batch)(qkvz, strengths, cells, taps, decay, norm))


def _low_rank(ops: Ops[V]) -> Iterator[Floats]:
    patch = Patch(first=32, a=_noise(8, WIDTH), b=_noise(OUTPUTS - 32, 8), scale=0.02)
    (update,) = ops.low_ranks([Update(OUTPUTS, [patch])], exact=False)
    terms = [(update, ops.row_shares({0: 1.0, 3: 0.5}, 5))]
    yield ops.download_floats(ops.add_low_ranks(_input(ops, 5, WIDTH), _input(ops, 5, OUTPUTS), terms))
