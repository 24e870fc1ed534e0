"""Plans for models whose layers differ, against sums and searches that are done the slow way."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from tests.support.states import MIB, hybrid, nodes, offered, running, speed, stocked, timed, uneven
from topology.auto import TOLERANCE, choose
from topology.cost import predict, stage_seconds, token_seconds
from topology.layers import without_layers
from topology.left_out import left_out
from topology.offload import place_somehow
from topology.placement import DoesNotFit, offers, place, ring_order
from topology.preview import disk_bytes, download_bytes
from topology.reconcile import decide
from topology.settling import settle
from topology.state import Device, File, LayerCost, LoadOptions, Plan, StoredLayers

GB = 10**9
PAGES = 64  # of the context of 1024 tokens


def random_layers(rng, count, experts=False):
    kinds = []
    for _ in range(rng.randint(2, 4)):
        weights = rng.choice([4, 20, 60, 200]) * MIB
        kinds.append(
            LayerCost(
                count=1,
                weights=weights,
                page=rng.choice([0, 0, 16 << 10, 256 << 10]),
                state=rng.choice([0, 0, 3 * MIB]),
                read=weights // rng.choice([1, 1, 8]),
                experts=rng.choice([0, weights * 3 // 4]) if experts else 0,
            )
        )
    return rng.choices(kinds, k=count)


def random_nodes(rng, size, layers):
    """Nodes of either backend, which together have roughly what the model needs."""
    total = needs(layers, range(len(layers)), "core") * rng.choice([0.8, 1, 1.2, 1.6, 4])
    budgets = [int(total / size * rng.uniform(0.2, 2)) for _ in range(size)]
    return nodes(*((Device("cpu", budget, backend=rng.choice(["core", "torch"])),) for budget in budgets))


def measured(rng, states):
    access = rng.choices([0.0002, 0.0002, 0.003, 0.02], k=len(states))
    speeds = [rng.choice([5, 20, 30, 100]) * rng.uniform(0.9, 1.1) for _ in states]
    return timed(states, speeds, lambda one, other: access[one] + access[other])


def needs(layers, held, backend, pages=PAGES):
    """The memory of a stage of `uneven(layers)`."""
    quarters = 4 if backend == "core" else 5
    own = [layers[index] for index in held]
    fixed = 101 * MIB if held[0] == 0 else MIB
    return fixed + sum(layer.weights * quarters // 4 + layer.state + pages * layer.page for layer in own)


def splits_that_fit(ring, layers):
    """Every split that gives each of these devices a layer."""
    for cuts in itertools.combinations(range(1, len(layers)), len(ring) - 1):
        ranges = list(itertools.starmap(range, itertools.pairwise([0, *cuts, len(layers)])))
        stages = list(zip(ring, ranges, strict=True))
        if all(needs(layers, held, offer.device.backend) <= offer.free for offer, held in stages):
            yield [(offer, len(held)) for offer, held in stages]


def some_split_fits(cluster, layers):
    """Whether one does with any head, followed by any of the others in the ring's order."""
    ordered = ring_order(cluster, None)
    for head in ordered:
        others = [offer for offer in ordered if offer is not head]
        for count in range(len(ordered)):
            if any(
                any(splits_that_fit([head, *rest], layers)) for rest in itertools.combinations(others, count)
            ):
                return True
    return False


def check(plan, cluster, layers):
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(len(layers)))
    assert plan.pages >= PAGES
    unused = {offer.key: offer for offer in cluster}
    for stage in plan.stages:
        offer = unused.pop(stage.key)
        memory = needs(layers, stage.layers, offer.device.backend, plan.pages)
        if stage.expert_cache:
            memory += stage.expert_cache - sum(layers[index].experts for index in stage.layers)
            assert stage.expert_cache >= max(layers[index].experts for index in stage.layers) // 8
        assert memory == stage.memory <= offer.free


def test_a_model_is_placed_exactly_when_some_split_fits_and_no_stage_is_over_its_offer():
    placed = 0
    for seed in range(600):
        rng = random.Random(seed)
        layers = random_layers(rng, rng.randint(1, 9))
        cluster = offers(measured(rng, random_nodes(rng, rng.randint(1, 5), layers)))
        possible = some_split_fits(cluster, layers)
        for plan in (place(cluster, uneven(layers)), choose(cluster, uneven(layers))):
            assert isinstance(plan, Plan) == possible, seed
            if possible:
                check(plan, cluster, layers)
        placed += 1 if possible else 0
    assert 200 < placed < 500


def test_an_offloaded_plan_is_found_whenever_the_dense_parts_and_the_least_cache_fit():
    offloaded = 0
    for seed in range(200):
        rng = random.Random(seed)
        layers = random_layers(rng, rng.randint(1, 8), experts=True)
        dense = [replace(layer, weights=layer.weights - layer.experts) for layer in layers]
        budgets = [node.devices[0].budget / MIB for node in random_nodes(rng, rng.randint(1, 4), dense)]
        cluster = offered(*budgets)
        least_cache = max(layer.experts for layer in layers) // 8
        beside_caches = [replace(offer, free=offer.free - least_cache) for offer in cluster]
        plan = place_somehow(cluster, uneven(layers))
        possible = some_split_fits(cluster, layers) or some_split_fits(beside_caches, dense)
        assert isinstance(plan, Plan) == possible, seed
        if possible:
            check(plan, cluster, layers)
            offloaded += 1 if plan.offloaded else 0
    assert offloaded > 20


def test_a_chosen_plan_is_nearly_always_within_a_tenth_of_the_best_that_exists():
    ratios = []
    for seed in range(200):
        rng = random.Random(seed)
        layers = random_layers(rng, rng.randint(2, 10))
        wanted = uneven(layers)
        states = measured(rng, random_nodes(rng, rng.randint(2, 4), layers))
        cluster = offers(states)
        plan = choose(cluster, wanted)
        if isinstance(plan, Plan):
            rings = (ring for size in range(1, 5) for ring in itertools.permutations(cluster, size))
            best = min(
                token_seconds(split, wanted) for ring in rings for split in splits_that_fit(ring, layers)
            )
            ratios.append(predict(states, plan) / best)
    assert len([ratio for ratio in ratios if ratio > TOLERANCE + 1e-9]) <= len(ratios) / 30


@pytest.mark.parametrize("size", [2, 3, 5, 8, 16, 64])
def test_plans_are_the_same_on_every_node_never_much_slower_than_by_memory_and_settle(size):
    for seed in range(192 // size):
        rng = random.Random(seed)
        layers = random_layers(rng, rng.choice([5, 24, 80]))
        wanted = uneven(layers)
        states = stocked(measured(rng, random_nodes(rng, size, layers)), wanted)
        plain = place(offers(states), wanted)
        if isinstance(plain, DoesNotFit):
            continue
        plan = choose(offers(states), wanted)
        check(plan, offers(states), layers)
        assert predict(states, plan) <= TOLERANCE * predict(states, plain) + 1e-9
        assert choose(offers(rng.sample(states, size)), wanted) == plan
        for _ in range(3):
            step = decide(running(states, plain), wanted)
            plain = step.plan if step else plain
        assert step is None, seed


def test_a_hybrid_is_planned_at_its_real_size():
    weights = 23 * 41_000_000 + 23 * 1_379_000_000 + 6 * 25_000_000 + 749_000_000
    rest = 23 * 17_000_000 + 6 * 512 * (16 << 10) + 200_000_000  # state, KV and working space
    assert disk_bytes(hybrid()) == weights
    assert place(offered(1), hybrid()).needed == weights + rest < 35 * GB
    assert place(offered(1), without_layers(hybrid())).needed > 72 * GB
    plan = decide(nodes(12_000, 12_000, 12_000), hybrid()).plan
    assert len(plan.stages) == 3 and not plan.offloaded and not plan.reduced


def test_shares_follow_bytes_and_not_counts_of_layers():
    layers = [LayerCost(1, 90 * MIB)] * 4 + [LayerCost(1, 10 * MIB)] * 36
    plan = place(offered(4000, 4000), uneven(layers, head=0))
    assert [stage.layers for stage in plan.stages] == [range(4), range(4, 40)]
    plan = place(offered(60_000, 30_000, 30_000), hybrid())
    for stage, share in zip(plan.stages, (0.5, 0.25, 0.25), strict=True):
        assert abs(stage.memory - share * sum(each.memory for each in plan.stages)) < 1.4 * GB


def test_a_stage_without_kv_does_not_limit_the_pool():
    layers = [LayerCost(1, 100 * MIB, page=64 << 10), *[LayerCost(1, 100 * MIB, state=MIB)] * 3]
    plan = place(offered(290, 210), uneven(layers, head=20 * MIB))
    assert [stage.layers for stage in plan.stages] == [range(2), range(2, 4)]
    assert plan.pages == 8 * PAGES and plan.stages[1].memory == 203 * MIB


def test_a_model_without_any_kv_gets_its_whole_context():
    layers = [LayerCost(1, 100 * MIB, state=MIB), LayerCost(1, 10 * MIB)] * 2
    asked = uneven(layers, context=0, ask=LoadOptions("q4"))
    assert decide(nodes(250, 150), asked).plan.model.context == 32768


def test_the_context_is_chosen_by_the_layers_that_keep_kv():
    asked = hybrid(precision="", context=0, max_context=1 << 20, ask=LoadOptions("q4"))
    left = 34_000 * MIB - place(offered(1), hybrid(context=0)).needed
    assert settle(offered(34_000), asked).context == left // 2 // (6 * 1024) // 256 * 256


def test_a_device_too_small_for_an_average_layer_is_used_if_it_is_needed():
    wanted = uneven([LayerCost(1, 200 * MIB), LayerCost(1, 4 * MIB), LayerCost(1, 4 * MIB)], head=0)
    assert [stage.layers for stage in place(offered(202, 10), wanted).stages] == [range(1), range(1, 3)]
    states = nodes(300, 10, 4)
    plan = place(offers(states), wanted)
    assert left_out(states, running(states, plan), plan) == {
        "n1": "the model fits without it",
        "n2": "it has no room for a layer",
    }


def test_the_hosts_ram_takes_only_the_layers_that_the_gpu_cannot():
    for seed in range(100):
        rng = random.Random(seed)
        layers = random_layers(rng, 24)
        budget = int(needs(layers, range(24), "torch") * rng.uniform(0.5, 0.95))
        gpu = Device("cuda:0", budget, backend="torch", speed=speed(300))
        cluster = offers(timed(nodes((gpu, Device("cpu", 30_000 * MIB, spare=True)))))
        first = place(cluster, uneven(layers)).stages[0]
        assert first.device == "cuda:0" and needs(layers, range(first.end + 1), "torch") > budget


def test_a_prediction_reads_each_stages_own_layers():
    layers = [LayerCost(1, 100 * MIB, read=100 * MIB)] * 2 + [LayerCost(1, 100 * MIB, read=MIB)] * 2
    states = timed(nodes(2000, 2000), (30, 3))
    wanted = uneven(layers, head=0)
    seconds = 200 * MIB / 30e9 + 2 * 0.0001 + 2 * MIB / 3e9 + 2 * 0.001
    links_and_sampling = 2 * (0.0004 + 0.00025) + 0.0005
    assert math.isclose(predict(states, place(offers(states), wanted)), seconds + links_and_sampling)
    assert math.isclose(stage_seconds(offers(states)[1], wanted, range(1, 3)), 101 * MIB / 3e9 + 2 * 0.001)


def test_bytes_on_disk_and_to_download_are_those_of_the_real_layers():
    wanted = uneven([LayerCost(1, 90 * MIB), LayerCost(1, 10 * MIB)], adapter_bytes=5)
    wanted = replace(wanted, files=(File("f", 1000),))
    assert [disk_bytes(wanted, layers) for layers in (range(1), range(1, 2))] == [190 * MIB, 10 * MIB]
    (node,) = nodes(1)
    assert download_bytes([replace(node, stock=(StoredLayers(wanted.weights, (0,)),))], wanted) == 100
