"""A second model keeps off the first one's devices, where that costs it little."""

from dataclasses import replace

import pytest

from tests.support.states import model, nodes, running, timed
from topology.reconcile import decide

FIRST = model()
SECOND = replace(model(), name="second")


def with_first(speeds, first=FIRST):
    """The links are too slow for a split, and the first node is the fastest and the largest."""
    states = timed(nodes(30_000, *[8000] * (len(speeds) - 1)), speeds, lambda one, other: 0.04)
    plan = decide(states, first).plan
    assert plan.nodes == ["n0"]
    return running(states, plan)


@pytest.mark.parametrize(("speeds", "expected"), [((30, 30), "n1"), ((30, 20, 25), "n2"), ((30, 20), "n0")])
def test_it_takes_an_idle_node_unless_that_is_much_slower(speeds, expected):
    plan = decide(with_first(speeds), SECOND).plan
    assert plan.nodes == [expected]
    assert plan.reason.endswith("away from other models") == (expected != "n0")


def test_neither_model_moves_afterwards_though_the_speeds_drift():
    states = with_first((30, 25))
    states = running(states, replace(decide(states, SECOND).plan, id="second"))
    for speeds in [(30, 25), (30, 21), (25, 30), (21, 30)]:
        drifted = [
            replace(node, devices=(replace(node.devices[0], speed=new.devices[0].speed),))
            for node, new in zip(states, timed(nodes(1, 1), speeds), strict=True)
        ]
        assert [decide(drifted, each) for each in (FIRST, SECOND)] == [None, None]


def test_a_sentence_model_keeps_no_other_away():
    assert decide(with_first((30, 25), replace(FIRST, embeds=True)), SECOND).plan.nodes == ["n0"]


def test_beside_a_node_of_protocol_1_plans_are_as_that_one_makes_them():
    first, second = with_first((30, 25))
    assert decide([first, replace(second, protocol=1)], SECOND).plan.nodes == ["n0"]
