"""When stages are groups, and with what shares."""

import random
from dataclasses import replace

import pytest

from cluster.control.lap_times import LapTimes
from engines.groups import Share
from tests.support.states import MIB, model, nodes, running, stocked, timed
from topology.corrections import layout_key
from topology.cost import predict
from topology.group_cost import dealt
from topology.reconcile import decide, target
from topology.state import DeploymentStatus, Division, LapTime, LinkSpeed, LoadOptions, Portion

DIVISION = Division("", (Portion(8, 0.2, 0.2, True), Portion(256, 0.8, 0.8)), 4, 14336, 49152)
CABLE = LinkSpeed(0.00005, 1e9)
WIFI = LinkSpeed(0.001, 5e7)


def wanted(split="", **fields):
    return model(**{"ask": LoadOptions(split=split), "division": DIVISION, **fields})


def linked(*budgets, speeds=10, link=CABLE):
    return [
        replace(node, group_port=1, peers=tuple(replace(peer, speed=link) for peer in node.peers))
        for node in timed(nodes(*budgets), speeds)
    ]


def blocked(states, *calls):
    """The same nodes, once the first of each pair has found that it can't connect to the second."""

    def seen(node, peer):
        return replace(peer, speed=LinkSpeed(blocked=True)) if (node.id, peer.id) in calls else peer

    return [replace(node, peers=tuple(seen(node, peer) for peer in node.peers)) for node in states]


def sizes(plan):
    return sorted(len(stage.holders) for stage in plan.stages)


def test_auto_takes_a_group_on_a_cable_and_one_node_on_wifi_however_slow_the_nodes():
    states = linked(4000, 4000)
    plan = target(states, wanted(), None)
    assert sizes(plan) == [2]
    assert 1.5 < predict(states, target(states[:1], wanted(), None)) / predict(states, plan) < 2
    for link in (WIFI, LinkSpeed(), LinkSpeed(blocked=True)):
        assert sizes(target(linked(4000, 4000, speeds=0.1, link=link), wanted(), None)) == [1]
    assert sizes(target(linked(4000, 4000, speeds=200), wanted(), None)) == [1]


def test_layers_are_asked_for_by_either_flag():
    for ask in (LoadOptions(split="layers"), LoadOptions(placement="memory")):
        assert sizes(target(linked(4000, 4000), wanted(ask=ask), None)) == [1, 1]


def test_shares_follow_speed_until_memory_forbids():
    def shares(*budgets):
        (stage,) = target(linked(*budgets, speeds=(10, 30)), wanted("tensors"), None).stages
        return {member.node: member.share for member in stage.members}

    assert shares(4000, 4000) == {"n0": 12, "n1": 36}
    assert shares(4000, 500)["n1"] < 24


def test_more_than_eight_nodes_make_several_groups():
    assert sizes(target(linked(*[900] * 11), wanted("tensors"), None)) == [5, 6]


@pytest.mark.parametrize(
    ("change", "fields", "words"),
    [
        ({"protocol": 1, "group_port": 0}, {}, "node n1 needs a newer Ringlet"),
        ({}, {"division": Division("its layers share state")}, "its layers share state"),
        ({}, {"division": Division()}, "an older Ringlet wrote its record"),
    ],
)
def test_a_refusal_says_why_and_the_plan_then_stays(change, fields, words):
    first, second = linked(4000, 4000)
    states = [first, replace(second, **change)]
    record = wanted("tensors", **fields)
    plan = target(states, record, None)
    assert not plan.has_groups and words in plan.reason and plan.model.ask == record.ask
    assert decide(stocked(running(states, plan)), record) is None


def test_a_blocked_port_is_named():
    plan = target(linked(4000, 4000, link=LinkSpeed(blocked=True)), wanted("tensors"), None)
    assert not plan.has_groups and "--group-port" in plan.reason


@pytest.mark.parametrize("split", ["", "tensors"])
@pytest.mark.parametrize("call", [("n0", "n1"), ("n1", "n0")])
def test_a_link_that_is_blocked_one_way_makes_no_group(split, call):
    assert not target(blocked(linked(4000, 4000), call), wanted(split), None).has_groups


def test_a_node_joins_the_group_once_its_port_is_open_and_leaves_if_it_is_blocked():
    states = stocked(linked(4000, 4000, 4000))
    walled = blocked(states, ("n0", "n2"), ("n1", "n2"))
    pair = target(walled, wanted("tensors"), None)
    assert max(sizes(pair)) == 2
    three = decide(running(states, pair), wanted("tensors")).plan
    assert sizes(three) == [3]
    assert decide(running(states, three), wanted("tensors")) is None
    assert max(sizes(decide(running(walled, three), wanted("tensors")).plan)) == 2


def test_a_group_that_measures_slow_gives_way_to_another_after_the_hold():
    states = stocked(linked(4000, 4000, 4000))
    three = target(states, wanted(), None)
    assert sizes(three) == [3]
    slow = LapTime(layout_key(three), 2 * predict(states, three))
    states = [replace(node, lap_times=(slow,)) for node in states]
    step = decide(running(states, three), wanted())
    assert step.held and sizes(step.plan) == [2]
    assert decide(running(states, step.plan), wanted()) is None


def test_a_member_over_its_budget_gets_a_smaller_share():
    plan = target(linked(4000, 4000), wanted("tensors"), None)
    states = stocked(linked(4000, 400))
    step = decide(running(states, plan), wanted("tensors"))
    assert not step.held and step.cause == "a device is over its budget"
    assert sizes(step.plan) == [2] and step.plan.holders[1].memory <= 400 * MIB
    assert decide(running(states, step.plan), wanted("tensors")) is None


@pytest.mark.parametrize("split", ["", "tensors"])
def test_plans_settle_after_links_and_budgets_change(split):
    def cluster(rng, speeds):
        states = stocked(linked(*(rng.choice([300, 600, 3000]) for _ in speeds), speeds=speeds))
        calls = [(one.id, other.id) for one in states for other in states if rng.random() < 0.1]
        return blocked(states, *calls)

    for seed in range(30):
        rng = random.Random(seed)
        speeds = [rng.choice([5, 10, 12]) for _ in range(rng.randint(5, 10))]
        plan = target(cluster(rng, speeds), wanted(split), None)
        states = cluster(rng, speeds)
        steps = 0
        while step := decide(running(states, plan), wanted(split)):
            plan = step.plan
            steps += 1
            assert steps <= 4, seed


def test_groups_that_share_a_node_share_their_leader():
    first = target(linked(4000, 8000), wanted("tensors"), None)
    second = target(running(linked(9000, 4000, 9000), first), replace(wanted("tensors"), name="other"), None)
    assert first.head == second.head == "n1" and sizes(second) == [3]


def test_a_group_that_measures_slower_than_one_node_is_left_for_good():
    states = stocked(linked(4000, 4000))
    group = target(states, wanted(), None)
    assert decide(running(states, group), wanted()) is None
    slow = LapTime(layout_key(group), 3 * predict(states, group))
    states[0] = replace(states[0], lap_times=(slow,))
    assert predict(states, group) == slow.seconds
    step = decide(running(states, group), wanted())
    assert step.held and sizes(step.plan) == [1]
    assert decide(running(states, step.plan), wanted()) is None


def test_only_short_answers_that_run_alone_correct_a_prediction():
    plan = target(linked(4000), wanted(), None)
    laps = LapTimes(tuple)
    for seconds, active, pages in [(9, 2, 1), (8, 1, 500), (0.1, 1, 1), (0.3, 1, 1), (0.2, 1, 1)]:
        assert laps.published() == ()
        laps.sample(DeploymentStatus(plan, active_requests=active, pages_used=pages, lap_seconds=seconds))
    assert laps.published() == (LapTime(layout_key(plan), 0.2),)


def test_the_planner_deals_as_the_engine_does():
    rng = random.Random(0)
    for _ in range(300):
        shares = tuple(rng.randint(1, 40) for _ in range(rng.randint(2, 8)))
        count = rng.choice([1, 2, 3, 8, 100])
        counts = dealt(count, shares)
        assert counts == [len(run) for run in Share(shares, 0).ranges(count)]
        assert sum(counts) == count and sum(map(bool, counts)) == min(count, len(shares))


@pytest.mark.parametrize("split", ["", "tensors"])
def test_plans_fit_are_the_same_on_every_node_and_settle(split):
    with_groups = 0
    for seed in range(40):
        rng = random.Random(seed)
        size = rng.randint(2, 10)
        budgets = [rng.choice([150, 400, 3000]) for _ in range(size)]
        states = stocked(linked(*budgets, speeds=[rng.choice([1, 2, 2.4, 6]) for _ in range(size)]))
        plan = target(states, wanted(split), None)
        assert target(rng.sample(states, size), wanted(split), None) == plan, seed
        if plan and plan.has_groups:
            with_groups += 1
            assert [layer for stage in plan.stages for layer in stage.layers] == list(range(24)), seed
            assert len(plan.nodes) == len(plan.holders) and max(sizes(plan)) <= 8, seed
            assert all(each.memory <= budgets[int(each.node[1:])] * MIB for each in plan.holders), seed
            steps = 0
            while step := decide(running(states, plan), wanted(split)):
                plan = step.plan
                steps += 1
                assert step.held and steps <= 2, seed
    assert with_groups > 20
