"""A plan counts its model's adapters."""

from dataclasses import replace

from tests.support.states import MIB, model, nodes, running
from topology.adapters import unreserved_bytes
from topology.placement import offers
from topology.reconcile import decide
from topology.state import Adapter, AdapterStatus


def adapter(name, size=MIB, base="m", **fields):
    return Adapter(name, base, "", "", "r", (), size, **fields)


def plan_for(budget, *adapters, leases=(), precision="q4"):
    states = [replace(node, adapters=adapters, leases=leases) for node in nodes(budget, budget)]
    return decide(states, model(precision=precision)).plan


def memory(plan):
    return sum(stage.memory for stage in plan.stages)


def test_each_live_or_leased_adapter_is_counted_once_in_each_layer():
    known = adapter("a"), adapter("b", removed=True), adapter("c", removed=True), adapter("d", base="other")
    plan = plan_for(9000, *known, leases=(adapter("a"), adapter("b")))
    assert memory(plan) - memory(plan_for(9000)) == 2 * 24 * MIB
    exact = plan_for(20000, adapter("a"), precision="f32")
    assert memory(exact) - memory(plan_for(20000, precision="f32")) == 24 * 2 * MIB


def test_an_adapter_that_cannot_fit_leaves_the_base_its_place():
    assert plan_for(2000, adapter("huge", 1000 * MIB)) == plan_for(2000)


def test_what_goes_beyond_the_plan_is_the_models_own_to_the_next_plan():
    plan = replace(plan_for(2000, adapter("a")), id="p")
    room = len(plan.stages[0].layers) * MIB
    adapter_statuses = (
        AdapterStatus("p", 0, "a r", room),
        AdapterStatus("p", 0, "b r", 5),
        AdapterStatus("p", 1, "b r", 7),
    )
    assert [unreserved_bytes(plan, index, adapter_statuses) for index in (0, 1)] == [5, 0]
    node = next(node for node in running(nodes(2000, 2000), plan) if node.id == plan.head)
    node = replace(
        node,
        adapter_statuses=adapter_statuses[:2],
        devices=(replace(node.devices[0], used=node.devices[0].used + 5),),
    )
    assert offers([node], "m")[0].free == 2000 * MIB
    assert offers([node], "other")[0].free == 2000 * MIB - plan.stages[0].memory - 5
