"""The planner and the wire with backends that older records and older nodes don't have."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from cluster.models.costs import costs_of
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, encode
from engines.interface import Capabilities, Footprint, LayerFootprint
from tests.support.states import MIB, model, nodes, offered
from topology.drafts import set_draft
from topology.layers import sizes_of
from topology.placement import common_sizes
from topology.reconcile import target
from topology.state import Device, Model
from topology.wanted import merge


def with_ggml(record, **changes):
    """On ggml its weights are the core's."""
    added = (replace(cost, backend="ggml", **changes) for cost in record.costs if cost.backend == "core")
    return replace(record, costs=(*record.costs, *added))


def gpu(backend, mebibytes=4000):
    return (Device("cuda:0", mebibytes * MIB, backend=backend),)


def through_protocol_1(record):
    message = encode(record, pb.Model)
    for cost in message.costs:
        cost.ClearField("backend")
    return decode(message, Model)


@pytest.mark.parametrize("backend", ["ggml", "mlx", "of a later release"])
def test_an_older_record_is_planned_by_torchs_costs(backend):
    plan = target(nodes(gpu(backend)), model(), None)
    assert plan.stages == target(nodes(gpu("torch")), model(), None).stages
    assert plan.frame_tokens == 512


def test_a_backends_own_costs_count_except_beside_protocol_1():
    record = with_ggml(model())
    new, other = nodes(gpu("ggml"), 1)
    on_torch = target(nodes(gpu("torch"), 1), record, None).stages
    assert target([new, other], record, None).stages[0].memory < on_torch[0].memory
    plan = target([new, replace(other, protocol=1)], record, None)
    assert plan.stages == on_torch and plan.model.costs == record.costs


def test_a_record_outlives_its_copy_that_an_older_node_passed_on():
    record = with_ggml(model())
    passed_on = through_protocol_1(record)
    assert passed_on.cost("ggml") == passed_on.cost("torch") == record.cost("torch")
    assert merge({"m": record}, [passed_on]) == merge({"m": passed_on}, [record]) == {"m": record}


def test_a_draft_with_costs_that_its_model_lacks_is_counted_once():
    drafted = set_draft(model(), "small", with_ggml(model(layers=2)))
    (draft,) = drafted.drafts
    small = sizes_of(draft, "ggml")
    expected = model().cost("torch").head + small.head + small.layer_bytes(range(2), pages=256)
    assert sizes_of(drafted, "ggml").head == expected


@pytest.mark.parametrize(("working", "largest"), [(MIB, "torch"), (900 * MIB, "ggml")])
def test_the_backend_that_needs_the_most_stands_for_all(working, largest):
    record = with_ggml(model(), working=working)
    assert common_sizes(offered(100, gpu("ggml"), gpu("torch")), record) is sizes_of(record, largest)


def test_a_record_lists_torch_before_the_newer_backends_and_repeats_nothing():
    def footprint(precision, rows, backend):
        layer = LayerFootprint(weights=900 if backend == "ggml" else 1000, page=0, state=0, read=1, experts=0)
        return Footprint(layers=(layer,), head=1, head_read=1, working=rows, least_cache=0)

    engine = SimpleNamespace(footprint=footprint, capabilities=Capabilities())
    costs = costs_of(SimpleNamespace(engine=engine, vision="it has none", kept_as=()))
    assert [cost.backend for cost in costs if cost.precision == "q4"] == ["core", "torch", "ggml"]
