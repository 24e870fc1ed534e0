"""Every backend's operations with weights, in every format."""

import pytest
import torch

from engines.backends.low_rank import Patch, Update
from engines.precision import FORMATS, GgufType, Precision
from tests.support.conformance import (
    ROUNDED,
    assert_conforms,
    assert_rows_close,
    get,
    noise,
    put,
    put_copy,
    random_matrix,
    require,
)


def products(ops, exact, form, outputs, inputs, loader="linear"):
    """Kernels change with the number of rows, and one row comes twice."""
    linear = getattr(ops, loader)(random_matrix(form, outputs, inputs))
    results = []
    for seed, (rows, adds) in enumerate([(1, False), (1, False), (1, True), (5, True), (70, False)]):
        x = put(ops, noise(rows, inputs, seed=seed), exact)
        y = linear(x, put(ops, noise(rows, outputs), exact)) if adds else linear(x)
        results.append(get(ops, y))
    return results


@pytest.mark.parametrize("form", FORMATS)
def test_linear(backend, form):
    require(backend, form)
    assert_conforms(backend, products, form, 72, 512, exact=form is Precision.F32)


@pytest.mark.parametrize("form", Precision)
@pytest.mark.parametrize(("outputs", "inputs"), [(33, 50), (95, 17), (13, 300), (64, 96)])
def test_linear_of_odd_sizes(backend, form, outputs, inputs):
    require(backend, form)
    assert_conforms(backend, products, form, outputs, inputs, exact=form is Precision.F32)


@pytest.mark.parametrize("form", [GgufType.Q4_1, GgufType.Q5_0, GgufType.IQ4_NL, GgufType.MXFP4])
def test_linear_of_an_odd_number_of_groups(backend, form):
    require(backend, form)
    assert_conforms(backend, products, form, 33, 96, exact=False)


@pytest.mark.parametrize("form", [*Precision, GgufType.Q4_K, GgufType.Q6_K, GgufType.IQ2_XS])
def test_expert_linear(backend, form):
    require(backend, form)
    assert_conforms(backend, products, form, 40, 256, "expert_linear", exact=form is Precision.F32)


def head_products(ops, exact, form, outputs, inputs):
    linear = ops.head_linear(random_matrix(form, outputs, inputs, count=3), 3, outputs)
    return [get(ops, linear(put(ops, noise(rows, 3 * inputs), exact))) for rows in (1, 5, 40)]


@pytest.mark.parametrize(
    ("form", "outputs", "inputs"),
    [*((form, 40, 20) for form in Precision), (Precision.Q8, 64, 32), (GgufType.Q4_K, 24, 256)],
)
def test_head_linear(backend, form, outputs, inputs):
    require(backend, form)
    assert_conforms(backend, head_products, form, outputs, inputs, exact=form is Precision.F32)


def embedded(ops, exact, form):
    table = random_matrix(form, 70, 50 if isinstance(form, Precision) else 256)
    plain = ops.embedding(table, 1, exact)
    scaled = ops.embedding(table, 50**0.5, exact)
    frames = [[69], [0], [3, 40, 3, 64], range(70)]
    return [get(ops, embed(tokens)) for embed in (plain, scaled) for tokens in frames]


@pytest.mark.parametrize("form", FORMATS)
def test_embedding(backend, form):
    require(backend, form)
    assert_conforms(backend, embedded, form, exact=form is Precision.F32)


@pytest.mark.parametrize("token", [-1, 70])
def test_a_token_outside_the_vocabulary_is_refused(backend, token):
    embed = backend.ops.embedding(random_matrix(Precision.F32, 70, 50), 1, True)
    with pytest.raises(ValueError, match="token"):
        get(backend.ops, embed([3, token]))


@pytest.mark.parametrize("form", Precision)
def test_tensor_ops(backend, form):
    require(backend, form)
    ops = backend.tensor_ops
    matrix = random_matrix(form, 33, 50)
    x = noise(5, 50)
    expected = x @ matrix.rows(torch.arange(33)).T
    given = x.to(ops.device, ops.activation_dtype(form is Precision.F32))
    actual = [load(matrix)(given).float().cpu() for load in (ops.linear, ops.expert_linear)]
    assert_rows_close(actual, [expected, expected], ROUNDED)


def update(seed, *pieces):
    """A piece is its first output, its outputs and its rank."""
    patches = [
        Patch(first, noise(rank, 33, seed=seed + first) / 6, noise(outputs, rank, seed=seed), 2 / rank)
        for first, outputs, rank in pieces
    ]
    return Update(92, patches)


def adapted(ops, exact):
    """Frames of one shape differ in their adapters, in those adapters' rows, and in their shares."""
    whole, fused = ops.low_ranks(
        [update(1, (0, 92, 8)), update(2, (3, 17, 1), (20, 5, 7), (40, 50, 18))], exact
    )
    [other] = ops.low_ranks([update(3, (0, 92, 8))], exact)
    frames = [
        (1, [(whole, {0: 1.0})]),
        (1, [(whole, {0: -0.5})]),
        (1, [(other, {0: 1.0})]),
        (6, [(fused, {0: 1.0, 4: 0.3})]),
        (6, [(fused, {5: 2.0, 1: 0.7})]),
        (6, [(whole, {0: 0.5, 1: 0.5, 2: 1.0}), (fused, {1: 0.5, 5: 1.0}), (other, {1: -1.0})]),
        (41, [(fused, {row: row / 9 - 1 for row in range(41) if row % 4})]),
    ]
    results = []
    for rows, used in frames:
        terms = [(low_rank, ops.row_shares(shares, rows)) for low_rank, shares in used]
        x = put(ops, noise(rows, 33), exact)
        y = put_copy(ops, noise(rows, 92, seed=1), exact)
        results.append(get(ops, ops.add_low_ranks(x, y, terms)))
    return results


def test_low_ranks(backend, exact):
    assert_conforms(backend, adapted, exact=exact)


@pytest.mark.parametrize("shares", [{}, {2: 1.0}, {-1: 1.0}])
def test_shares_of_rows_that_the_batch_lacks_are_refused(backend, shares):
    with pytest.raises(ValueError, match="some of 2 rows"):
        backend.ops.row_shares(shares, 2)
