"""Which of a GGUF's two precisions a group chooses, and who may hold the compact one."""

from dataclasses import replace

import pytest

from engines.precision import AS_STORED, FIRST_TYPES
from tests.support.states import model, nodes
from topology.gguf_precisions import GGUF
from topology.left_out import left_out
from topology.preview import previews
from topology.reconcile import target
from topology.state import COMPACT_GGUF
from topology.wanted import publish


def gguf(**fields):
    """It takes q4's memory when it is compact, and otherwise q8's."""
    plain = model(own_precision=GGUF, **{"precision": "", "context": 0, **fields})
    sizes = {GGUF: "q8", COMPACT_GGUF: "q4"}
    kept = [
        replace(c, precision=name) for name, like in sizes.items() for c in plain.costs if c.precision == like
    ]
    return replace(plain, costs=(*plain.costs, *kept))


def group(*protocols):
    states = nodes(*[4000] * len(protocols))
    return [replace(node, protocol=protocol) for node, protocol in zip(states, protocols, strict=True)]


def test_the_planner_and_the_engines_use_the_same_names():
    assert (GGUF, COMPACT_GGUF) == (FIRST_TYPES, AS_STORED)


@pytest.mark.parametrize(("protocols", "precision"), [((2, 2), COMPACT_GGUF), ((2, 1), GGUF)])
def test_a_group_chooses_what_all_of_it_can_hold(protocols, precision):
    plan = target(group(*protocols), gguf(), None)
    assert (plan.model.precision, plan.nodes) == (precision, ["n0", "n1"])
    assert plan.model.costs == gguf().costs
    options = [preview.model.precision for preview in previews(group(*protocols), gguf())]
    assert options == ["f32", "bf16", "q8", "q4", precision]


def test_an_older_node_is_left_out_of_a_model_that_is_compact_already():
    states = group(2, 1)
    plan = target(states, gguf(precision=COMPACT_GGUF, context=1024), None)
    assert plan.nodes == ["n0"]
    assert left_out(states, states, plan) == {"n1": "it needs a newer Ringlet for this model"}


@pytest.mark.parametrize(
    ("fields", "precision"), [({}, COMPACT_GGUF), ({"precision": GGUF, "context": 1024}, GGUF)]
)
def test_a_record_of_the_release_becomes_compact_only_if_it_was_never_placed(fields, precision):
    old = gguf(**fields)
    old = replace(old, costs=tuple(cost for cost in old.costs if cost.precision != COMPACT_GGUF))
    record = publish({old.name: old}, gguf())[old.name]
    assert target(group(2), record, None).model.precision == precision
