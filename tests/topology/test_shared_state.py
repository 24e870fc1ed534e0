"""Plans for models whose last layers must stay together, against searches that are done the slow way."""

import itertools
import random
from dataclasses import replace

from tests.support.states import MIB, nodes, offered, running, stocked, uneven
from tests.topology.test_uneven_layers import check, measured, random_layers, random_nodes, splits_that_fit
from topology.auto import TOLERANCE, choose
from topology.cost import predict, token_seconds
from topology.failover import look_ahead
from topology.left_out import left_out
from topology.offload import place_somehow
from topology.placement import offers, place
from topology.reconcile import decide, target
from topology.settling import settle
from topology.state import LayerCost, LoadOptions, Plan

REASON = "its layers share state"
SMALL = [LayerCost(1, 100 * MIB, page=1 << 20)] * 3 + [LayerCost(1, 100 * MIB)] * 3


def shared(layers, last_cut, **fields):
    marked = [replace(layer, may_start=0 < index <= last_cut) for index, layer in enumerate(layers)]
    return uneven(marked, unsplittable=REASON, **fields)


def allowed_splits(cluster, layers, last_cut):
    """Every split that fits, on any of the devices in any order."""
    rings = (ring for size in range(len(cluster)) for ring in itertools.permutations(cluster, size + 1))
    splits = (split for ring in rings for split in splits_that_fit(ring, layers))
    return [split for split in splits if len(layers) - split[-1][1] <= last_cut]


def test_no_kind_of_plan_parts_the_last_layers():
    split = offloaded = 0
    for seed in range(250):
        rng = random.Random(seed)
        layers = random_layers(rng, rng.randint(2, 24), experts=True)
        last_cut = rng.randrange(len(layers))
        wanted = shared(layers, last_cut)
        states = stocked(measured(rng, random_nodes(rng, rng.randint(1, 6), layers)), wanted)
        cluster = offers(states)
        plans = [place(cluster, wanted), choose(cluster, wanted), place_somehow(cluster, wanted)]
        plans = [plan for plan in plans if isinstance(plan, Plan)]
        if plans and not plans[0].offloaded:
            check(plans[0], cluster, layers)
            check(plans[1], cluster, layers)
            assert choose(offers(rng.sample(states, len(states))), wanted) == plans[1], seed
        if plans:
            outlook = look_ahead(running(states, replace(plans[0], id="p")), plans[0])
            plans += filter(None, [outlook.better, *outlook.fallbacks])
        for plan in plans:
            assert [layer for stage in plan.stages for layer in stage.layers] == list(range(len(layers)))
            assert plan.stages[-1].start <= last_cut, seed
        split += any(len(plan.stages) > 1 for plan in plans)
        offloaded += any(plan.offloaded for plan in plans)
    assert split > 60 and offloaded > 20


def test_a_plan_is_nearly_always_found_if_there_is_one_and_is_within_a_tenth_of_the_best():
    possible = missed = slow = 0
    for seed in range(300):
        rng = random.Random(seed)
        layers = random_layers(rng, rng.randint(2, 9))
        last_cut = rng.randrange(1, len(layers))
        wanted = shared(layers, last_cut)
        states = measured(rng, random_nodes(rng, rng.randint(2, 4), layers))
        splits = allowed_splits(offers(states), layers, last_cut)
        plan = choose(offers(states), wanted)
        possible += bool(splits)
        if isinstance(plan, Plan):
            best = min(token_seconds(split, wanted) for split in splits)
            slow += predict(states, plan) > TOLERANCE * best + 1e-9
        elif splits:
            assert len(states) > 2, seed
            missed += 1
    assert possible > 100 and missed <= possible / 30 and slow <= possible / 30


def test_the_largest_device_takes_the_last_layers():
    plan = place(offered(500, 270, 170), shared(SMALL, 2))
    assert [(stage.node, stage.start) for stage in plan.stages] == [("n1", 0), ("n2", 1), ("n0", 2)]
    assert plan.reason == "split by memory"


def test_a_refusal_and_a_node_that_is_left_out_are_told_why():
    assert (
        f"layers 2 to 5 must be on one device: {REASON}"
        in decide(nodes(400, 400, 400), shared(SMALL, 2)).reason
    )
    states = nodes(2000, 2000, 2000)
    plan = target(states, shared(SMALL, 1), None)
    reasons = left_out(states, running(states, plan), plan)
    assert list(reasons.values()) == [f"the model can't be split further: {REASON}"]


def test_beside_a_node_of_protocol_1_it_stays_whole():
    new, old = nodes(2000, 2000)
    plan = target([new, replace(old, protocol=1)], shared(SMALL, 2), None)
    assert (len(plan.stages), plan.reason) == (1, f"whole on one device: {REASON}")


def test_the_context_is_lowered_until_the_last_layers_hold_their_kv():
    layers = [LayerCost(1, 10 * MIB)] * 5 + [LayerCost(1, 10 * MIB, page=MIB)] * 2
    asked = shared(layers, 5, precision="", context=0, max_context=1 << 20, ask=LoadOptions("q4"))
    cluster = offered(*[3000] * 5)
    settled = settle(cluster, asked)
    assert settled.context > 8192 and isinstance(place(cluster, settled), Plan)
