from dataclasses import replace

import pytest

from tests.support.states import model, nodes, running
from topology.failover import look_ahead
from topology.membership import coordinator_of, group_of
from topology.reconcile import Deploy, Retire, Unplaced, decide
from topology.state import DeploymentStatus, LoadOptions, ModelProblem, StoredLayers


def storing(node, layers):
    return replace(node, stock=(StoredLayers(model().weights, tuple(layers)),))


def deployed(*budgets, id="p"):
    return replace(decide(nodes(*budgets), model()).plan, id=id)


def test_a_plan_that_suits_the_cluster_is_left_alone():
    assert decide(running(nodes(2000, 2000), deployed(2000, 2000)), model()) is None


def test_a_deployment_spreads_to_a_newcomer_once_that_has_its_layers():
    plan = deployed(2000)
    states = running(nodes(2000, 2000), plan)
    assert decide(states, model()) is None
    needed, _ = look_ahead(states, plan).layers_to_keep("n1")
    step = decide([storing(states[0], range(24)), storing(states[1], needed)], model())
    assert step.replaces == plan and [list(stage.layers) for stage in step.plan.stages][1:] == [needed]


def test_a_doubted_node_is_used_only_if_it_is_needed():
    def after_a_loss(budget):
        first, second = nodes(budget, budget)
        return decide([replace(first, doubts=("n1",)), second], model(), last=deployed(2000)).plan.nodes

    assert (after_a_loss(2000), after_a_loss(800)) == (["n0"], ["n0", "n1"])


def test_after_a_loss_the_pages_may_hold_less_than_a_context_until_memory_returns():
    wanted = model(context=32768)
    plan = decide(nodes(1300), wanted).plan
    assert plan.reduced and plan.model == wanted and "room for only" in plan.reason
    assert not decide(
        [storing(node, range(24)) for node in running(nodes(1300, 1300), plan)], wanted
    ).plan.reduced
    assert isinstance(decide(nodes(1000), wanted), Unplaced)


def test_an_idle_model_gives_way_only_to_a_request():
    plan = deployed(2000)
    other = replace(model(), name="other")

    def step(*awaited, active=0):
        return decide([replace(running(nodes(2000), plan, active)[0], awaited=awaited)], other)

    assert step("other") == Retire(plan)
    assert step().standby and step("other", active=1).standby and step("other", "m").standby


def test_an_unloaded_model_is_retired_and_stays_so():
    plan = deployed(2000)
    assert decide(running(nodes(2000), plan), model(unloaded=True)) == Retire(plan)
    assert decide(nodes(2000), model(unloaded=True)) is None


def test_a_model_that_cannot_be_split_takes_one_node_and_says_why():
    plan = decide(nodes(2000, 3000), model(unsplittable="layers share state")).plan
    assert plan.nodes == ["n1"] and "layers share state" in plan.reason
    assert "on one device" in decide(nodes(800, 800), model(unsplittable="layers share state")).reason


def test_a_newcomer_too_small_to_help_causes_no_reload():
    assert decide(running(nodes(2000, 5), deployed(2000)), model()) is None


def test_a_new_precision_replaces_the_plan_or_ends_it():
    plan = deployed(3000)
    states = running(nodes(3000), plan)
    assert decide(states, model(precision="q8")).plan.model.precision == "q8"
    assert decide(states, model(precision="f32")) == Retire(plan)


def test_of_two_deployments_the_lower_id_stays():
    first = deployed(2000, id="b")
    second = replace(first, id="a", stages=(replace(first.stages[0], node="n1"),))
    assert decide(running(running(nodes(2000, 2000), first), second), model()) == Retire(
        first, resumable=True
    )


def test_a_node_that_failed_to_load_is_left_out_and_named():
    good, bad = nodes(2000, 2000)
    bad = replace(bad, failures=(ModelProblem("m", "the disk is full."),))
    step = decide([good, bad], model())
    assert isinstance(step, Deploy) and step.plan.nodes == ["n0"]
    assert decide([bad], model()) == Unplaced("Node n1 can't load it: the disk is full.")


def test_a_one_way_link_joins_nobody():
    a, b, c = nodes(1, 1, 1)
    assert coordinator_of("n2", [a, b]) == "n0"
    assert coordinator_of("n2", [replace(a, peers=()), b]) == "n1"
    assert group_of("n0", [a, b, replace(c, peers=c.peers[:1])]) == [a, b]


def test_covered_needs_room_and_weights_for_every_single_loss():
    def is_covered(budget, layers):
        plan = deployed(budget, budget)
        states = running(nodes(budget, budget), plan)
        return look_ahead(states, plan).covered([storing(node, layers) for node in states])

    assert is_covered(2000, range(24))
    assert not is_covered(2000, range(23))
    assert not is_covered(800, range(24))


def test_freed_memory_goes_to_the_model_that_a_request_waits_for():
    assert decide([replace(nodes(2000)[0], awaited=("other",))], model()) is None


def test_a_deployment_that_serves_outlasts_one_that_is_still_loading():
    serving = deployed(2000, id="b")
    loading = replace(serving, id="a", stages=(replace(serving.stages[0], node="n1"),))
    first, second = running(nodes(2000, 2000), serving)
    assert decide([first, replace(second, deployments=(DeploymentStatus(loading),))], model()).plan == loading


@pytest.mark.parametrize("option", [{"placement": "memory"}, {"template": "{{ messages }}"}])
@pytest.mark.parametrize("dropped", [False, True])
def test_another_placement_or_template_is_deployed_once(option, dropped):
    records = [model(ask=LoadOptions()), model(ask=LoadOptions(**option))]
    before, after = reversed(records) if dropped else records
    states = nodes(2000, 2000)
    plan = replace(decide(states, before).plan, id="p")
    step = decide(running(states, plan), after)
    assert (step.replaces, step.plan.model, step.held) == (plan, after, False)
    assert step.plan.stages == plan.stages
    assert decide(running(states, step.plan), after) is None
