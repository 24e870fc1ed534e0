"""Every backend's gated delta net, and its cells."""

from dataclasses import replace

import pytest
import torch

from engines.backends.delta_net import CONV_TAPS, DeltaHeads
from engines.batch import Batch, Save
from tests.support.conformance import assert_conforms, get, noise, put
from tests.support.shards import span

SHAPES = {
    "square": DeltaHeads(2, 2, 128, 128, 1e-6),
    "grouped": DeltaHeads(2, 4, 32, 32, 1e-6),
    "tiled": DeltaHeads(2, 4, 32, 32, 1e-6, tiled=True),
    "odd tiled": DeltaHeads(2, 6, 10, 37, 1e-3, tiled=True),
    "odd": DeltaHeads(3, 6, 33, 5, 1e-3),
}
CELLS = 12
FRAMES = [
    [span(0, 70, saves=[(2, 4), (16, 5), (70, 6)]), span(0, 1, slot=1)],
    [span(70, 1), span(1, 1, slot=1)],
    [span(2, 1, slot=1), span(71, 1)],
    [span(16, 1, slot=2, source=5), span(2, 1, slot=3, source=4)],
    # Draft tokens each leave a cell, and the next frame goes on from one of those.
    [span(72, 3, saves=[(73, 7), (74, 8)]), span(3, 19, slot=1), span(70, 2, slot=9, source=6)],
    [span(73, 1, source=7)],
    [span(17, 1, slot=2)],
    [span(0, 1, slot=2)],  # A new sequence starts from zeros in a used cell.
    [span(16, 5, slot=10, source=5), span(16, 5, slot=11, source=5), span(1, 5, slot=2)],
]


class Layer:
    """Its heads' memories range from endless to short."""

    def __init__(self, ops, exact, heads, cells=CELLS):
        self.ops = ops
        self.exact = exact
        self.heads = heads
        self.cells = ops.new_cells(heads, cells)
        decay = torch.cat([-torch.logspace(-4, 0, heads.values), noise(heads.values)])
        constants = (noise(CONV_TAPS * heads.channels), decay, noise(heads.value_dim))
        self.constants = [ops.constant(each.numpy()) for each in constants]

    def run(self, spans, seed=0):
        ops = self.ops
        batch = Batch(tuple(spans))
        # The inputs are exact in bf16, since a head's norm can magnify their rounding.
        qkvz = put(ops, noise(batch.rows, self.heads.qkvz_width, seed=seed).bfloat16(), self.exact)
        strengths = put(ops, 2 * noise(batch.rows, 2 * self.heads.values, seed=seed).bfloat16(), self.exact)
        return get(ops, ops.delta_net(self.heads, batch)(qkvz, strengths, self.cells, *self.constants))


def recurred(ops, exact, heads):
    layer = Layer(ops, exact, heads)
    return [layer.run(spans, seed) for seed, spans in enumerate(FRAMES)]


@pytest.mark.parametrize("shape", SHAPES)
def test_states_are_carried_saved_and_resumed(backend, shape, exact):
    slack = 10 if exact and backend.device == "cpu" else 1  # The oracle takes a chunk's rows at once.
    assert_conforms(backend, recurred, SHAPES[shape], exact=exact, slack=slack)


@pytest.mark.parametrize("shape", ["grouped", "odd"])
def test_a_cell_moves_between_pools_of_different_sizes(backend, shape):
    old = Layer(backend.ops, True, SHAPES[shape], cells=3)
    new = Layer(backend.ops, True, SHAPES[shape])
    old.run([span(0, 20, slot=2)])
    cell = backend.read_page(old.cells, 2, 3)
    backend.write_page(new.cells, 7, CELLS, memoryview(cell))
    assert torch.equal(new.run([span(20, 4, slot=7)], seed=1), old.run([span(20, 4, slot=2)], seed=1))
    with pytest.raises(ValueError):
        backend.write_page(new.cells, 7, CELLS, memoryview(cell[1:]))


@pytest.mark.parametrize(
    "spans",
    [
        [span(0, 2, slot=CELLS)],
        [span(3, 2, source=CELLS)],
        [span(3, 2, source=-1)],
        [span(0, 2), span(0, 2)],
        [span(3, 2, source=1, saves=[(4, 1)])],
        [replace(span(0, 2), saves=())],
        [replace(span(0, 2), saves=(Save(3, 0),))],
    ],
)
def test_malformed_cells_are_refused(backend, spans):
    with pytest.raises(ValueError, match=r"cell|state"):
        Layer(backend.ops, True, SHAPES["grouped"]).run(spans)
