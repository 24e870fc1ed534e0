from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from tests.support.states import model
from topology.state import LoadOptions
from topology.wanted import ask, merge

records = st.builds(
    model, version=st.integers(0, 2), context=st.sampled_from([0, 64, 128]), rank=st.integers(0, 1)
)


@given(st.lists(records, min_size=1, max_size=6), st.randoms())
def test_records_merge_to_the_same_in_any_order(heard, rng):
    assert reduce(lambda known, m: merge(known, [m]), rng.sample(heard, len(heard)), {}) == merge({}, heard)


def test_asking_again_keeps_what_was_settled_and_asking_for_more_overrides_it():
    known = {"m": model(precision="q8", context=4096, version=3)}

    def asking(**fields):
        return ask(known, model(precision="", context=0, revision="newer", ask=LoadOptions(**fields)))

    assert asking() == asking(precision="q8") == asking(context=4096) == known
    assert asking(draft="ngram") == known != asking(draft="off")  # the first is the default
    assert merge(known, asking(precision="q4").values())["m"].ask.precision == "q4"
