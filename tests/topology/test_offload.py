from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.support.states import MIB, mixture, model, nodes, offered, running, stocked
from topology.offload import place_offloaded, place_somehow
from topology.placement import DoesNotFit, place
from topology.reconcile import Retire, Unplaced, decide
from topology.state import Adapter, Device


def planned(*budgets, wanted=None):
    return replace(decide(nodes(*budgets), wanted or mixture()).plan, id="p")


@given(
    st.lists(st.integers(0, 700), min_size=1, max_size=5),
    st.sampled_from(["torch", "core"]),
    st.sampled_from(["", "one device"]),
)
def test_a_plan_fills_each_budget_and_offloads_only_when_nothing_else_fits(budgets, backend, unsplittable):
    wanted = mixture(unsplittable=unsplittable)
    offers = offered(*((Device("cpu", b * MIB, backend=backend),) for b in budgets))
    cost = wanted.cost(backend)
    plan = place_somehow(offers, wanted)
    if isinstance(plan, DoesNotFit):
        assert max(budgets) * MIB < plan.needed
        return
    assert plan.offloaded == isinstance(place(offers, wanted), DoesNotFit)
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(24))
    assert plan.model == wanted and not plan.reduced
    assert not plan.offloaded or plan == place_offloaded(offers[::-1], wanted)
    for stage in plan.stages:
        layer = cost.layer + plan.pages * cost.page - (cost.experts if stage.expert_cache else 0)
        head = cost.head if stage.start == 0 else 0
        needed = cost.working + head + len(stage.layers) * layer + stage.expert_cache
        assert needed == stage.memory <= budgets[int(stage.node[1:])] * MIB
        assert not stage.expert_cache or stage.expert_cache >= cost.least_cache


def test_a_model_without_experts_is_never_offloaded():
    assert place_offloaded(offered(500), model()) is None


def test_every_stage_holds_about_the_same_share_of_its_experts():
    plan = planned(400, 200, 100)
    shares = [stage.expert_cache / (36 * MIB * len(stage.layers)) for stage in plan.stages]
    assert len(shares) == 3 and max(shares) < 1.3 * min(shares)


def test_the_open_settings_are_q8_and_a_short_context_and_the_reason_names_q4():
    plan = planned(1500, wanted=mixture(precision="", context=0))
    assert (plan.model.precision, plan.model.context, plan.pages) == ("q8", 4096, 256)
    assert "experts on disk since nothing else fits (as :q4 it would all be in memory)" in plan.reason


def test_behind_a_gpu_the_host_takes_layers_only_if_the_dense_parts_need_it():
    def devices(gpu):
        both = Device("cuda:0", gpu * MIB, backend="torch"), Device("cpu", 300 * MIB, spare=True)
        return [stage.device for stage in planned(both).stages]

    assert (devices(400), devices(200)) == (["cuda:0"], ["cuda:0", "cpu"])


def test_an_offloaded_plan_stays_until_memory_joins_and_has_its_layers():
    plan = planned(600)
    assert decide(stocked(running(nodes(600), plan)), mixture()) is None
    assert decide(running(nodes(600, 600), plan), mixture()) is None
    for joining, still_offloaded in ((300, True), (600, False)):
        step = decide(stocked(running(nodes(600, joining), plan)), mixture())
        assert step.replaces == plan and len(step.plan.stages) == 2
        assert step.plan.offloaded == still_offloaded


def test_the_cache_grows_when_much_memory_is_freed_but_not_for_a_little():
    def after_freeing(mebibytes):
        (node,) = nodes((Device("cpu", 900 * MIB, used=mebibytes * MIB),))
        plan = replace(decide([node], mixture()).plan, id="p")
        return decide(stocked(running(nodes(900), plan)), mixture())

    assert after_freeing(50) is None
    assert after_freeing(300).plan.stages[0].memory == 900 * MIB


def test_the_cache_makes_room_for_a_new_adapter():
    plan = planned(600)
    adapter = Adapter("a", "m", "", "", "r", (), layer_bytes=MIB)
    (node,) = stocked(running(nodes(600), plan))
    step = decide([replace(node, adapters=(adapter,))], mixture())
    assert step.plan.stages[0].expert_cache == plan.stages[0].expert_cache - 24 * MIB


def test_after_a_loss_it_keeps_its_context_and_shortens_it_only_as_a_last_resort():
    wanted = mixture(context=8192)  # 192 MiB of KV
    last = planned(1200, 1200, wanted=wanted)
    full, short = (decide(nodes(budget), wanted, last).plan for budget in (1200, 300))
    assert (full.offloaded, full.reduced, short.offloaded, short.reduced) == (True, False, True, True)
    assert short.stages[0].memory == 300 * MIB


def test_an_idle_model_gives_way_to_a_request_for_one_that_fits_only_offloaded():
    other = replace(planned(600, wanted=replace(model(layers=10), name="other")), id="o")
    (node,) = running(nodes(600), other)
    assert decide([node], mixture()).standby
    assert decide([replace(node, awaited=("m",))], mixture()) == Retire(other)


def test_a_refusal_has_the_bytes_that_offloading_needs_and_what_would_fit():
    step = decide(nodes(300), mixture(precision="", context=0, max_context=1024))
    assert isinstance(step, Unplaced)
    assert "even with its experts on disk: it needs 425 MiB" in step.reason
    assert "It would fit as :q4" in step.reason
