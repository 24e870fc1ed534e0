"""A plan counts its model's image encoder, wherever the model still fits with it."""

from dataclasses import replace

from tests.support.states import MIB, mixture, model, nodes, running, timed
from topology.reconcile import decide, successor

ENCODER = 500 * MIB


def seeing(blind, gets_images=True):
    return replace(
        blind, gets_images=gets_images, costs=tuple(replace(cost, encoder=ENCODER) for cost in blind.costs)
    )


def test_the_head_has_room_for_it():
    plan = decide(nodes(9000), seeing(model(), gets_images=False)).plan
    assert plan.model.holds_encoder
    assert plan.stages[0].memory == decide(nodes(9000), model()).plan.stages[0].memory + ENCODER


def test_layers_move_off_the_head_to_make_that_room():
    plan = decide(nodes(900, 900), seeing(model())).plan
    assert plan.model.holds_encoder
    assert ENCODER + 100 * MIB < plan.stages[0].memory <= 900 * MIB
    assert len(plan.stages[0].layers) < len(decide(nodes(900, 900), model()).plan.stages[0].layers)


def test_it_never_costs_the_model_its_place_or_sends_experts_to_disk():
    for blind in (model(), mixture()):
        plan = decide(nodes(1200), seeing(blind)).plan
        assert not plan.model.holds_encoder
        assert plan.stages == decide(nodes(1200), blind).plan.stages


def test_experts_that_are_on_disk_anyway_leave_it_room():
    plan = decide(nodes(1000), seeing(mixture())).plan
    assert plan.offloaded and plan.model.holds_encoder
    assert plan.stages[0].expert_cache == decide(nodes(1000), mixture()).plan.stages[0].expert_cache - ENCODER


def test_a_node_that_joins_makes_room_and_then_nothing_moves():
    record = seeing(model())
    tight = decide(nodes(1200), record).plan
    step = successor(running(nodes(1200, 1200), tight), tight)
    assert step.plan.model.holds_encoder
    assert step.cause == "there is memory for its image encoder now"
    assert decide(running(nodes(1200, 1200), step.plan), record) is None


def test_beside_a_node_of_protocol_1_it_has_none():
    new, old = nodes(900, 900)
    assert not decide([new, replace(old, protocol=1)], seeing(model())).plan.model.holds_encoder


def test_text_loses_no_speed_to_it_until_an_image_has_come():
    states = timed(nodes(1200, 1200), (30, 2), lambda one, other: 0.05)
    plan = decide(states, seeing(model(), gets_images=False)).plan
    assert (plan.nodes, plan.model.holds_encoder) == (["n0"], False)
    assert decide(running(states, plan), plan.model) is None

    step = decide(running(states, plan), seeing(model()))
    assert (len(step.plan.nodes), step.plan.model.holds_encoder) == (2, True)
    assert step.cause == "it has been sent an image"
    assert decide(running(states, step.plan), seeing(model())) is None


def test_a_node_in_doubt_is_not_taken_in_for_it():
    tight = decide(nodes(1200), seeing(model())).plan
    first, second = running(nodes(1200, 1200), tight)
    assert successor([replace(first, doubts=(second.id,)), second], tight) is None
