from dataclasses import replace
from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from tests.support.states import hybrid, model
from topology.protocol_1 import repr_in_protocol_1
from topology.state import Adapter, Cost, File, LayerCost, LoadOptions, Model
from topology.wanted import merge, publish, withdraw

# As release 70dc826 prints them.
RELEASED_MODEL = (
    "Model(name='m', folder='/f', revision='r', files=(File(name='a', size=1), File(name=\"b'\", "
    "size=2)), engine='native', layers=2, max_context=9, own_precision='bf16', "
    "costs=(Cost(precision='q4', on_core=True, layer=1, head=2, page=3, working=4, layer_read=0, "
    "head_read=0, experts=0, least_cache=0),), ask=Ask(precision='', context=0, placement='auto', "
    "draft='', template='{{\\n}}'), rank=0, version=0, precision='', context=0, unsplittable='', "
    "unloaded=False, removed=False, embeds=False, drafts=(Model(name='d', folder='', revision='r', "
    "files=(), engine='native', layers=1, max_context=9, own_precision='bf16', "
    "costs=(Cost(precision='q4', on_core=False, layer=1, head=2, page=3, working=4, layer_read=0, "
    "head_read=0, experts=0, least_cache=0),), ask=Ask(precision='', context=0, placement='auto', "
    "draft='', template=''), rank=0, version=0, precision='', context=0, unsplittable='', "
    "unloaded=False, removed=False, embeds=False, drafts=(), adapter_bytes=0),), adapter_bytes=0)"
)
RELEASED_ADAPTER = (
    "Adapter(name='a', model='m', source='s', folder='', revision='r', files=(File(name='a', "
    "size=1),), layer_bytes=0, version=0, removed=False, routed=False, examples=('x',), patterns=(), "
    "sampling='', layers=(0, 1))"
)
CODE = Adapter("a", "m", "s", "", "r", (File("a", 1),), examples=("x",), layers=(0, 1))


def with_layer_costs(record, layers):
    return replace(record, costs=tuple(replace(cost, layers=layers) for cost in record.costs))


models = st.builds(
    with_layer_costs,
    st.builds(
        model,
        version=st.integers(0, 1),
        context=st.sampled_from([0, 64, 128]),
        rank=st.integers(0, 1),
        unloaded=st.booleans(),
    ),
    st.sampled_from([(), (LayerCost(24, 1),)]),
)
adapters = st.builds(
    replace,
    st.just(CODE),
    version=st.integers(0, 1),
    removed=st.booleans(),
    source=st.sampled_from(["b", "aa"]),
)
lists = st.lists(models, min_size=1, max_size=6) | st.lists(adapters, min_size=1, max_size=6)


@given(lists, st.randoms())
def test_records_merge_to_the_same_in_any_order(heard, rng):
    assert reduce(lambda known, m: merge(known, [m]), rng.sample(heard, len(heard)), {}) == merge({}, heard)


def test_a_record_prints_as_it_does_in_protocol_1():
    draft = Model("d", "", "r", (), "native", 1, 9, "bf16", (Cost("q4", "torch", 1, 2, 3, 4),))
    costs = (Cost("q4", "core", 1, 2, 3, 4, layers=(LayerCost(2, 1),)),)
    files = (File("a", 1), File("b'", 2))
    record = Model("m", "/f", "r", files, "native", 2, 9, "bf16", costs, LoadOptions(template="{{\n}}"))
    assert repr_in_protocol_1(replace(record, drafts=(draft,))) == RELEASED_MODEL
    assert repr_in_protocol_1(CODE) == RELEASED_ADAPTER


@given(lists)
def test_a_node_of_protocol_1_chooses_the_same_record(heard):
    def released_precedence(record):
        text = repr_in_protocol_1(record)
        if isinstance(record, Adapter):
            return record.version, not record.removed, text
        return record.version, not record.unloaded, record.settled, len(text), text

    (chosen,) = merge({}, heard).values()
    assert repr_in_protocol_1(chosen) == repr_in_protocol_1(max(heard, key=released_precedence))


def test_a_record_keeps_its_new_fields_when_an_older_node_passes_it_back():
    whole = with_layer_costs(model(), (LayerCost(24, 1),))
    assert merge({}, [whole, model()]) == merge({}, [model(), whole]) == {"m": whole}


@given(lists)
def test_a_withdrawal_overrides_all_that_was_heard_and_publishing_again_overrides_that(heard):
    known = merge({}, heard)
    (record,) = known.values()
    withdrawn = withdraw(known, record)
    assert merge(withdrawn, heard)[record.name].removed
    fresh = CODE if isinstance(record, Adapter) else model()
    again = publish(withdrawn, fresh)
    assert merge(withdrawn, again.values()) == again == publish(again, fresh)
    assert not again[record.name].removed


def test_asking_again_keeps_what_was_settled_and_asking_for_more_overrides_it():
    known = {"m": model(precision="q8", context=4096, version=3)}

    def asking(**fields):
        return publish(known, model(precision="", context=0, revision="newer", ask=LoadOptions(**fields)))

    assert asking() == asking(precision="q8") == asking(context=4096) == known
    assert asking(draft="ngram") == known != asking(draft="off")  # the first is the default
    assert merge(known, asking(precision="q4").values())["m"].ask.precision == "q4"


def test_asking_again_gives_an_old_record_its_layers_costs_and_every_node_keeps_them():
    described = hybrid(version=3)
    old = replace(described, costs=tuple(replace(cost, layers=(), order=()) for cost in described.costs))
    known = publish({old.name: old}, replace(described, version=0))
    assert known == {old.name: described} == merge(known, [old]) == merge({old.name: old}, [described])
