import contextlib
import gzip
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.api.openai.bodies import ChatBody, CompletionBody

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
USER = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "function": {"name": "clock"}}
GOOD = {"messages": [USER], "prompt": "1", "max_tokens": 2}


def error(node, status, path, body, **options):
    answered, reply = node.call(path, body, **options)
    assert answered == status, reply
    assert node.call(CHAT, GOOD)[0] == 200, "the daemon must keep serving"
    return reply["error"]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [USER] * 10_001}, "messages"),
        ({"messages": [USER, {"role": "wizard"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "other"}}},
            "tool_choice",
        ),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2**40}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"stop": ["x"] * 33}, "stop"),
        ({"stop": [1]}, "stop[0]"),
        ({"stream": "yes"}, "stream"),
        ({"model": 1}, "model"),
        ({"logit_bias": {"1": 500}}, "logit_bias.1"),
        ({"logit_bias": {"one": 5}}, "logit_bias.one"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "function", "function": {"name": 1}}]}, "tools[0].function.name"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"best_of": 2}, "best_of"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"messages": [USER | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_wrong_field_is_named(served, change, param):
    found = error(served, 400, CHAT, GOOD | change)
    assert found["param"] == param and param in found["message"]


@pytest.mark.parametrize("prompt", ["", [], [[]], [259], [-1], [1.5], {"a": 1}, ["x"] * 257])
def test_a_wrong_prompt_is_named(served, prompt):
    assert error(served, 400, TEXT, {"prompt": prompt})["param"] == "prompt"


def test_harmless_fields_pass(served):
    extras = {
        "user": "me",
        "tools": [],
        "frequency_penalty": 0.0,
        "logprobs": False,
        "stop": None,
        "novel": {},
    }
    assert served.call(CHAT, GOOD | extras)[0] == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
    ],
    ids=range(8),
)
def test_a_malformed_body(served, body, message):
    assert message in error(served, 400, TEXT, body)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_gives_both_numbers(served, stream):
    found = error(served, 400, TEXT, {"prompt": "x" * 5000, "stream": stream})
    assert (
        found["code"] == "context_length_exceeded"
        and "4096" in found["message"]
        and "5000" in found["message"]
    )


def test_a_prompt_of_15_mib(served):
    assert error(served, 400, TEXT, {"prompt": "x " * (15 << 19)})["code"] == "context_length_exceeded"


def test_a_body_over_16_mib_is_refused_before_it_is_sent(served):
    with contextlib.closing(served.connect()) as connection:
        connection.request("POST", CHAT, b"{", {"Content-Length": str(17 << 20)})
        assert connection.getresponse().status == 413


def test_so_is_one_that_does_not_tell_its_size(served):
    error(served, 413, CHAT, iter([b" " * (1 << 20)] * 17))
    error(served, 413, CHAT, gzip.compress(b" " * (17 << 20)), headers={"Content-Encoding": "gzip"})


def test_wrong_routes_and_foreign_pages(served):
    assert "/v1" in error(served, 404, "/chat/completions", GOOD)["message"]
    assert "POST" in error(served, 405, CHAT, None)["message"]
    error(served, 403, CHAT, GOOD, headers={"Origin": "https://page.example"})
    error(served, 403, "/cluster/status", None, headers={"Host": "page.example"})
    assert served.call("/health") == (200, {"status": "ok"})


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "self"]), inner)
    ),
    max_leaves=5,
)
fields = st.sampled_from(
    sorted(
        {*ChatBody.model_fields, *CompletionBody.model_fields, *ChatBody.unsupported}
        - {"stream", "max_tokens"}
    )
)


@settings(max_examples=300)
@given(st.sampled_from([CHAT, TEXT]), st.dictionaries(fields, anything, max_size=2))
def test_no_body_is_a_server_error(served, path, change):
    assert served.call(path, json.dumps(GOOD | change))[0] in (200, 400, 404)


def test_the_openapi_document_lists_the_nodes_own_routes_too(served):
    paths = served.call("/openapi.json")[1]["paths"]
    manual = (Path(__file__).parents[3] / "docs/api.md").read_text()
    assert {"/", "/metrics", "/cluster/load"} < set(re.findall(r"`(?:GET |POST )?(/[\w/]*)`", manual)) & set(
        paths
    )
    assert set(re.findall(r"/cluster/[\w/]+", manual)) == {p for p in paths if p.startswith("/cluster/")}
    assert error(served, 400, "/cluster/load", {"model": "tiny", "contxt": 9})["param"] == "contxt"
