"""What a node may delete."""

from dataclasses import replace

from tests.support.states import model, nodes, running
from topology.drafts import set_draft
from topology.leftovers import leftovers
from topology.reconcile import decide

DRAFT = replace(model(layers=2, revision="d"), name="small")
DRAFTED = set_draft(model(), "small", DRAFT)


def kept(records, serving=None):
    states = nodes(9000, 9000)
    states = running(states, decide(states, serving).plan) if serving else states
    return leftovers([replace(node, models=records) for node in states], [("m", "small")])


def test_an_old_revision_stays_until_the_new_one_runs():
    new = model(revision="new")
    assert "m" not in kept((new,)) and "m" not in kept((new,), serving=model())
    assert kept((new,), serving=new)["m"] == {"new"}


def test_a_removed_model_and_its_draft_go_once_no_plan_holds_them():
    removed = (replace(DRAFTED, removed=True, unloaded=True),)
    assert kept(removed, serving=DRAFTED) == {"m": {"r"}, "small": {"d"}}
    assert kept(removed) == {"m": set(), "small": set()}


def test_a_replaced_draft_goes_unless_it_is_a_model_in_its_own_right():
    assert kept((replace(DRAFTED, unloaded=True),)) == kept((model(),)) == {}
    assert kept((model(),), serving=DRAFTED)["small"] == {"d"}
    assert kept((model(),), serving=model())["small"] == set()
    assert "small" not in kept((model(), replace(DRAFT, unloaded=True)), serving=model())
