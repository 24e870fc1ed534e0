"""Compares a backend with the oracle, through the public interfaces alone.

A scenario is a function of a backend's `Ops` that returns a list of downloaded results. It never keeps a
value over a download, since a lazy backend need not.
"""

import functools

import pytest
import torch

from engines.backends.quantize import to_blocks
from engines.backends.tensors import to_hidden_states, to_tensor
from engines.formats.ggml import GGML_FORMATS
from engines.formats.matrix import PANEL, Matrix
from engines.precision import Precision
from tests.support.ggml_rows import ggml_matrix, random_ggml
from tests.support.shards import oracle_backend

# A row's error, as a share of its norm. A wrong layout gives about 1.
F32 = 5e-5
F16 = 0.01  # A GPU may multiply in f16 even at f32.
ROUNDED = 0.04  # Below f32, activations may be bf16 or 8-bit, and KV 16-bit or 8-bit.

ORACLE = oracle_backend()
GGML_NAMES = {form: name for name, form in GGML_FORMATS.items()}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def put(ops, tensor, exact=True):
    return ops.upload(to_hidden_states(tensor), exact)


def put_copy(ops, tensor, exact=True):
    """For an operation that uses its argument up. An upload may be the frame's own bytes, which are read-only."""
    return ops.take_rows(put(ops, tensor, exact), list(range(len(tensor))))


def get(ops, value):
    return to_tensor(ops.download(value)).float()


@functools.cache
def random_matrix(form, outputs, inputs, count=1, seed=0):
    """Weights that keep a row's size. With a count it is a stack, whose matrices each start a panel."""
    if isinstance(form, Precision):
        weights = noise(count, outputs, inputs, seed=seed) / inputs**0.5
        blocks = [to_blocks(form, each) for each in weights]
    else:
        name = GGML_NAMES[form]
        rows = random_ggml(name, count * outputs, inputs, inputs**-0.5, seed)
        blocks = [ggml_matrix(name, each).blocks for each in rows.split(outputs)]
    stack = torch.cat(blocks)
    return Matrix(form, outputs if count == 1 else PANEL * len(stack), inputs, stack)


def require(backend, *forms):
    for form in forms:
        if not backend.supports(form):
            pytest.skip(f"the {backend.name} backend has no kernel for {form}")


def tolerance_of(backend, exact):
    if not exact:
        return ROUNDED
    return F32 if backend.device == "cpu" else F16


def assert_rows_close(actual, expected, tolerance, share=1.0):
    """In each result, that share of the rows must be close. A row that is unusually small counts as typical."""
    assert [each.shape for each in actual] == [each.shape for each in expected]
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not theirs.numel():
            continue
        assert ours.isfinite().all(), f"result {index} is not finite"
        norms = theirs.norm(dim=1)
        errors = (ours - theirs).norm(dim=1) / norms.clamp(min=max(float(norms.mean()), 1e-20))
        wrong = (errors > tolerance).nonzero().flatten().tolist()
        assert len(wrong) <= (1 - share) * len(errors), (
            f"result {index} is off by up to {errors.max():.2g}, not {tolerance:.2g}, "
            f"in {len(wrong)} of {len(errors)} rows: {wrong[:12]}"
        )


@functools.cache
def _expected(scenario, *arguments):
    return scenario(ORACLE.ops, *arguments)


def assert_conforms(backend, scenario, *arguments, exact=True, slack=1):
    """Runs `scenario(ops, exact, *arguments)`. The oracle runs it once for all backends."""
    actual = scenario(backend.ops, exact, *arguments)
    assert_rows_close(actual, _expected(scenario, exact, *arguments), slack * tolerance_of(backend, exact))
