"""Windowed layers are planned by their window, and their pool is what was planned."""

import random
from dataclasses import replace

from tests.support.states import MIB, nodes, offered, uneven
from topology.placement import place, place_reduced
from topology.reconcile import target
from topology.settling import settle
from topology.state import LayerCost, LoadOptions, Plan, pages_for
from topology.windows import window_pages

FULL = LayerCost(1, 10 * MIB, page=64 << 10)


def gemma_like(window=1024, **fields):
    return uneven(([replace(FULL, window=window)] * 5 + [FULL]) * 4, **fields)


def test_a_long_context_costs_windowed_layers_two_windows_and_the_chunks_in_flight():
    plan = place(offered(1500), gemma_like(context=32768))
    assert (plan.pages, window_pages(plan)) == (2048, 192)
    assert plan.stages[0].memory == (100 + 1 + 240 + 4 * 128 + 20 * 12) * MIB


def test_a_context_within_that_has_no_pool_of_its_own():
    assert window_pages(place(offered(1500), gemma_like(context=2048))) == 0


def test_the_context_that_is_chosen_counts_only_their_window():
    def context(window):
        unsettled = gemma_like(window, context=0, max_context=1 << 20, ask=LoadOptions("q4"))
        return settle(offered(341 + 2 * (240 + 512)), unsettled).context

    assert (context(0), context(1024)) == (7936, 32768)


def test_beside_an_old_node_they_use_the_main_pool():
    new, other = nodes(3000, 3000)
    model = gemma_like(context=32768, ask=LoadOptions(placement="memory"))
    assert window_pages(target([new, other], model, None)) > 0
    assert window_pages(target([new, replace(other, protocol=1)], model, None)) == 0


def test_the_pool_holds_a_window_and_fits_its_plans_memory_even_after_a_loss():
    pools = 0
    for seed in range(200):
        rng = random.Random(seed)
        window = rng.choice([20, 128, 1024, 4096])
        model = gemma_like(window, context=rng.choice([1000, 4096, 30_000]))
        devices = offered(*(rng.randint(300, 3000) for _ in range(rng.randint(1, 3))))
        plan = place(devices, model)
        plan = plan if isinstance(plan, Plan) else place_reduced(devices, model)
        if plan is None or not window_pages(plan):
            continue
        pools += 1
        assert window_pages(plan) >= pages_for(window) + 3
        for stage in plan.stages:
            pages = sum(plan.pages if index % 6 == 5 else window_pages(plan) for index in stage.layers)
            assert pages * FULL.page + len(stage.layers) * FULL.weights <= stage.memory
    assert pools > 50
