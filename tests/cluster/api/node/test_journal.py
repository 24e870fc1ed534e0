from dataclasses import replace

import pytest

from cluster.api.node.journal import MAX_EVENTS, Journal
from tests.support.states import model, nodes, offered, running
from topology.placement import place
from topology.state import DeploymentStatus, LoadOptions, ModelProblem

MODEL = model(ask=LoadOptions(placement="memory"))


def plan_on(count, id):
    return replace(place(offered(*[2000] * count), MODEL), id=id)


def cluster(count, plan=None, record=MODEL, **first):
    own, *peers = running(nodes(*[2000] * count), plan) if plan else nodes(*[2000] * count)
    return [replace(own, models=(record,), **first), *peers]


@pytest.fixture
def see():
    """Gives the events that a snapshot adds, having checked that seeing it again adds none."""
    journal = Journal()

    def observe(states, now=0.0):
        before = len(journal.events)
        journal.observe(states, now)
        added = [event.text for event in journal.events][before:]
        journal.observe(states, now)
        assert len(journal.events) == before + len(added)
        return added

    return observe


def test_a_models_life(see):
    first, second = plan_on(2, "first"), replace(plan_on(3, "second"), cause="it is faster")
    assert see(cluster(1)) == ["Node n0 started"]
    assert see(cluster(1, unplaced=(ModelProblem("m", "It needs more."),))) == ["It needs more."]
    loading = [replace(node, deployments=(DeploymentStatus(first),)) for node in cluster(2)]
    assert see(loading) == ["Node n1 joined", "m is loading"]
    assert see(cluster(2, first)) == ["m is ready on 2 nodes"]
    assert see(cluster(3, first)) == ["Node n2 joined"]
    assert see(cluster(3, second)) == ["m was placed again, on 3 nodes, because it is faster"]
    unloaded = replace(MODEL, unloaded=True)
    assert see(cluster(3, second, unloaded)) == []  # its answers are still ending
    assert see(cluster(3, None, unloaded)) == ["m was unloaded"]


def test_a_recovery_is_timed_from_the_loss_and_not_believed_of_the_broken_plan(see):
    broken = plan_on(3, "broken")
    see(cluster(3, broken))
    assert see(cluster(3, broken)[:2], now=10) == ["Node n2 was lost"]
    assert see(cluster(2), now=11) == []
    assert see(cluster(2, plan_on(2, "next")), now=12.5) == ["m recovered on 2 nodes, 2.5 s after the loss"]


def test_a_restart_between_two_looks_is_a_loss_and_a_join(see):
    own, peer = cluster(2)
    see([own, peer])
    assert see([own, replace(peer, incarnation="2")]) == ["Node n1 was lost", "Node n1 joined"]


def test_a_failure_is_told_each_time_that_it_returns(see):
    failing = cluster(1, failures=(ModelProblem("m", "the disk is full"),))
    see(cluster(1))
    for _ in range(2):
        assert see(failing) == ["Node n0 can't load m: the disk is full"]
        assert see(cluster(1)) == []


def test_only_the_latest_are_kept():
    journal = Journal()
    for turn in range(2 * MAX_EVENTS):
        journal.observe(cluster(1 + turn % 2), turn)
    assert [event.id for event in journal.events] == list(range(MAX_EVENTS + 1, 2 * MAX_EVENTS + 1))
