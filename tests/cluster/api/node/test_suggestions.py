import json

import pytest

from cluster.api.node.suggestions import suggestions
from cluster.models.outlines import OUTLINES
from cluster.models.recommended import RECOMMENDED
from tests.support.states import nodes, timed

GIB = 1024  # in MiB


def by_name(states):
    return {each["model"]: each for each in suggestions(states, "auto")}


def test_every_recommended_chat_model_has_an_outline():
    assert set(OUTLINES) == {entry.short_name for entry in RECOMMENDED if entry.use != "embeddings"}


def test_an_outline_agrees_with_its_models_own_config(smol):
    config = json.loads((smol / "config.json").read_text())
    outline = OUTLINES["smollm2:135m"]
    assert outline.layers == config["num_hidden_layers"]
    assert (outline.width, outline.vocabulary) == (config["hidden_size"], config["vocab_size"])
    assert outline.kv_width == outline.width * config["num_key_value_heads"] // config["num_attention_heads"]


def test_a_second_node_makes_room_and_a_slow_link_costs_speed():
    assert not by_name(timed(nodes(4 * GIB)))["qwen3:8b"]["fits"]
    near = by_name(timed(nodes(4 * GIB, 3 * GIB)))["qwen3:8b"]
    far = by_name(timed(nodes(4 * GIB, 3 * GIB), round_trip=lambda one, other: 0.05))["qwen3:8b"]
    assert (near["fits"], near["nodes"]) == (True, 2)
    assert far["predicted_tokens_per_second"] < near["predicted_tokens_per_second"]


def test_speeds_follow_the_measured_hardware_and_a_mixture_reads_only_its_share():
    slow = by_name(timed(nodes(64 * GIB), 10))
    fast = by_name(timed(nodes(64 * GIB), 20))
    speeds = {name: each["predicted_tokens_per_second"] for name, each in slow.items()}
    assert fast["qwen3:8b"]["predicted_tokens_per_second"] == pytest.approx(2 * speeds["qwen3:8b"], rel=0.02)
    assert speeds["qwen3-coder:30b"] > 2 * speeds["qwen3:8b"]


def test_there_is_no_speed_before_the_hardware_is_measured():
    assert {each["predicted_tokens_per_second"] for each in by_name(nodes(64 * GIB)).values()} == {None}
