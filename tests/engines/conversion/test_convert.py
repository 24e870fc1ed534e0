"""Every way to lay out a checkpoint's values gives the blocks of the plain matrix."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.backends.quantize import to_blocks
from engines.conversion import convert as conversion
from engines.conversion.source import WeightSource
from engines.conversion.weight import Weight
from engines.errors import ModelError
from engines.formats.pieces import whole
from engines.precision import Precision


def source(values):
    return WeightSource("it", tuple(values.shape), lambda step: iter(torch.atleast_1d(values).split(step)))


def converted(weight):
    return whole(conversion.convert(weight))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    experts=st.integers(1, 3),
    rows=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    inputs=st.integers(1, 100),
    precision=st.sampled_from(Precision),
    read_weights=st.sampled_from([1, 5000, 1 << 22]),
)
def test_any_layout_and_any_slices_give_the_same_blocks(experts, rows, inputs, precision, read_weights):
    values = torch.randn(experts, sum(rows), inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = torch.stack([to_blocks(precision, matrix.float()) for matrix in values])
    groups = tuple(tuple(map(source, matrix.split(rows))) for matrix in values)
    cases = [
        (Weight(groups, precision), expected.flatten(0, 1)),
        (Weight(((source(values),),), precision), expected.flatten(0, 1)),
        (Weight(((source(values),),), precision, indexed=True), expected),
        (Weight(((source(values.mT),),), precision, transposed=True, indexed=True), expected),
        (Weight(((source(values[0].T),),), precision, transposed=True), expected[0]),
    ]
    with mock.patch.object(conversion, "READ_WEIGHTS", read_weights):
        for weight, blocks in cases:
            assert torch.equal(converted(weight), blocks)
            assert weight.size("core") == blocks.nbytes
            assert torch.equal(weight.matrices(blocks)[-1].blocks, expected[weight.count - 1])


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 4)])
def test_a_plain_tensor_keeps_its_shape_as_f32(shape):
    values = torch.full(shape, 1.5, dtype=torch.float16)
    weight = Weight(((source(values),),))
    torch.testing.assert_close(converted(weight), values.float(), atol=0, rtol=0)
    assert weight.size("torch") == 4 * values.numel()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4,), {}),
        ((4, 4), {"form": Precision.Q8}),
        ((4, 4), {"form": Precision.Q8, "transposed": True}),
        ((2, 4, 4), {"form": Precision.Q8}),
    ],
)
def test_a_value_that_is_not_finite_is_refused(shape, options, value):
    values = torch.ones(shape)
    values.view(-1)[-1] = value
    with pytest.raises(ModelError, match="it holds values that are not finite"):
        converted(Weight(((source(values),),), **options))


def test_a_bound_may_be_infinite():
    bounds = torch.tensor([0, torch.inf])
    assert torch.equal(converted(Weight(((source(bounds),),), allows_infinity=True)), bounds)
