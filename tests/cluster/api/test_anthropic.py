"""The official client, on a real two-node cluster."""

import json

import anthropic
import pytest

from tests.support.dialects import CITIES, CITY, GREETING, USER

TOOLS = [{"name": "weather", "description": "Tells the weather", "input_schema": CITY}]


@pytest.fixture
def client(served):
    options = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=served.url, api_key="placeholder", **options) as client:
        yield client


def ask(client, **options):
    """The message, once it is shown that streaming gives the same."""
    options = {"model": "claude-local", "messages": [USER], "max_tokens": 200, **options}
    whole = client.messages.create(**options)
    with client.messages.stream(**options) as stream:
        streamed = stream.get_final_message()

    def gist(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
        return blocks, message.stop_reason, message.stop_sequence, prompt, message.usage.output_tokens

    assert gist(streamed) == gist(whole)
    return whole


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, GREETING, "end_turn", None),
        ({"max_tokens": 2}, "Hi", "max_tokens", None),
        ({"stop_sequences": ["x", "🦙"]}, "Hi ", "stop_sequence", "🦙"),
        ({"messages": [USER, {"role": "assistant", "content": "Hi"}]}, GREETING[2:], "end_turn", None),
    ],
)
def test_how_a_message_ends(client, options, text, reason, sequence):
    message = ask(client, **options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_a_tool_round_trip(client):
    asked = ask(client, tools=TOOLS)
    assert asked.stop_reason == "tool_use" and [block.input for block in asked.content] == CITIES
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "rain"} for block in asked.content]
    messages = [USER, {"role": "assistant", "content": asked.content}, {"role": "user", "content": results}]
    answer = ask(client, messages=messages, tools=TOOLS)
    assert (answer.content[0].text, answer.stop_reason) == (GREETING, "end_turn")
    counted = client.messages.count_tokens(model="claude-local", messages=messages, tools=TOOLS)
    assert counted.input_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def test_thinking(client):
    thought, said = ask(client, thinking={"type": "enabled", "budget_tokens": 1024}).content
    assert (thought.thinking, said.text) == ("Greet them.", GREETING)


def test_a_schema(client):
    config = {"format": {"type": "json_schema", "schema": CITY}}
    message = client.messages.create(model="tiny", messages=[USER], max_tokens=200, output_config=config)
    assert json.loads(message.content[0].text) in CITIES


def test_errors(client):
    long = [{"role": "user", "content": "x" * 5000}]
    counted = client.messages.count_tokens(model="", messages=long).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {counted} tokens > 4095 maximum"
    ):
        ask(client, messages=long)
    with pytest.raises(anthropic.NotFoundError, match="ringlet load") as caught:
        ask(client, model="absent")
    assert caught.value.request_id == caught.value.body["request_id"]
    assert caught.value.body["error"]["type"] == "not_found_error"


def test_models(client):
    assert [model.id for model in client.models.list()] == ["scripted", "tiny", "encoder", "claude-local"]
    assert client.models.retrieve("tiny").max_input_tokens == 512
