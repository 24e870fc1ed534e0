"""Another draft moves no layer and keeps the KV pool, if it fits."""

from dataclasses import replace

from tests.support.states import MIB, hybrid, mixture, model, nodes, running, stocked, timed
from topology.drafts import set_draft
from topology.reconcile import decide, target
from topology.state import LoadOptions, ModelProblem

DRAFT = replace(model(layers=4, head=20 * MIB, layer=20 * MIB, ask=LoadOptions("q4")), name="small")
DRAFT_BYTES = (20 + 4 * (20 + 4)) * MIB  # with 4 MiB of KV in each layer


def drafted(wanted):
    return set_draft(wanted, "small", DRAFT)


def change(states, before, after):
    """The plan for `before`, and the one that replaces it for `after`."""
    plan = replace(decide(states, before).plan, id="p")
    step = decide(running(states, plan), after)
    assert step.replaces == plan and step.plan.model == after and not step.held
    return plan, step.plan


def layout(plan):
    return [(stage.key, stage.layers) for stage in plan.stages], plan.pages


def test_only_the_heads_memory_changes_with_the_draft():
    for states, wanted in (
        (nodes(800, 800), model()),
        (timed(nodes(800, 800)), model()),
        (nodes(17_500, 17_500), hybrid(context=1 << 15)),
    ):
        for before, after, extra in (
            (wanted, drafted(wanted), DRAFT_BYTES),
            (drafted(wanted), wanted, -DRAFT_BYTES),
        ):
            old, new = change(states, before, after)
            assert layout(new) == layout(old)
            assert new.stages == (
                replace(old.stages[0], memory=old.stages[0].memory + extra),
                *old.stages[1:],
            )
            assert decide(stocked(running(states, new), wanted), after) is None


def test_a_fresh_plan_would_have_moved_layers():
    old, new = change(nodes(800, 800), model(), drafted(model()))
    assert layout(target(nodes(800, 800), drafted(model()), old)) != layout(new)


def test_turning_ngrams_off_changes_no_stage():
    old, new = change(nodes(800, 800), model(), set_draft(model(), "off", None))
    assert (new.stages, new.pages) == (old.stages, old.pages)


def test_a_draft_that_does_not_fit_beside_the_heads_layers_gets_a_fresh_plan():
    old, new = change(nodes(660, 660), model(), drafted(model()))
    assert new == target(nodes(660, 660), drafted(model()), old)
    assert len(new.stages[0].layers) < len(old.stages[0].layers)


def test_another_placement_or_a_failed_node_gets_a_fresh_plan():
    by_memory = drafted(model(ask=LoadOptions(placement="memory")))
    old, new = change(timed(nodes(2000, 2000), (30, 3)), model(), by_memory)
    assert (old.nodes, new.nodes) == (["n0"], ["n0", "n1"])
    good, bad = running(nodes(2000, 2000), new)
    bad = replace(bad, failures=(ModelProblem("m", "the disk is full."),))
    assert decide([good, bad], set_draft(by_memory, "off", None)).plan.nodes == ["n0"]


def test_a_node_that_joined_meanwhile_is_still_taken_in_afterwards():
    plan = decide(nodes(2000), model()).plan
    kept = decide(running(nodes(2000, 2000), plan), drafted(model())).plan
    assert kept.nodes == ["n0"]
    assert decide(stocked(running(nodes(2000, 2000), kept)), drafted(model())).plan.nodes == ["n0", "n1"]


def test_an_expert_cache_gives_up_the_drafts_bytes_but_not_its_least_size():
    old, new = change(nodes(400, 400), mixture(), drafted(mixture()))
    assert layout(new) == layout(old)
    assert new.stages == (
        replace(old.stages[0], expert_cache=old.stages[0].expert_cache - DRAFT_BYTES),
        old.stages[1],
    )
    old, new = change(nodes(250, 250), mixture(), drafted(mixture()))
    assert layout(new) != layout(old) and new.stages[0].memory <= 250 * MIB
