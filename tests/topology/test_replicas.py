"""When a model gains and loses a replica."""

from dataclasses import replace

import pytest

from tests.support.states import model, nodes, running, stocked, timed
from topology.draining import Handover, as_draining, handover
from topology.failover import look_ahead
from topology.left_out import left_out
from topology.reconcile import Retire, Unplaced, target
from topology.replicas import CROWD, UNUSED_SECONDS, next_steps
from topology.state import LoadOptions


def far_apart(count=2, speeds=30, budget=2000):
    """Their links are too slow for a ring."""
    return stocked(timed(nodes(*[budget] * count), speeds, lambda one, other: 0.05))


def replicas_on(states, *figures):
    """A replica on each of the first nodes, whose head reports those figures."""
    group = list(states)
    plans = []
    for index, reported in enumerate(figures):
        plans.append(replace(target([states[index]], model(), None), id=f"p{index}", replica=index))
        (node,) = running([states[index]], plans[-1])
        group[index] = replace(node, deployments=(replace(node.deployments[0], **reported),))
    return group, plans


@pytest.mark.parametrize("figures", [{"waiting": 1}, {"active_requests": CROWD}])
def test_requests_that_wait_get_a_replica_on_a_node_that_was_left_out(figures):
    group, _ = replicas_on(far_apart(), figures)
    (step,) = next_steps(group, model())
    assert (step.plan.nodes, step.plan.replica, step.replaces, step.held) == (["n1"], 1, None, True)
    assert not next_steps(group, model(ask=LoadOptions(replicas="1")))


def test_auto_adds_none_that_is_not_needed_or_would_do_harm():
    crowded = {"waiting": 5, "active_requests": 70}
    a, b = far_apart()
    for states, figures in [
        ([a, b], [{"active_requests": CROWD - 1}]),
        (far_apart(3), [crowded, {}]),
        (far_apart(speeds=(30, 5)), [crowded]),
        ([a, far_apart(budget=900)[1]], [crowded]),
        ([replace(a, doubts=("n1",)), b], [crowded]),
        ([replace(a, awaited=("another",)), b], [crowded]),
        ([a, replace(b, protocol=1)], [crowded]),
    ]:
        assert not next_steps(replicas_on(states, *figures)[0], model())


def test_auto_leaves_a_node_to_the_ring_that_is_about_to_take_it_in():
    group, plans = replicas_on(stocked(timed(nodes(2000, 2000), (30, 60))), {"waiting": 5})
    assert [step.replaces for step in next_steps(group, model())] == plans


def test_only_a_long_unused_replica_ends_and_never_the_last_or_one_that_was_asked_for():
    cold = {"idle_seconds": UNUSED_SECONDS}
    group, plans = replicas_on(far_apart(), cold, cold)
    assert next_steps(group, model()) == [Retire(plans[1])]
    assert not next_steps(group, model(ask=LoadOptions(replicas="2")))
    assert not next_steps(replicas_on(far_apart(), cold)[0], model())
    assert not next_steps(replicas_on(far_apart(), {}, {"idle_seconds": UNUSED_SECONDS - 1})[0], model())


def test_an_idle_replica_gives_way_to_an_awaited_model_and_a_busy_one_does_not():
    other = replace(model(), name="other")
    states = [replace(node, awaited=("m", "other")) for node in far_apart(budget=1500)]
    group, plans = replicas_on(states, {}, {"active_requests": 1})
    wide = replace(other, ask=LoadOptions(placement="memory"))
    assert next_steps(group, wide) == [Retire(plans[0])]
    group, _ = replicas_on(states, {"active_requests": 1}, {"active_requests": 1})
    assert [type(step) for step in next_steps(group, wide)] == [Unplaced]


def test_beside_an_older_node_there_is_one_replica():
    group, plans = replicas_on(far_apart(3), {}, {})
    group[2] = replace(group[2], protocol=1)
    assert next_steps(group, model(ask=LoadOptions(replicas="2"))) == [Retire(plans[1], resumable=True)]


def test_replicas_cover_each_other_and_each_takes_a_new_draft_where_it_is():
    group, plans = replicas_on(far_apart(), {}, {})
    assert look_ahead(group, plans[0]).covered(group)
    assert left_out(group, group, plans[0]) == {"n1": "it serves another replica"}
    steps = next_steps(group, model(ask=LoadOptions(draft="off")))
    assert [(step.plan.stages, step.plan.replica) for step in steps] == [(p.stages, p.replica) for p in plans]


def test_a_draining_nodes_replica_ends_if_another_can_take_its_answers():
    (a, b), plans = replicas_on(far_apart(), {"active_requests": 1}, {})
    a = replace(as_draining(a), models=(model(),))
    assert next_steps([a, b], model()) == [Retire(plans[0], resumable=True)]
    assert handover([a, b], ["m"]) == Handover(moving=("m",), problems=())
    assert not next_steps([a, as_draining(b)], model())
    assert handover([a, as_draining(b)], ["m"]).problems
