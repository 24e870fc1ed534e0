"""The official client, on a real two-node cluster."""

import json

import httpx
import ollama
import pytest

from tests.support.dialects import CITIES, CITY, GREETING, USER, WEATHER, objects


@pytest.fixture
def client(served):
    with ollama.Client(served.url, timeout=120) as client:
        yield client


def test_a_chat(client):
    *lines, last = client.chat("scripted:latest", [USER], stream=True)
    assert [line.message.content for line in lines if line.message.content] == list(GREETING)
    assert (last.done, last.done_reason, last.eval_count) == (True, "stop", 12) and last.eval_duration > 0
    thought = client.chat("scripted", [USER], think=True).message
    assert (thought.thinking, thought.content) == ("Greet them.", GREETING)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(client, stream):
    tools = [{"type": "function", "function": WEATHER}]
    reply = client.chat("scripted", [USER], tools=tools, stream=stream)
    (asked,) = [line.message for line in (reply if stream else [reply]) if line.message.tool_calls]
    assert [call.function.arguments for call in asked.tool_calls] == CITIES
    results = [{"role": "tool", "tool_name": "weather", "content": "rain"}] * 2
    assert client.chat("scripted", [USER, asked, *results], tools=tools).message.content == GREETING


def test_generate(client):
    assert "".join(line.response for line in client.generate("scripted", "1", stream=True)) == GREETING
    raw = client.generate(
        "scripted", "1", raw=True, options={"num_predict": 3}, logprobs=True, top_logprobs=2
    )
    assert (raw.response, raw.done_reason, raw.prompt_eval_count) == ("234", "length", 1)
    assert [(token.token, len(token.top_logprobs)) for token in raw.logprobs] == [
        ("2", 2),
        ("3", 2),
        ("4", 2),
    ]
    assert client.generate("scripted", "1", raw=True, options={"stop": ["4"]}).response == "23"
    assert json.loads(client.generate("tiny", "where?", format=CITY).response) in CITIES


def test_a_context_continues_as_the_same_chat_would(client):
    options = {"temperature": 0, "num_predict": 4}
    first = client.generate("tiny", "Grüß 🦙", system="Be brief", options=options)
    *_, second = client.generate("tiny", "More", context=first.context, options=options, stream=True)
    turns = [("system", "Be brief"), ("user", "Grüß 🦙"), ("assistant", first.response), ("user", "More")]
    chat = client.chat("tiny", [{"role": role, "content": text} for role, text in turns], options=options)
    assert second.prompt_eval_count == chat.prompt_eval_count
    assert (
        client.generate("tiny", "More", context=first.context, options=options).response
        == chat.message.content
    )
    assert client.generate("tiny", "hi", raw=True, options=options).context is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_chat_loses_its_oldest_turns_and_a_header_says_so(client, served, stream):
    def chat(messages, **fields):
        body = {"model": "tiny", "messages": messages, "options": {"temperature": 0, "num_predict": 20}}
        return httpx.post(f"{served.url}/api/chat", json=body | fields, timeout=120, trust_env=False)

    system = {"role": "system", "content": "Be brief"}
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"{n} " * (n + 3)} for n in range(31)]
    cut = chat([system, *turns], stream=stream)
    dropped = int(cut.headers["X-Ringlet-Dropped-Messages"])
    short = chat([system, *turns[dropped:]], stream=stream)
    assert dropped % 2 == 0 and "X-Ringlet-Dropped-Messages" not in short.headers
    texts = ["".join(line["message"]["content"] for line in objects(each.text)) for each in (cut, short)]
    counts = [objects(each.text)[-1]["prompt_eval_count"] for each in (cut, short)]
    assert texts[0] == texts[1] and counts[0] == counts[1] <= 512 - 20
    longer = chat([system, *turns[dropped - 2 :]], stream=False, truncate=False)
    assert longer.status_code == 400 or longer.json()["prompt_eval_count"] > 512 - 20
    assert "exceeds the context length" in chat([system, *turns], truncate=False).json()["error"]
    assert chat([*turns, {"role": "user", "content": "x" * 600}]).status_code == 400


def test_embeddings(client, served):
    vector = served.openai.embeddings.create(model="encoder", input="one").data[0].embedding
    assert client.embed("encoder", ["one", "x" * 100]).embeddings[0] == pytest.approx(vector, abs=1e-5)
    assert client.embeddings("encoder:latest", "one").embedding == pytest.approx(vector, abs=1e-5)


def test_models(client):
    assert [card.model for card in client.list().models] == ["scripted", "tiny", "encoder", "claude-local"]
    shown = client.show("tiny")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 512
    assert "add_generation_prompt" in shown.template and "tools" in shown.capabilities
    assert client.show("encoder").capabilities == ["embedding"]
    assert client.pull("tiny").status == "success"


def test_an_empty_request_loads_or_unloads(client, served):
    def running():
        return {card.model: card.context_length for card in client.ps().models}

    assert client.generate("encoder", keep_alive=0).done_reason == "unload"
    served.wait(lambda: "encoder" not in running(), "the model to go")
    assert client.chat("encoder").done_reason == "load"
    served.wait(lambda: running().get("encoder") == 64, "the model to return")


def test_errors(client):
    for call, status, words in [
        (lambda: client.chat("absent", [USER]), 404, "ringlet load"),
        (lambda: client.show("scriptd"), 404, "not found.*Did you mean scripted"),
        (lambda: client.generate("tiny", "hi", context=[1, 2]), 400, "not one that Ringlet returned"),
        (lambda: list(client.generate("tiny", "x" * 600, stream=True)), 400, "exceeds the context length"),
        (lambda: client.embed("encoder", "x" * 100, truncate=False), 400, "exceeds the context length"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words) as caught:
            call()
        assert caught.value.status_code == status
