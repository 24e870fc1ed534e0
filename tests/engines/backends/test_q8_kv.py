"""Attention over KV in q8, on each instruction set and on torch, against f32 KV that the test has rounded."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from engines.backends.ops import Heads
from engines.backends.sizes import kv_token_bytes, q8_token_bytes
from engines.backends.torch.device_ops import DeviceOps
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch
from tests.support.shards import OnTensors, core_backend, span

ORACLE = TorchOps(torch.device("cpu"))
LENGTHS = (100, 1, 65)
HEADS = [
    Heads(3, 1, 64, 0.1),
    Heads(4, 2, 10, 0.3, window=20),
    Heads(5, 1, 112, 0.1, cap=3),
    Heads(2, 2, 33, 0.2),
    Heads(2, 1, 576, 0.04, keys_are_values=True),
]


def sequences(heads):
    """Rows whose sizes differ by position and by dimension, and some of which are zero."""
    generator = torch.Generator().manual_seed(0)
    made = []
    for length in LENGTHS:
        rows = torch.randn(length, heads.qkv_width, generator=generator)
        rows *= (
            torch.rand(length, 1, generator=generator) * 3 * torch.rand(heads.qkv_width, generator=generator)
        )
        rows[3::17] = 0
        made.append(rows)
    return made


def rounded(heads, qkv):
    """The same rows, with each 32 dimensions of a key or a value on 255 levels."""
    vectors = qkv.numpy().copy().reshape(len(qkv), -1, heads.dim)
    for first in range(0, heads.dim, 32):
        group = vectors[:, heads.queries :, first : first + 32]
        scale = (np.abs(group).max(axis=2, keepdims=True) / np.float32(127)).astype(np.float16)
        group[:] = np.rint(group / np.where(scale, scale, 1)).clip(-127, 127) * scale
    return torch.from_numpy(vectors).flatten(1)


def attended(ops, heads, rows, seed, q8=True):
    """Feeds the sequences in random chunks, on scattered pages whose unwritten bytes make NaN."""
    rng = random.Random(seed)
    pages = rng.sample(range(24), 24)
    cache = ops.new_cache(heads, 24, True, q8).fill_(-1)
    borrowing = replace(heads, borrows_kv=True)
    sinks = torch.linspace(-1, 2, heads.queries)[None]
    done = [0] * len(rows)
    outs = [[] for _ in rows]
    while tuple(done) != LENGTHS:
        counts = {i: min(rng.choice([1, 3, 16, 45]), end - done[i]) for i, end in enumerate(LENGTHS)}
        counts = {i: count for i, count in counts.items() if count}
        batch = Batch(tuple(span(done[i], count, pages[8 * i :]) for i, count in counts.items()))
        qkv = torch.cat([rows[i][done[i] :][:count] for i, count in counts.items()])
        own = ops.attention(heads, batch)(qkv, cache)
        borrowed = ops.attention(borrowing, batch)(qkv[:, : borrowing.qkv_width].contiguous(), cache, sinks)
        for i, piece in zip(counts, torch.cat([own, borrowed], dim=1).split([*counts.values()]), strict=True):
            outs[i].append(piece)
            done[i] += len(piece)
    return torch.cat([piece for pieces in outs for piece in pieces])


def expected(heads):
    return attended(ORACLE, heads, [rounded(heads, rows) for rows in sequences(heads)], seed=0, q8=False)


@pytest.mark.parametrize("heads", HEADS)
def test_the_core_is_right_and_gives_the_same_bits_in_any_chunks_and_instruction_set(open_core, heads):
    backend = open_core()
    out = attended(OnTensors(backend.ops), heads, sequences(heads), seed=0)
    torch.testing.assert_close(out, expected(heads), atol=5e-5, rtol=1e-4)
    other = open_core(3) if "portable" in (backend.kernels, core_backend().kernels) else core_backend(3)
    assert torch.equal(out, attended(OnTensors(other.ops), heads, sequences(heads), seed=1))


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("kind", [TorchOps, DeviceOps])
def test_torch_is_right(kind, heads, caplog):
    out = attended(kind(torch.device("cpu")), heads, sequences(heads), seed=1)
    torch.testing.assert_close(out, expected(heads), atol=5e-5, rtol=1e-4)
    assert not caplog.records


@pytest.mark.parametrize("heads", HEADS)
def test_no_cache_is_larger_than_planned(heads):
    planned = 5 * 16 * q8_token_bytes(heads)
    assert core_backend().ops.new_cache(heads, 5, False, True).nbytes == planned
    assert ORACLE.new_cache(heads, 5, False, True).nbytes <= planned
    assert q8_token_bytes(heads) <= 0.57 * kv_token_bytes(heads, exact=False)


def test_values_beyond_the_largest_scale_saturate(open_core):
    heads = Heads(1, 1, 16, 1.0)
    qkv = torch.tensor([[0.0] * 32 + [-1e9] * 16])
    for ops in (OnTensors(open_core().ops), ORACLE):
        out = ops.attention(heads, Batch((span(0, 1),)))(qkv, ops.new_cache(heads, 1, False, True))
        assert (out == -127 * 65504).all()
