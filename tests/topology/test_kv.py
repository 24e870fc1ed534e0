"""Plans and records with KV in q8."""

from dataclasses import replace

import pytest

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, encode
from tests.support.states import MIB, model, nodes, offered, running
from topology.placement import place
from topology.preview import previews
from topology.reconcile import decide, target
from topology.settling import settle
from topology.state import Q8_KV_MARK, LoadOptions, Model
from topology.wanted import publish, satisfies


def q8(**fields):
    """The usual model, with pages of half the size."""
    plain = model(**fields)
    marked = (replace(c, precision=c.precision + Q8_KV_MARK, page=c.page // 2) for c in plain.costs)
    return replace(plain, costs=(*plain.costs, *marked), ask=replace(plain.ask, kv="q8"))


def through_protocol_1(record, change=lambda message: None):
    message = encode(record, pb.Model)
    message.ask.ClearField("kv")
    change(message)
    return decode(message, Model)


def test_the_context_the_pool_and_the_preview_count_the_smaller_pages():
    unsettled = {"precision": "", "context": 0, "max_context": 1 << 20, "ask": LoadOptions("q4")}
    room = offered(1061 + 768)
    assert [settle(room, kind(**unsettled)).context for kind in (model, q8)] == [16384, 32768]
    assert [place(room, kind(context=8192)).pages for kind in (model, q8)] == [1024, 2048]
    assert place(offered(1), model()).needed - place(offered(1), q8()).needed == 12 * MIB
    shown = previews(nodes(1061 + 768), q8(**unsettled))
    assert [each.model.precision for each in shown] == ["f32", "bf16", "q8", "q4"]
    assert shown[-1].model.context == 32768


def test_another_kv_is_another_record_and_another_plan():
    assert satisfies({"m": q8()}, model()) and satisfies({"m": model()}, model(ask=LoadOptions(kv="f16")))
    assert not satisfies({"m": model()}, q8()) and not satisfies(
        {"m": q8()}, model(ask=LoadOptions(kv="f16"))
    )
    assert not q8().serves_like(model())
    states = nodes(4000)
    step = decide(running(states, target(states, model(), None)), q8())
    assert (step.plan.model.kv, step.replaces.model.kv) == ("q8", "f16")


def test_publishing_it_again_adds_no_costs():
    record = q8(precision="", context=0)
    assert publish({"m": record}, record) == {"m": record}


def test_a_node_of_protocol_1_gets_no_layers():
    new, old = nodes(2000, 2000)
    old = replace(old, protocol=1)
    assert target([new, old], model(), None).nodes == ["n0", "n1"]
    assert target([new, old], q8(), None).nodes == ["n0"]
    assert "n1 needs a newer Ringlet" in decide([nodes(10, 10)[0], old], q8()).reason


@pytest.mark.parametrize(
    "fields", [{}, {"precision": "", "context": 0}, {"precision": "", "ask": LoadOptions("q8")}]
)
def test_the_setting_survives_a_node_of_protocol_1(fields):
    assert through_protocol_1(q8(**fields)) == q8(**fields)


def test_a_load_at_another_precision_through_that_node_goes_back_to_f16():
    def load_again(message):
        message.precision = ""
        message.context = 0
        message.ask.precision = "q8"

    record = through_protocol_1(q8(), load_again)
    assert (record.kv, record.own_precision) == ("f16", "bf16")
    assert target(nodes(4000), record, None).model.cost("core") == model(precision="q8").cost("core")
