"""Every backend's operations on rows, which have no matrix and no state."""

import numpy as np
import pytest
import torch

from engines.backends.ops import Clamp
from engines.backends.tensors import to_hidden_states
from tests.support.conformance import (
    assert_conforms,
    assert_rows_close,
    get,
    noise,
    put,
    put_copy,
    tolerance_of,
)


def vector(*shape):
    return noise(*shape, seed=9).numpy()


# Each takes two values of the same shape, and may use up the first.
OPERATIONS = {
    "add": lambda ops, x, y, width: ops.add(x, y),
    "scale": lambda ops, x, y, width: ops.scale(x, -0.37),
    "to_f32": lambda ops, x, y, width: ops.to_f32(x),
    "bias": lambda ops, x, y, width: ops.bias(vector(width))(x),
    "constant": lambda ops, x, y, width: ops.concat_rows([ops.constant(vector(width)), ops.to_f32(x)]),
    "rms_norm": lambda ops, x, y, width: ops.rms_norm(vector(width), 1e-5)(x),
    "rms_norm epsilon": lambda ops, x, y, width: ops.rms_norm(vector(width), 9.0)(x),
    "head_norms of all": lambda ops, x, y, width: ops.head_norms(vector(2, width // 2), 0.5)(x),
    "head_norms of some": lambda ops, x, y, width: ops.head_norms(vector(3, width // 5), 1e-6)(x),
    "silu": lambda ops, x, y, width: ops.gate(x, False),
    "gelu": lambda ops, x, y, width: ops.gate(x, True),
    "clamped_gate": lambda ops, x, y, width: ops.clamped_gate(x, Clamp(1.5, 1.702)),
    "sigmoid_gate": lambda ops, x, y, width: ops.sigmoid_gate(x, y),
    "sigmoid_gate by row": lambda ops, x, y, width: ops.sigmoid_gate(x, ops.columns(np.array([3]))(y)),
    "soft_cap": lambda ops, x, y, width: ops.soft_cap(x, 2.5),
    "columns in a run": lambda ops, x, y, width: ops.columns(np.arange(3, width - 2))(x),
    "columns in any order": lambda ops, x, y, width: ops.columns(np.arange(width + 5) * 7 % width)(x),
    "concat_rows": lambda ops, x, y, width: ops.concat_rows([x, ops.take_rows(y, [0]), y]),
    "concat_rows of one": lambda ops, x, y, width: ops.concat_rows([x]),
    "concat_columns": lambda ops, x, y, width: ops.concat_columns([x, ops.columns(np.arange(1, 4))(y), y]),
    "gate of columns": lambda ops, x, y, width: ops.gate(ops.columns(np.arange(1, width - 1))(x), False),
}


def operated(ops, exact, name):
    results = []
    for seed, (rows, width) in enumerate([(1, 64), (1, 64), (7, 50), (37, 330)]):
        x = put_copy(ops, 3 * noise(rows, width, seed=seed), exact)
        y = put(ops, 3 * noise(rows, width, seed=seed + 10), exact)
        results.append(get(ops, OPERATIONS[name](ops, x, y, width)))
    return results


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(backend, name, exact):
    assert_conforms(backend, operated, name, exact=exact)


def taken_rows(ops, exact):
    choices = [[4], [2], [8, 0, 8, 3], [1, 2, 3, 4], (5, 6), range(2, 6), range(3, 7), range(9), []]
    return [get(ops, ops.take_rows(put(ops, noise(9, 21), exact), rows)) for rows in choices]


def test_take_rows(backend, exact):
    assert_conforms(backend, taken_rows, exact=exact)


def saturated(ops, exact):
    x = torch.tensor([[200.0, -200.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0]])
    return [
        get(ops, OPERATIONS[name](ops, put_copy(ops, x), put(ops, -x), 8))
        for name in ("silu", "gelu", "clamped_gate", "sigmoid_gate", "soft_cap", "rms_norm")
    ]


def test_activations_saturate(backend):
    assert_conforms(backend, saturated)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [0, 3])
def test_hidden_states_of_any_dtype_arrive_unchanged(backend, dtype, rows):
    sent = noise(rows, 5).to(dtype)
    assert torch.equal(get(backend.ops, backend.ops.upload(to_hidden_states(sent), True)), sent.float())


def test_a_residual_beyond_f16_survives(backend, exact):
    ops = backend.ops
    x = 1e6 * noise(3, 40)
    total = ops.add(put(ops, x, exact), put(ops, x, exact))
    assert_rows_close([get(ops, total)], [2 * x], tolerance_of(backend, exact))


def test_downloaded_floats_are_the_callers_own(backend):
    ops = backend.ops
    first = ops.download_floats(ops.scale(put_copy(ops, noise(3, 10)), 2))
    first += 1
    second = ops.download_floats(ops.scale(put_copy(ops, noise(3, 10, seed=1)), 2))
    assert first.dtype == np.float32
    assert np.array_equal(first, 2 * noise(3, 10).numpy() + 1)
    assert np.array_equal(second, 2 * noise(3, 10, seed=1).numpy())


def test_evaluated_values_outlast_other_downloads(backend):
    ops = backend.ops
    kept = []
    for seed in range(2):
        values = [ops.scale(put_copy(ops, noise(3, 10, seed=seed)), factor) for factor in (2, 4)]
        ops.evaluate(values)
        kept += values
    for _ in range(2):
        assert torch.equal(get(ops, ops.add(kept[0], kept[3])), 2 * noise(3, 10) + 4 * noise(3, 10, seed=1))
        assert torch.equal(get(ops, kept[1]), 4 * noise(3, 10))


def test_an_argument_that_is_not_used_up_keeps_its_values(backend):
    ops = backend.ops
    x = put_copy(ops, noise(4, 16))
    others = [ops.rms_norm(vector(16), 1e-5)(x), ops.gate(x, False), ops.add(x, x)]
    assert torch.equal(get(ops, ops.concat_columns([*others, x]))[:, -16:], noise(4, 16))
