from dataclasses import replace

from tests.support.states import model, nodes, running
from topology.cover import covered
from topology.membership import coordinator_of, group_of
from topology.reconcile import Deploy, Retire, Unplaced, decide
from topology.state import Note, Stock


def deployed(*budgets, id="p"):
    return replace(decide(nodes(*budgets), model()).plan, id=id)


def test_a_plan_that_suits_the_cluster_is_left_alone():
    assert decide(running(nodes(2000, 2000), deployed(2000, 2000)), model()) is None


def test_an_idle_deployment_spreads_to_a_newcomer_and_a_busy_one_waits():
    plan = deployed(2000)
    step = decide(running(nodes(2000, 2000), plan), model())
    assert step.replaces == plan and step.plan.nodes == ["n0", "n1"]
    assert decide(running(nodes(2000, 2000), plan, active=1), model()) is None


def test_a_newcomer_too_small_to_help_causes_no_reload():
    assert decide(running(nodes(2000, 5), deployed(2000)), model()) is None


def test_a_new_precision_replaces_the_plan_or_ends_it():
    states = running(nodes(3000), plan := deployed(3000))
    assert decide(states, model(precision="q8")).plan.model.precision == "q8"
    assert decide(states, model(precision="f32")) == Retire(plan)


def test_of_two_deployments_the_lower_id_stays():
    first = deployed(2000, id="b")
    second = replace(first, id="a", stages=(replace(first.stages[0], node="n1"),))
    assert decide(running(running(nodes(2000, 2000), first), second), model()) == Retire(first)


def test_a_node_that_failed_to_load_is_left_out_and_named():
    good, bad = nodes(2000, 2000)
    bad = replace(bad, failures=(Note("m", "the disk is full."),))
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
        states = running(nodes(budget, budget), plan := deployed(budget, budget))
        return covered([replace(node, stock=(Stock("m", tuple(layers)),)) for node in states], plan)

    assert is_covered(2000, range(24))
    assert not is_covered(2000, range(23))
    assert not is_covered(800, range(24))
