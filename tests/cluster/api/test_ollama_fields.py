"""The parts of Ollama's dialect that need no node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.api.ollama.bodies import GenerateBody
from cluster.api.ollama.context import FORMAT_1, decode_context, encode_context
from cluster.api.ollama.durations import idle_limit, parse_duration
from cluster.api.ollama.truncation import droppable
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Message
from topology.idling import FOREVER

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("5m", 300), ("1h30m", 5400), ("1.5s", 1.5), ("2500ms", 2.5), ("0", 1), ("0s", 1), ("90", 90), (7, 7)]
    + [(never, FOREVER) for never in (-1, "-1", "-1m", "2562047h47m16.854775807s")],
)
def test_keep_alive(given, seconds):
    assert idle_limit(parse_duration(given)) == seconds


@pytest.mark.parametrize("text", ["soon", "5d", "m", "-", "1h 2m", "1h2", "nan", "1e9", "9" * 500])
def test_what_is_no_duration_is_ignored(text):
    assert parse_duration(text) is None


@given(st.lists(st.builds(Message, st.sampled_from(["system", "user", "assistant"]), st.text())))
def test_a_context_holds_any_conversation(messages):
    context = encode_context(messages)
    assert decode_context(context) == messages and max(context) < 2**31


@given(st.lists(st.integers(0, 2**31 - 1), max_size=5), st.integers(1, 5))
def test_a_damaged_context_is_refused(noise, lost):
    with pytest.raises(InvalidRequest):
        decode_context([*encode_context([Message("user", "hi")])[:-lost], *noise, FORMAT_1])


@pytest.mark.parametrize(
    ("roles", "groups"),
    [
        ("su", []),
        ("sua", []),
        ("suatauau", [[1, 2, 3, 4], [5, 6]]),
        ("auasu", [[0], [1, 2]]),
        ("uauattatat", [[0, 1], [3, 4, 5], [6, 7]]),
    ],
)
def test_turns_go_whole_and_a_result_goes_with_its_call(roles, groups):
    assert droppable([Message(ROLES[letter]) for letter in roles]) == groups


def test_images_with_no_prompt_are_refused_for_that():
    with pytest.raises(InvalidRequest, match="need a `prompt`"):
        GenerateBody(images=["AAAA"]).request(has_template=False)
