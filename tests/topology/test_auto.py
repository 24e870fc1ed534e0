import itertools
import math
import random
from dataclasses import replace

import pytest

from tests.support.states import MIB, model, nodes, running, speed, stocked, timed
from topology.auto import TOLERANCE, choose
from topology.cost import predict, prefill_cost, ring_of, token_seconds
from topology.left_out import left_out
from topology.placement import DoesNotFit, offers, place
from topology.reconcile import decide
from topology.settling import settle
from topology.state import Device, LoadOptions, ModelProblem, Plan


def chosen(states, wanted=None, previous=None):
    return choose(offers(states, "m"), wanted or model(), previous)


def counts(plan):
    return {stage.node: len(stage.layers) for stage in plan.stages}


def far(*indexes):
    return lambda one, other: 0.04 if (one in indexes) != (other in indexes) else 0.0005


def test_a_prediction_adds_up_layers_the_head_and_links():
    states = timed(nodes(2000, 2000), 30, far(1))
    plan = place(offers(states), model())
    weights = (24 * 40 + 100) * MIB / 30e9
    assert predict(states, plan) == pytest.approx(weights + 24 * 0.0001 + 0.04, abs=0.002)
    assert predict(nodes(2000, 2000), plan) is None


def test_only_the_bytes_that_a_token_reads_count():
    states = timed(nodes(2000))
    dense = model()
    sparse = replace(
        dense, costs=tuple(replace(c, layer_read=c.layer // 8, head_read=1) for c in dense.costs)
    )
    assert predict(states, chosen(states, sparse)) < predict(states, chosen(states, dense)) / 4


def test_equal_nodes_on_a_fast_link_are_split_by_memory_if_none_holds_the_model():
    states = timed(nodes(1000, 800, 700))
    plan = chosen(states)
    assert plan == place(offers(states), model()) and len(plan.stages) == 3


def test_a_model_that_is_fastest_on_one_node_stays_there_unless_a_peer_has_protocol_1():
    states = timed(nodes(4000, 2000))
    plan = chosen(states)
    assert plan.nodes == ["n0"]
    assert "one stream would be slower" in left_out(states, running(states, plan), plan)["n1"]
    assert len(chosen([states[0], replace(states[1], protocol=1)]).stages) == 2


@pytest.mark.parametrize(
    ("speeds", "links", "words"),
    [((30, 7.5), far(), "takes 4.0 times as long"), ((30, 30), far(1), "links would add 40.8 ms")],
)
def test_a_slow_or_distant_node_is_left_out_and_status_says_why(speeds, links, words):
    states = timed(nodes(9000, 8000), speeds, links)
    plan = chosen(states)
    assert plan.nodes == ["n0"]
    assert words in left_out(states, running(states, plan), plan)["n1"]


def test_a_somewhat_slower_node_keeps_some_layers():
    plan = chosen(timed(nodes(900, 900, 900), (20, 30, 30)))
    assert plan.head != "n0" and 1 <= counts(plan)["n0"] < 6 and plan.reason == "split by memory and speed"


def test_a_slow_node_that_is_needed_takes_only_what_the_fast_one_cannot():
    states = timed(nodes(800, 8000), (30, 5))
    assert counts(chosen(states))["n0"] == offers(states)[0].room(model()).average_layers(head=True)


def test_the_ring_crosses_a_slow_link_only_twice():
    plan = chosen(timed(nodes(*[220] * 6), 30, far(0, 2, 4)))
    sides = [int(stage.node[1]) % 2 for stage in plan.stages]
    assert len(sides) == 6 and sum(side != sides[i - 1] for i, side in enumerate(sides)) == 2


def test_memory_placement_and_a_node_that_measures_nothing_both_use_every_node():
    states = timed(nodes(2000, 2000), (30, 1))
    assert len(chosen(states, model(ask=LoadOptions(placement="memory"))).stages) == 2
    assert len(chosen([states[0], nodes(2000, 2000)[1]]).stages) == 2


def test_the_ram_behind_a_gpu_is_used_only_when_needed_and_then_before_a_distant_node():
    def devices(budget):
        gpu = Device("cuda:0", budget * MIB, backend="torch", speed=speed(300))
        states = timed(nodes((gpu, Device("cpu", 8000 * MIB, spare=True)), 8000), 30, far(1))
        return [(stage.node, stage.device) for stage in chosen(states).stages]

    assert devices(4000) == [("n0", "cuda:0")]
    assert devices(1000) == [("n0", "cuda:0"), ("n0", "cpu")]


def test_a_model_that_cannot_be_split_goes_to_the_fastest_node_that_holds_it():
    plan = chosen(timed(nodes(8000, 2000, 500), (10, 20, 90)), model(unsplittable="layers share state"))
    assert plan.nodes == ["n1"] and "layers share state" in plan.reason


def test_a_longer_context_is_no_reason_to_use_a_slow_node():
    unsettled = model(precision="", context=0, ask=LoadOptions("q4"))
    alone = settle(offers(timed(nodes(1500))), unsettled)
    beside_a_slow_one = offers(timed(nodes(1500, 8000), (30, 5)))
    settled = settle(beside_a_slow_one, unsettled)
    assert choose(beside_a_slow_one, settled).nodes == ["n0"]
    # q8 needs both nodes, so q4 fills its own to come as near to q8's context as it can.
    assert (
        settled.context == settle(beside_a_slow_one, model(precision="", context=0)).context > alone.context
    )
    assert settle(offers(timed(nodes(1500, 1500))), unsettled).context > alone.context


def after_a_join(states):
    plan = replace(chosen(states[:1]), id="p")
    return plan, decide(stocked(running(states, plan)), model())


def test_an_equal_newcomer_is_taken_in_for_its_prefill_speed_once_the_gain_has_lasted():
    states = timed(nodes(900, 900, 900))
    plan = replace(chosen(states[:2]), id="p")
    step = decide(stocked(running(states, plan)), model())
    assert step.held and sorted(step.plan.nodes) == ["n0", "n1", "n2"]
    assert "has lasted 30 s" in left_out(states, running(states, plan), plan)["n2"]


def test_a_working_plan_is_kept_for_less_than_a_fifth():
    assert after_a_join(timed(nodes(2000, 2000), (30, 35), far(1)))[1] is None
    assert after_a_join(timed(nodes(2000, 2000), (30, 38), far(1)))[1].plan.nodes == ["n1"]
    assert after_a_join(timed(nodes(2000, 100)))[1] is None


def test_a_plan_over_a_lowered_budget_or_short_of_pages_is_replaced_without_a_wait():
    plan = chosen(timed(nodes(2000)))
    step = decide(stocked(running(timed(nodes(800, 800), (30, 5)), plan)), model())
    assert not step.held and len(step.plan.stages) == 2
    wanted = model(context=32768)
    short = decide(timed(nodes(1300)), wanted).plan
    step = decide(stocked(running(timed(nodes(1300, 1300), (30, 5)), short)), wanted)
    assert short.reduced and not step.held and not step.plan.reduced


def test_a_plan_that_is_loading_starts_again_for_a_new_node_but_not_for_a_new_figure():
    def step(planned_on, states):
        first, second = running(states, chosen(planned_on))
        return decide(
            [replace(first, deployments=(replace(first.deployments[0], ready=False),)), second], model()
        )

    assert step(timed(nodes(2000, 2000), (30, 5)), timed(nodes(2000, 2000), (5, 30))) is None
    assert not step(timed(nodes(2000)), timed(nodes(2000, 2000), (30, 60))).held


def test_each_other_cause_of_being_left_out_is_named():
    states = timed(nodes(2000, 5, 2000, 2000, 2000))
    plan = chosen(states[:1])
    states[0] = replace(states[0], doubts=("n2",))
    states[3] = replace(states[3], failures=(ModelProblem("m", "the disk is full."),))
    assert left_out(states, running(states[:4], plan), plan) == {
        "n1": "it has no room for a layer",
        "n2": "it has only just joined",
        "n3": "it can't load the model: the disk is full",
        "n4": "it lacks a link to one of the other nodes",
    }


def random_cluster(rng, size, layers):
    """Nodes at a few sites, some of them on Wi-Fi."""
    budgets = [
        rng.choice([0.1, 0.3, 0.5, 0.8, 2]) * (45 * layers + 100) * min(1, 4 / size) for _ in range(size)
    ]
    sites = rng.choices(range(rng.randint(1, 3)), k=size)
    access = rng.choices([0.0002, 0.0002, 0.003], k=size)
    speeds = [rng.choice([5, 20, 30, 100]) * rng.uniform(0.9, 1.1) for _ in range(size)]
    return timed(
        nodes(*budgets), speeds, lambda i, j: access[i] + access[j] + 0.015 * abs(sites[i] - sites[j])
    )


def brute_force(offered, wanted):
    """The least time for a token, over every order of every subset and every split."""
    best = math.inf
    rooms = {(o, head): o.room(wanted).average_layers(head) for o in offered for head in (True, False)}
    for size in range(1, len(offered) + 1):
        for cuts in itertools.combinations(range(1, wanted.layers), size - 1):
            split = [end - start for start, end in itertools.pairwise([0, *cuts, wanted.layers])]
            for ring in itertools.permutations(offered, size):
                if all(n <= rooms[o, o is ring[0]] for o, n in zip(ring, split, strict=True)):
                    best = min(best, token_seconds(list(zip(ring, split, strict=True)), wanted))
    return best


def test_a_chosen_plan_is_within_a_tenth_of_the_best_that_exists():
    for seed in range(150):
        rng = random.Random(seed)
        wanted = model(layers=rng.randint(1, 7))
        states = random_cluster(rng, rng.randint(1, 5), wanted.layers)
        plan = chosen(states, wanted)
        best = brute_force(offers(states), wanted)
        assert isinstance(plan, DoesNotFit) == (best == math.inf), seed
        assert best == math.inf or predict(states, plan) <= TOLERANCE * best + 1e-9, seed


@pytest.mark.parametrize("size", [2, 3, 5, 8, 16, 64])
def test_plans_are_valid_the_same_on_every_node_and_never_much_slower_than_by_memory(size):
    for seed in range(160 // size):
        rng = random.Random(seed)
        wanted = model(layers=rng.choice([3, 24, 126]))
        states = random_cluster(rng, size, wanted.layers)
        plan = chosen(states, wanted)
        plain = place(offers(states), wanted)
        assert isinstance(plan, Plan) == isinstance(plain, Plan)
        if isinstance(plan, Plan):
            budgets = {node.id: node.devices[0].budget for node in states}
            assert [layer for stage in plan.stages for layer in stage.layers] == list(range(wanted.layers))
            assert all(stage.layers and stage.memory <= budgets[stage.node] for stage in plan.stages)
            assert predict(states, plan) <= TOLERANCE * predict(states, plain) + 1e-9
            assert chosen(rng.sample(states, size), wanted) == plan


@pytest.mark.parametrize("size", [2, 3, 5, 8, 16])
def test_steady_figures_never_bring_a_plan_back_and_noise_seldom_asks_for_a_change(size):
    changes = 0
    for seed in range(20):
        rng = random.Random(seed)
        wanted = model(layers=48)
        states = stocked(random_cluster(rng, size, wanted.layers), wanted)
        plan = place(offers(states), wanted)
        if not isinstance(plan, Plan):
            continue
        steps = 0
        while step := decide(running(states, plan), wanted):
            plan = step.plan
            steps += 1
            assert steps <= 2
        for _ in range(3):
            noisy = [
                replace(n, devices=(replace(d, speed=speed(d.speed.q4 / 1e9 * rng.uniform(0.97, 1.03))),))
                for n in states
                for d in n.devices
            ]
            step = decide(running(noisy, plan), wanted)
            if step:
                changes += 1
                # It was for prefill, and the old figures don't take it back.
                offered = offers(noisy)
                before = prefill_cost(ring_of(offered, plan), wanted)
                assert prefill_cost(ring_of(offered, step.plan), wanted) < before
                back = decide(running(states, step.plan), wanted)
                assert back is None or back.plan.stages != plan.stages
    assert changes <= 6


def test_after_a_loss_the_survivors_keep_their_order():
    states = timed(nodes(*[500] * 5), (30, 30.5, 29.5, 30.2, 29.8))
    wanted = model(layers=30)
    before = chosen(states, wanted)
    for lost in before.nodes:
        after = chosen([node for node in states if node.id != lost], wanted, before)
        kept = [node for node in after.nodes if node in before.nodes]
        assert kept == [node for node in before.nodes if node != lost]
