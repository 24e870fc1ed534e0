"""A cost has an engine's real layers, and the figures by which a node of protocol 1 plans."""

from dataclasses import replace

from cluster.models.costs import cost_of
from engines.interface import Capabilities, Footprint, LayerFootprint
from tests.support.states import model
from topology.layers import sizes_of
from topology.state import Cost

RECURRENT = LayerFootprint(weights=500, page=0, state=30, read=500, experts=0)
MIXTURE = LayerFootprint(weights=2000, page=0, state=0, read=300, experts=1900)
ATTENTION = LayerFootprint(weights=201, page=640, state=0, read=201, experts=0)


def cost(*layers, precision="q4", **capabilities):
    footprint = Footprint(layers=layers, head=70, head_read=35, working=1000, least_cache=9)
    return cost_of(footprint, precision, "core", Capabilities(**capabilities))


def test_the_largest_layer_stands_for_all_and_the_working_space_has_every_state():
    found = cost(RECURRENT, MIXTURE, RECURRENT, ATTENTION)
    assert replace(found, layers=(), order=()) == Cost(
        precision="q4",
        backend="core",
        layer=2000,
        head=70,
        page=640,
        working=1060,
        layer_read=375,
        head_read=35,
        experts=1500,
        least_cache=9,
    )
    assert len(found.layers) == 3


def test_the_mean_stands_for_all_in_a_model_that_cannot_be_split():
    found = cost(RECURRENT, MIXTURE, RECURRENT, ATTENTION, unsplittable="its layers share state")
    # The 10 values of a token come to 2.5 a layer, which is rounded up.
    assert (found.layer, found.experts, found.page) == (801, 475, 3 * 16 * 4)


def test_the_planner_counts_each_state_once():
    wanted = replace(model(layers=4), costs=(cost(RECURRENT, MIXTURE, RECURRENT, ATTENTION),))
    sizes = sizes_of(wanted, "core")
    assert sizes.stage_bytes(range(2), pages=5) == 1000 + 70 + 530 + 2000
    assert sizes.stage_bytes(range(2, 4), pages=5) == 1000 + 530 + 201 + 5 * 640


def test_layers_that_are_all_alike_are_not_listed():
    found = cost(ATTENTION, ATTENTION, ATTENTION)
    assert (found.layers, found.layer, found.page, found.layer_read) == ((), 201, 640, 201)


def test_a_page_has_at_least_one_value_a_token_except_in_a_sentence_model():
    assert cost(RECURRENT).page == 16 * 2
    assert cost(RECURRENT, precision="f32").page == 16 * 4
    assert cost(RECURRENT, embeds=True, unsplittable="it reads each text whole").page == 0
