"""Replies validate strictly against the official clients' types."""

import asyncio
import functools
import json

import anthropic.types
import ollama
import openai.types
import openai.types.chat
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from cluster.api import reply
from cluster.protocol.errors import Busy, ContextExceeded, RequestError, Unavailable
from cluster.protocol.events import CallArguments, CallStart, Done, Piece, Reasoning, Routing, Text
from tests.support.dialects import DONE, WEATHER, WHOLE, objects, playing

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PIECE = Piece(1, b"Hi", -0.5, (Piece(1, b"Hi", -0.5), Piece(2, b"\xc3", float("-inf"))))
BUILT_IN = [
    {"type": "local_shell"},
    {"type": "shell", "environment": {"type": "local"}},
    {"type": "apply_patch"},
]
RESPONSES_TOOLS = [
    {"type": "function", **WEATHER},
    {"type": "custom", "name": "free"},
    {
        "type": "custom",
        "name": "strict",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    },
    {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]},
    {"type": "web_search"},
    *BUILT_IN,
]


def calls(*pairs, reason="tool_calls"):
    events = []
    for index, (name, arguments) in enumerate(pairs):
        events += [CallStart(index, f"c{index}", name), CallArguments(index, arguments)]
    return [*events, Done(reason, 3, 0, 9)]


ANSWERS = [
    [Text(""), DONE],
    [Reasoning("Hmm"), Text("Hi", (PIECE,)), Text("!"), Done("stop", 3, 2, 3, 1, "END")],
    [Text("Hi"), Done("length", 3, 0, 9)],
    [
        Text("Looking."),
        *calls(("weather", '{"city": "Oslo"}'), ("free", '{"input": "a"}'), ("files__read", "{}")),
    ],
    calls(("weather", '{"city": "Os'), reason="length"),
    calls(("local_shell", '{"command": ["ls"]}'), ("shell", '{"commands": ["ls"]}'), ("shell", '{"a": 1}')),
    calls(("apply_patch", '{"type": "delete_file", "path": "a"}'), reason="length"),
    calls(("apply_patch", '{"type": "create_file", "path": "a", "diff": "+a'), reason="length"),
]
ERRORS = [Unavailable("gone"), Busy("later"), ContextExceeded("long", "messages", 9, 8), RequestError("odd")]

# Each route's types: of a whole reply, and of an event.
TYPES = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "/api/chat": (ollama.ChatResponse, ollama.ChatResponse),
    "/api/generate": (ollama.GenerateResponse, ollama.GenerateResponse),
    "/v1/completions": (openai.types.Completion, openai.types.Completion),
}
BODIES = [
    (CHAT, {}),
    (CHAT, {"logprobs": True, "top_logprobs": 2, "n": 2, "stream_options": {"include_usage": True}}),
    (CHAT, {"functions": [WEATHER]}),
    ("/v1/completions", {"logprobs": 2, "n": 2, "stream_options": {"include_usage": True}}),
    (RESPONSES, {}),
    (
        RESPONSES,
        {"tools": RESPONSES_TOOLS, "top_logprobs": 2, "max_output_tokens": -1, "instructions": "Be brief."},
    ),
    (
        RESPONSES,
        {"reasoning": {"summary": "auto", "effort": "low"}, "text": {"format": {"type": "json_object"}}},
    ),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}, "temperature": 0}),
    *(
        (RESPONSES, {"tools": RESPONSES_TOOLS, "tool_choice": choice})
        for choice in (
            "required",
            {"type": "function", "name": "weather"},
            {"type": "custom", "name": "free"},
            {"type": "apply_patch"},
            {"type": "shell"},
            {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}, {"type": "shell"}]},
        )
    ),
    (MESSAGES, {}),
    (MESSAGES, {"thinking": {"type": "adaptive"}}),
    ("/api/chat", {"logprobs": True}),
    ("/api/generate", {"logprobs": True}),
]


@pytest.fixture
async def api():
    async with playing() as client:
        yield client


@functools.cache
def adapter(kind):
    return TypeAdapter(kind)


def validated(kind, value):
    """Unlike the clients' own parsing, this converts no value and lets no required field be missing."""
    return adapter(kind).validate_json(json.dumps(value), strict=True)


def check_event(path, event):
    if path == MESSAGES and event["type"] in ("ping", "error"):  # the client reads these by hand
        return
    if path == "/v1/completions":
        # OpenAI's chunks have a null here too, though its client has only the type of the whole reply.
        for choice in event["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
    if path == RESPONSES:  # the event's own class gives a short report
        kinds = TYPES[path][1].__origin__.__args__
        (kind,) = [kind for kind in kinds if event["type"] in kind.model_fields["type"].annotation.__args__]
        validated(kind, event)
    else:
        validated(TYPES[path][1], event)


def check_error(path, body):
    if path == MESSAGES:
        validated(anthropic.types.ErrorResponse, body)
    elif path.startswith("/api/"):
        assert list(body) == ["error"] and isinstance(body["error"], str)
    else:
        assert {"message", "type", "param", "code"} <= body["error"].keys()
        validated(openai.types.ErrorObject, body["error"])


@pytest.mark.parametrize(("path", "change"), BODIES)
async def test_answers(api, path, change):
    for number, events in enumerate(ANSWERS):
        if path == "/v1/completions" and any(isinstance(event, CallStart) for event in events):
            continue
        api.player.events = events
        api.player.routing = Routing((("code", 1.0),), 0.5) if number % 2 else None
        whole = await api.post(path, json=WHOLE[path] | change)
        assert whole.status == 200, await whole.text()
        validated(TYPES[path][0], await whole.json())
        streamed = objects(await (await api.post(path, json=WHOLE[path] | change | {"stream": True})).text())
        assert streamed
        for event in streamed:
            check_event(path, event)


@pytest.mark.parametrize("path", TYPES)
async def test_errors(api, path):
    check_error(path, await (await api.post(path, json=WHOLE[path] | {"model": 1})).json())
    check_error(path, await (await api.get(path)).json())
    check_error(path, await (await api.post(path, json={}, headers={"Host": "page.example"})).json())
    for error in ERRORS:
        api.player.events = [error]
        check_error(path, await (await api.post(path, json=WHOLE[path])).json())
        api.player.events = [Text("Hi"), error]
        events = objects(await (await api.post(path, json=WHOLE[path] | {"stream": True})).text())
        if path != RESPONSES:
            check_error(path, events.pop())
        for event in events:
            check_event(path, event)


@pytest.mark.parametrize("path", [RESPONSES, "/api/chat", "/api/generate"])
async def test_keep_alives(api, monkeypatch, path):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.001)
    api.player.events = [asyncio.Event()]
    async with api.post(path, json=WHOLE[path] | {"stream": True}) as response:
        events = []
        while len(events) < 4:
            events += objects((await response.content.readline()).decode())
    for event in events:
        check_event(path, event)


async def test_listings(api):
    async def get(path, **headers):
        return await (await api.get(path, headers=headers)).json()

    async def post(path, **body):
        return await (await api.post(path, json=body)).json()

    page = await get("/v1/models")
    assert page["object"] == "list"
    for card in (*page["data"], await get("/v1/models/played")):
        assert validated(openai.types.Model, card).id == "played"
    version = {"anthropic-version": "2023-06-01"}
    page = await get("/v1/models", **version)
    assert (page["has_more"], page["first_id"], page["last_id"]) == (False, "played", "played")
    for card in (*page["data"], await get("/v1/models/played", **version)):
        assert validated(anthropic.types.ModelInfo, card).id == "played"
        assert card.keys() == anthropic.types.ModelInfo.model_fields.keys()
    check_error(MESSAGES, await get("/v1/models/absent", **version))
    check_error(CHAT, await get("/v1/models/absent"))
    assert validated(ollama.ListResponse, await get("/api/tags")).models[0].model == "played"
    assert validated(ollama.ProcessResponse, await get("/api/ps")).models == []
    assert validated(ollama.ShowResponse, await post("/api/show", model="played")).template == "a template"
    assert validated(ollama.ChatResponse, await post("/api/chat", model="played")).done
    assert validated(ollama.GenerateResponse, await post("/api/generate", model="played")).done


def test_the_routes_that_need_a_model(served):
    def post(path, **body):
        status, found = served.call(path, body)
        assert status == 200, found
        return found

    assert validated(openai.types.CreateEmbeddingResponse, post("/v1/embeddings", input=["a", "b"])).data
    assert validated(ollama.EmbedResponse, post("/api/embed", model="encoder", input="a")).embeddings
    assert validated(
        ollama.EmbeddingsResponse, post("/api/embeddings", model="encoder", prompt="a")
    ).embedding
    counted = post("/v1/messages/count_tokens", messages=WHOLE[MESSAGES]["messages"])
    assert validated(anthropic.types.MessageTokensCount, counted).input_tokens
    assert (
        validated(ollama.ProgressResponse, post("/api/pull", name="tiny", stream=False)).status == "success"
    )
    assert validated(ollama.ProcessResponse, served.call("/api/ps")[1]).models
