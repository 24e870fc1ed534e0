from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines import batch
from tests.support.states import MIB, model, offered
from topology import state
from topology.memory import share
from topology.placement import DoesNotFit, place
from topology.state import Device

devices = st.builds(
    Device, name=st.just("cpu"), budget=st.integers(0, 3000 * MIB), backend=st.sampled_from(["torch", "core"])
)
clusters = st.lists(devices.map(lambda device: (device,)), max_size=10).map(lambda found: offered(*found))
models = st.builds(
    model,
    layers=st.integers(1, 60),
    context=st.integers(2, 8192),
    layer=st.integers(MIB, 200 * MIB),
    head=st.integers(0, 800 * MIB),
)


def counts(plan):
    return {stage.node: len(stage.layers) for stage in plan.stages}


def size(offer, wanted, layers, head, pages=None):
    cost = wanted.cost(offer.device.backend)
    pages = pages or batch.pages_for(wanted.context)
    return cost.working + (cost.head if head else 0) + layers * (cost.layer + cost.page * pages)


def test_the_planner_and_the_engines_agree_on_a_page():
    assert state.PAGE_TOKENS == batch.PAGE_TOKENS


@given(clusters, models)
def test_every_layer_is_placed_once_and_nobody_is_over_budget(cluster, wanted):
    plan = place(cluster, wanted)
    if isinstance(plan, DoesNotFit):
        assert plan.available == sum(offer.free for offer in cluster)
        return
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(wanted.layers))
    assert plan.pages >= batch.pages_for(wanted.context)
    by_node = {offer.node: offer for offer in cluster}
    for stage in plan.stages:
        offer = by_node.pop(stage.node)
        assert stage.layers
        assert (
            size(offer, wanted, len(stage.layers), stage.start == 0, plan.pages) == stage.memory <= offer.free
        )


@given(clusters, models)
def test_a_model_is_placed_whenever_any_split_fits(cluster, wanted):
    def room(offer, head):
        return sum(size(offer, wanted, n, head) <= offer.free for n in range(1, wanted.layers + 1))

    possible = any(
        room(head, True) and sum(room(offer, offer is head) for offer in cluster) >= wanted.layers
        for head in cluster
    )
    assert possible == (not isinstance(place(cluster, wanted), DoesNotFit))


@given(clusters, models, st.randoms())
def test_the_order_of_the_offers_does_not_matter(cluster, wanted, rng):
    assert place(rng.sample(cluster, len(cluster)), wanted) == place(cluster, wanted)


@given(clusters, models)
def test_nodes_with_room_left_are_equally_full_to_within_half_a_layer(cluster, wanted):
    plan = place(cluster, wanted)
    if isinstance(plan, DoesNotFit):
        return
    held = [(offer, counts(plan)[offer.node]) for offer in cluster if offer.node in plan.nodes]

    def fullness(offer, layers):
        return size(offer, wanted, layers, offer.node == plan.head) / offer.free

    fullest = max((fullness(offer, layers - 0.5) for offer, layers in held if layers > 1), default=0)
    for offer, layers in held:
        assert fullness(offer, layers + 1) > 1 or fullness(offer, layers + 0.5) >= fullest - 1e-6


def test_budgets_of_3_to_1_count_the_head():
    plan = place(offered(2000, 6000), model())
    assert counts(plan) == {"n1": 17, "n0": 7}  # 799 MiB and 288 MiB
    assert counts(place(offered(2000, 6000), model(head=330 * MIB))) == {"n1": 16, "n0": 8}


def test_budgets_of_8_8_1():
    assert counts(place(offered(800, 800, 100), model())) == {"n0": 10, "n1": 12, "n2": 2}


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_equal_nodes_share_evenly(count):
    assert list(counts(place(offered(*[4000] * count), model(30, head=0))).values()) == [30 // count] * count


def test_with_more_nodes_than_layers_the_largest_are_used():
    assert counts(place(offered(500, 900, 300, 800), model(layers=2))) == {"n1": 1, "n3": 1}


def test_a_newcomer_joins_the_end_of_the_ring():
    before = place(offered(2000, 3000), model())
    assert place(offered(2000, 3000, 9000), model(), before).nodes == ["n1", "n0", "n2"]


def test_the_hosts_ram_takes_only_what_the_gpus_cannot():
    def machine(gpu):
        gpus = (Device(f"cuda:{index}", gpu * MIB, backend="torch") for index in range(2))
        return offered((*gpus, Device("cpu", 30_000 * MIB, spare=True)))

    assert [stage.device for stage in place(machine(800), model()).stages] == ["cuda:0", "cuda:1"]
    stages = place(machine(600), model()).stages
    assert [(stage.device, len(stage.layers)) for stage in stages] == [
        ("cuda:0", 9),
        ("cuda:1", 11),
        ("cpu", 4),
    ]


def test_a_hosts_memory_is_counted_once():
    own = Device("cpu", 900, pool="host")
    assert share(own, [own, own, replace(own, pool="elsewhere")]).budget == 300
    assert share(own, [replace(own, budget=700, fixed=True)]).budget == 200
    assert share(replace(own, fixed=True), [own]).budget == 900
