"""Sums over real layers, their packing, and planning beside a node that doesn't know of them."""

import random
from dataclasses import replace

from tests.support.states import MIB, hybrid, model, nodes, offered, running, stocked, timed, uneven
from topology.drafts import set_draft
from topology.failover import look_ahead
from topology.layers import pack_layers, sizes_of, unpack_layers, without_layers
from topology.placement import place
from topology.preview import previews
from topology.reconcile import Unplaced, decide, successor, target
from topology.state import LayerCost

KINDS = (
    LayerCost(1, 5 * MIB, state=MIB),
    LayerCost(1, 90 * MIB, read=9 * MIB),
    LayerCost(1, 3 * MIB, page=4096),
)


def beside_an_old_node(states):
    return [*states[:-1], replace(states[-1], protocol=1)]


def draft():
    return replace(
        uneven(KINDS, head=MIB, own_precision="q4"), name="d", ask=replace(model().ask, precision="q4")
    )


def test_any_layers_unpack_as_they_were_packed():
    for seed in range(200):
        rng = random.Random(seed)
        layers = tuple(rng.choices(KINDS[: rng.randint(1, 3)], k=rng.randint(1, 30)))
        assert unpack_layers(pack_layers(model().cost("core"), layers)) == layers


def test_layers_that_alternate_are_written_once():
    assert len(hybrid().cost("core").layers) == 3
    cost = uneven([KINDS[0], KINDS[0], KINDS[0], KINDS[2]] * 16).cost("core")
    assert [run.count for run in cost.layers] == [3, 1] and cost.order == (0, 1) * 16
    assert uneven([KINDS[0], KINDS[1], KINDS[1]]).cost("core").order == ()


def test_a_stage_counts_the_state_and_the_adapters_room_of_its_own_layers():
    sizes = sizes_of(uneven(KINDS * 2, working=7, adapter_bytes=100), "core")
    assert sizes.stage_bytes(range(1, 3), pages=10) == 7 + 93 * MIB + 10 * 4096 + 200
    assert sizes.stage_bytes(range(1), pages=10) == 7 + 100 * MIB + 6 * MIB + 100


def test_a_draft_counts_by_its_real_layers_and_is_recorded_as_an_old_node_would():
    drafted = set_draft(model(), "d", draft())
    pages = 4096 // 16
    assert sizes_of(drafted, "core").head == (100 + 1 + 5 + 1 + 90 + 3) * MIB + pages * 4096
    assert sizes_of(without_layers(drafted), "core").head == (100 + 1 + 3 * 90) * MIB + 3 * pages * 4096
    assert set_draft(without_layers(drafted), "", None) == model()


def test_beside_an_old_node_every_layer_counts_as_the_largest():
    small = nodes(20_000, 20_000)
    assert not decide(small, hybrid()).plan.offloaded
    assert decide(beside_an_old_node(small), hybrid()).plan.offloaded
    for states in (nodes(90_000, 40_000), timed(nodes(60_000, 40_000, 30_000), (30, 20, 10))):
        plan = target(beside_an_old_node(states), hybrid(), None)
        assert plan.model == hybrid()
        assert replace(plan, model=without_layers(plan.model)) == target(
            states, without_layers(hybrid()), None
        )
        assert plan.stages != target(states, hybrid(), None).stages


def test_an_old_node_counts_even_if_it_can_hold_nothing():
    dense = uneven(KINDS * 8)
    assert not isinstance(decide(nodes(1000, 0), dense), Unplaced)
    group = beside_an_old_node(nodes(1000, 0))
    needed = place(offered(1000, 0), without_layers(dense)).needed
    assert f"({needed} bytes)" in decide(group, dense).reason
    assert previews(group, dense)[0].verdict.needed == needed


def test_the_plan_for_the_loss_of_the_only_old_node_is_by_real_layers():
    group = beside_an_old_node(nodes(40_000, 40_000))
    plan = decide(group, hybrid()).plan
    fallbacks = dict(zip(plan.nodes, look_ahead(running(group, plan), plan).fallbacks, strict=True))
    assert fallbacks["n1"] == decide(group[:1], hybrid(), plan).plan and not fallbacks["n1"].offloaded


def test_the_coordinator_waits_for_the_layers_that_nodes_fetch_whichever_record_has_lost_its_layers():
    whole = hybrid()
    for planned, listed in ((whole, without_layers(whole)), (without_layers(whole), whole)):
        plan = decide(nodes(90_000), planned).plan
        group = stocked(running(nodes(90_000, 37_000), plan), whole)
        assert decide(group, listed).plan.stages == successor(group, plan).plan.stages


def test_a_draft_that_an_old_head_reports_without_its_layers_is_the_same_draft():
    drafted = set_draft(model(), "d", draft())
    group = beside_an_old_node(nodes(3000))
    plan = decide(group, drafted).plan
    assert decide(running(group, replace(plan, model=without_layers(plan.model))), drafted) is None


def with_context_working(record, size):
    costs = (replace(cost, working=cost.working + size, context_working=size) for cost in record.costs)
    return replace(record, costs=tuple(costs))


def test_a_short_context_takes_its_share_of_the_working_space_except_beside_an_old_node():
    record = with_context_working(model(context=1024, max_context=32768), 3200 * MIB)
    assert sizes_of(record, "core").working == 101 * MIB
    assert sizes_of(without_layers(record), "core").working == 3201 * MIB
    assert target(nodes(1300), record, None)
    assert not target(beside_an_old_node(nodes(1300)), record, None)


def test_a_chosen_context_leaves_room_for_its_working_space():
    record = model(context=0, max_context=1 << 17, ask=replace(model().ask, precision="q4"))
    plan = target(nodes(2000), with_context_working(record, 1280 * MIB), None)
    assert 4096 < plan.model.context < target(nodes(2000), record, None).model.context
