from dataclasses import replace

import pytest

from cluster.control.catalog import Catalog
from cluster.control.default_model import GRACE_SECONDS, DefaultModel
from tests.support.states import model, nodes, running
from topology.reconcile import decide
from topology.state import ModelProblem, NodeState


@pytest.mark.parametrize(
    ("context", "standby", "defaults"),
    [(0, False, ["small", "small"]), (256, False, ["big", "small"]), (0, True, ["big", "big"])],
    ids=["never placed", "lost its memory", "loads on request"],
)
def test_the_default_is_a_model_that_can_answer(context, standby, defaults):
    catalog = Catalog(lambda: None)
    catalog.add(replace(model(context=context), name="big"), afresh=False)
    catalog.add(replace(model(), name="small"), afresh=False)
    node = NodeState("a", "", follows="a", unplaced=(ModelProblem("big", "no room", standby, version=1),))
    default_model = DefaultModel(catalog)
    for now, name in zip((0, GRACE_SECONDS + 1), defaults, strict=True):
        default_model.review([node], now)
        assert catalog.find("").name == name
    default_model.review([replace(node, unplaced=())], 100)
    assert catalog.find("").name == "big"


@pytest.mark.parametrize(("has_run", "defaults"), [(True, ["m", "m", "small"]), (False, ["small"] * 3)])
def test_a_model_that_fails_to_load_gets_its_grace_only_if_it_has_run(has_run, defaults):
    catalog = Catalog(lambda: None)
    catalog.add(model(), afresh=False)
    catalog.add(replace(model(), name="small"), afresh=False)
    default_model = DefaultModel(catalog)
    if has_run:
        default_model.review(running(nodes(2000), decide(nodes(2000), model()).plan), 0)
    problems = (ModelProblem("m", "the disk is full", version=1),)
    node = NodeState("a", "", follows="a", failures=problems, unplaced=problems)
    for now, name in zip((1, 1 + GRACE_SECONDS, 2 + GRACE_SECONDS), defaults, strict=True):
        default_model.review([node], now)
        assert catalog.find("").name == name
