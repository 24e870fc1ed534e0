"""A page that is read from one pool and written to another gives the same logits."""

import random

import pytest
import torch

from engines.precision import Precision
from tests.support.families import family_model
from tests.support.shards import Model, core_backend, oracle_backend, span

TOKENS = random.Random(0).choices(range(200), k=40)


@pytest.mark.parametrize("open_backend", [core_backend, oracle_backend])
@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q8])
def test_pages_move_between_pools_of_different_sizes(tmp_path, open_backend, precision):
    backend = open_backend()
    model = Model(family_model(tmp_path, "llama odd sizes"), precision)
    old, new = model.ring(backend, pages=5), model.ring(backend, pages=9)
    old.run(TOKENS[:32], span(0, 32, [4, 1], wanted=0))
    for layer, state in old[0].states.items():
        for source, target in [(4, 2), (1, 8)]:
            backend.write_page(
                new[0].states[layer], target, 9, memoryview(backend.read_page(state, source, 5))
            )
    expected = old.run(TOKENS[32:], span(32, 8, [4, 1, 0]))
    assert torch.equal(new.run(TOKENS[32:], span(32, 8, [2, 8, 3])), expected)

    with pytest.raises(ValueError):
        backend.write_page(new[0].states[0], 0, 9, memoryview(backend.read_page(state, 0, 5)[1:]))


def test_a_page_of_bf16_is_not_taken_for_f16():
    backend = oracle_backend()
    page = backend.read_page(torch.ones(2, 8, dtype=torch.bfloat16), 0, 2)
    with pytest.raises(ValueError, match="float16"):
        backend.write_page(torch.ones(2, 8, dtype=torch.float16), 0, 2, memoryview(page))


@pytest.mark.parametrize("open_backend", [core_backend, oracle_backend])
def test_a_windowed_layer_reads_nothing_of_the_pages_before_its_window(tmp_path, open_backend):
    backend = open_backend()
    tokens = TOKENS * 2
    ring = Model(family_model(tmp_path, "mistral"), Precision.F32).ring(backend, pages=6)
    ring.run(tokens[:72], span(0, 72, wanted=0))
    expected = ring.run(tokens[72:], span(72, 8))
    for state in ring[0].states.values():
        state.reshape(6, -1)[5] = torch.nan
    assert torch.equal(ring.run(tokens[72:], span(72, 8, [5, 5, 5, 3, 4])), expected)
