"""A dry run shows the plan that a load would get."""

from dataclasses import replace

from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.states import MIB, mixture, model, nodes, running
from topology.placement import DoesNotFit
from topology.preview import disk_bytes, previews
from topology.reconcile import Deploy, decide
from topology.state import Adapter, LoadOptions


@example(mixture, [1110], 2)  # the adapter's room puts the experts on disk
@given(
    st.sampled_from([model, mixture]),
    st.lists(st.integers(100, 4000), min_size=1, max_size=3),
    st.integers(0, 50),
)
def test_each_precision_gets_the_coordinators_plan(kind, budgets, adapter_size):
    adapters = (Adapter("a", "m", "", "", "r", (), adapter_size * MIB),)
    states = [replace(node, adapters=adapters) for node in nodes(*budgets)]
    asked = kind(precision="", context=0, ask=LoadOptions(context=1024))
    for preview in previews(states, asked):
        step = decide(states, replace(asked, ask=LoadOptions(preview.model.precision, 1024)))
        assert (
            preview.verdict == step.plan
            if isinstance(step, Deploy)
            else isinstance(preview.verdict, DoesNotFit)
        )
    assert disk_bytes(preview.model) == (100 + 24 * 40) * MIB


def test_it_names_the_models_that_would_give_way():
    states = running(nodes(3000), decide(nodes(3000), replace(model(), name="other")).plan)
    found = previews(states, model(precision="", context=0, ask=LoadOptions(context=1024)))
    assert [(p.model.precision, isinstance(p.verdict, DoesNotFit), p.unloads) for p in found] == [
        ("f32", True, ()),
        ("bf16", True, ()),
        ("q8", False, ("other",)),
        ("q4", False, ()),
    ]
