"""Requests as agents write them, and replies as the official clients put them together."""

import asyncio
import json

import anthropic
import ollama
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.protocol.events import CallArguments, CallStart, Done, Piece, Reasoning, Text
from cluster.protocol.request import NO_LIMIT, Call, Message, Options, Tool
from tests.support.dialects import DONE, USER, WHOLE, objects, playing

SCHEMA = {"type": "object", "properties": {"path": {"type": ["string", "null"], "default": None}}}
READ = Tool("read", "Reads a file", SCHEMA)
FUNCTION = {"name": "read", "description": "Reads a file", "parameters": SCHEMA}
HISTORY = (
    Message("system", "Be brief."),
    Message("user", "Look"),
    Message("assistant", "Looking.", reasoning="Hmm", calls=(Call("c1", "read", '{"path": "é"}'),)),
    Message("tool", "empty", name="read", call_id="c1"),
    Message("user", "And?"),
)


@pytest.fixture
async def api():
    async with playing() as client:
        yield client


async def translated(api, path, body):
    response = await api.post(path, json=body)
    assert response.status == 200, await response.text()
    return api.player.requests[-1]


def parts(kind, text, **fields):
    return [{"type": kind, "text": text, **fields}]


async def test_a_chat_as_front_ends_send_it(api):
    call = {
        "id": "c1",
        "type": "function",
        "index": 0,
        "function": {"name": "read", "arguments": '{"path": "é"}'},
    }
    said = {"content": "Looking.", "reasoning": "Hmm", "tool_calls": [call], "refusal": None, "audio": None}
    body = {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": parts("text", "Look", cache_control={"type": "ephemeral"})},
            {"role": "assistant", **said},
            {"role": "tool", "tool_call_id": "c1", "content": parts("text", "empty")},
            {"role": "user", "content": "And?", "name": None},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"strict": False}}],
        "reasoning_effort": "xhigh",
        "store": False,
        "user": "me",
        "metadata": {"a": "b"},
        "repeat_penalty": 1.25,
        "top_k": -1,
    }
    request = await translated(api, "/v1/chat/completions", body)
    (chat,) = request.prompts
    assert (chat.messages, chat.tools, chat.thinking, chat.effort) == (HISTORY, (READ,), True, "high")
    assert request.options == Options(top_k=0, repetition_penalty=1.25), "an adapter fills in the rest"


async def test_messages_as_claude_code_sends_them(api):
    cached = {"cache_control": {"type": "ephemeral"}}
    said = [
        {"type": "thinking", "thinking": "Hmm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        *parts("text", "Looking.", citations=None),
        {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "é"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": parts("text", "empty"), **cached}
    body = {
        "system": parts("text", "x-anthropic-billing-header: cch=1a2b;")
        + parts("text", "Be brief.", **cached),
        "messages": [
            {"role": "user", "content": "Look"},
            {"role": "assistant", "content": said},
            {"role": "user", "content": [result, *parts("text", "And?")]},
        ],
        "tools": [{"name": "read", "description": "Reads a file", "input_schema": SCHEMA, **cached}],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "medium"},
        "metadata": {"user_id": "me"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    (chat,) = (await translated(api, "/v1/messages?beta=true", body)).prompts
    assert (chat.messages, chat.tools, chat.thinking, chat.effort) == (HISTORY, (READ,), True, "medium")


async def test_a_deferred_tool_shows_once_a_search_has_found_it(api):
    tools = [
        {"name": name, "input_schema": SCHEMA, "defer_loading": name != "search"}
        for name in ("search", "a", "b")
    ]
    found = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "tool_reference", "tool_name": "b"}],
    }
    body = {"messages": [USER | {"content": [found]}], "tools": tools, "max_tokens": 9}
    (chat,) = (await translated(api, "/v1/messages", body)).prompts
    assert [tool.name for tool in chat.tools] == ["search", "b"] and "b can now" in chat.messages[0].content


async def test_responses_as_codex_sends_them(api):
    body = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": parts("input_text", "Look")},
            {"type": "reasoning", "summary": parts("summary_text", "Hmm"), "content": None},
            {"type": "message", "role": "assistant", "content": parts("output_text", "Looking.")},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"path": "é"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "empty"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", **FUNCTION, "strict": False}, {"type": "web_search"}],
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "prompt_cache_key": "k",
    }
    (chat,) = (await translated(api, "/v1/responses", body)).prompts
    assert (chat.messages, chat.tools, chat.parallel_calls) == (HISTORY, (READ,), False)


async def test_a_chat_as_ollamas_clients_send_it(api):
    call = {"id": "c1", "function": {"name": "read", "arguments": {"path": "é"}}}
    body = {
        "model": "played:latest",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Look", "images": []},
            {"role": "assistant", "content": "Looking.", "thinking": "Hmm", "tool_calls": [call]},
            {"role": "tool", "content": "empty", "tool_call_id": "c1"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "options": {"num_ctx": 2048, "mirostat": 0, "seed": -1, "num_predict": -1, "stop": None, "tfs_z": 1},
        "think": False,
        "format": "",
        "keep_alive": "5m",
    }
    request = await translated(api, "/api/chat", body)
    (chat,) = request.prompts
    assert (chat.messages, chat.tools, chat.thinking) == (HISTORY, (READ,), False)
    assert (request.model, request.options, request.schema) == ("played", Options(max_tokens=NO_LIMIT), None)


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("/v1/chat/completions", {"continue_final_message": True, "add_generation_prompt": False}),
        ("/v1/messages", {}),
        ("/api/chat", {}),
    ],
)
async def test_an_answer_can_be_begun_for_the_model(api, path, change):
    body = WHOLE[path] | change | {"messages": [USER, {"role": "assistant", "content": "{"}]}
    assert (await translated(api, path, body)).prompts[0].continues


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        ("/v1/completions", {"suffix": "end", "echo": True}, "`suffix`"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ("/v1/responses", {"conversation": {"id": "c"}}, "`conversation`"),
        ("/v1/responses", {"background": True}, "`background`"),
        (
            "/v1/responses",
            {"input": [{"type": "item_reference", "id": "a"}]},
            "`input[0].type`: 'item_reference'",
        ),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "'input_file'",
        ),
        ("/v1/responses", {"input": [{"role": "user"}]}, "`input[0].content`"),
        ("/v1/responses", {"tools": [{"type": "file_search"}]}, "`tools[0].type`: 'file_search'"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "'web_search'"),
        ("/v1/messages", {"max_tokens": None}, "`max_tokens`"),
        (
            "/v1/messages",
            {"messages": [USER | {"content": [{"type": "image"}]}]},
            "content[0].source`",
        ),
        (
            "/v1/messages",
            {"messages": [USER | {"content": parts("text", 1)}]},
            "`messages[0].content[0].text`",
        ),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "'web_search_20250305'"),
        ("/v1/messages", {"mcp_servers": [{}]}, "`mcp_servers`"),
        ("/api/chat", {"messages": [USER | {"images": [1]}]}, "`messages[0].images[0]`"),
        ("/api/chat", {"options": {"mirostat": 2}}, "`options.mirostat`"),
        ("/api/chat", {"format": "yaml"}, "`format`"),
        ("/api/generate", {"context": [1]}, "`context`"),
        ("/v1/generate", {"stop": list(map(str, range(32))), "llm_config": {"stop": "x"}}, "`stop`"),
        ("/process", {"num_return_sequences": 17}, "`num_return_sequences`"),
        ("/v1/generate", {"llm_config": {"use_beam_search": True}}, "`llm_config.use_beam_search`"),
    ],
)
async def test_what_would_change_the_answer_is_refused_by_name(api, path, change, named):
    response = await api.post(path, json=WHOLE[path] | change)
    assert response.status == 400 and named in await response.text() and not api.player.requests


def openai_client(api):
    return openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="x", _strict_response_validation=True)


async def test_custom_and_namespaced_tools_come_back_as_they_were_offered(api):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "d"},
    }
    files = {
        "type": "namespace",
        "name": "files",
        "description": "",
        "tools": [{"type": "function", **FUNCTION}],
    }
    api.player.events = [
        *(CallStart(0, "c1", "patch"), CallArguments(0, '{"input": "a\\'), CallArguments(0, 'nb"}')),
        *(CallStart(1, "c2", "files__read"), CallArguments(1, "{}"), Done("tool_calls", 3, 0, 9)),
    ]
    async with openai_client(api) as client:
        *_, last = [
            e async for e in await client.responses.create(input="hi", tools=[patch, files], stream=True)
        ]
        first, second = last.response.output
        assert (first.type, first.input, second.namespace, second.name) == (
            "custom_tool_call",
            "a\nb",
            "files",
            "read",
        )
        await client.responses.create(input=[first, second], tools=[patch, files])
    (chat,) = api.player.requests[-1].prompts
    assert [tool.name for tool in chat.tools] == ["patch", "files__read"]
    assert chat.messages[0].calls == (
        Call("c1", "patch", '{"input": "a\\nb"}'),
        Call("c2", "files__read", "{}"),
    )


async def test_the_older_functions_get_the_older_reply(api):
    api.player.events = [CallStart(0, "c1", "read"), CallArguments(0, "{}"), Done("tool_calls", 3, 0, 9)]
    async with openai_client(api) as client:
        reply = await client.chat.completions.create(
            model="", messages=[USER], functions=[FUNCTION], function_call={"name": "read"}
        )
    assert (reply.choices[0].message.function_call.name, reply.choices[0].finish_reason) == (
        "read",
        "function_call",
    )
    assert api.player.requests[0].prompts[0].tool_name == "read"


async def test_a_call_that_is_cut_short_never_looks_whole(api):
    api.player.events = [CallStart(0, "c1", "read"), CallArguments(0, '{"a": 1, "b'), Done("length", 3, 0, 9)]
    paths = ("/v1/messages", "/v1/responses", "/api/chat")
    message, response, line = [await (await api.post(path, json=WHOLE[path])).json() for path in paths]
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {"a": 1})
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert line["message"] == {"role": "assistant", "content": 'read({"a": 1, "b'}


async def test_anthropics_thinking_shows_only_when_asked_for(api):
    api.player.events = [Reasoning("Hmm"), Text("Hi"), DONE]
    for stream in (False, True):
        text = await (await api.post("/v1/messages", json=WHOLE["/v1/messages"] | {"stream": stream})).text()
        assert "Hi" in text and "thinking" not in text


async def test_logprobs_stay_json_and_parts_of_characters_stay_apart(api):
    halves = Piece(1, b"\xc3", -1.0), Piece(2, b"\xc4", float("-inf"))
    pieces = Piece(1, b"\xc3", -1.0, halves), Piece(3, b"\xa9", -0.5), Piece(4, b"!", -0.25)
    api.player.events = [Text("é!", pieces), DONE]
    (reply,) = objects(await (await api.post("/v1/completions", json={"prompt": "", "logprobs": 2})).text())
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"][0] == {"bytes:\\xc3": -1.0, "bytes:\\xc4": -9999.0}
    assert logprobs["text_offset"] == [0, 0, 1]


@st.composite
def answers(draw):
    """Events, and the reasoning, text and calls that they amount to."""
    events = [Text("")]
    reasoning = ""
    text = ""
    calls = []
    for kind, words in draw(st.lists(st.tuples(st.sampled_from("rtc"), st.text(min_size=1)), max_size=5)):
        if kind == "c":
            arguments = json.dumps({"path": words})
            cut = draw(st.integers(1, 9))
            events.append(CallStart(len(calls), f"c{len(calls)}", "read"))
            events += [CallArguments(len(calls), piece) for piece in (arguments[:cut], arguments[cut:])]
            calls.append({"path": words})
        else:
            events.append(Text(words) if kind == "t" else Reasoning(words))
            reasoning = reasoning + words * (kind == "r")
            text = text + words * (kind == "t")
    return [*events, Done("tool_calls" if calls else "stop", 3, 0, 9)], (reasoning, text, calls)


async def gather_chat(api):
    async with openai_client(api) as client:
        async with client.chat.completions.stream(model="", messages=[USER]) as stream:
            streamed = await stream.get_final_completion()
        for reply in (streamed, await client.chat.completions.create(model="", messages=[USER])):
            message = reply.choices[0].message
            calls = [json.loads(call.function.arguments) for call in message.tool_calls or []]
            yield getattr(message, "reasoning_content", ""), message.content or "", calls


async def gather_responses(api):
    async with openai_client(api) as client:
        for summary in (None, "auto"):
            async with client.responses.stream(
                model="", input="hi", reasoning={"summary": summary}
            ) as stream:
                events = [event async for event in stream]
            assert [event.sequence_number for event in events] == list(range(len(events)))
            output = events[-1].response.output
            assert [e.item.id for e in events if e.type == "response.output_item.done"] == [
                i.id for i in output
            ]
            thoughts = [(item.content or item.summary)[0].text for item in output if item.type == "reasoning"]
            calls = [json.loads(item.arguments) for item in output if item.type == "function_call"]
            yield "".join(thoughts), events[-1].response.output_text, calls
            deltas = [event for event in events if event.type.endswith(".delta")]
            yield (
                *("".join(e.delta for e in deltas if k in e.type) for k in ("reasoning", "output_text")),
                calls,
            )


async def gather_messages(api):
    options = {"model": "", "messages": [USER], "max_tokens": 99, "thinking": {"type": "adaptive"}}
    async with anthropic.AsyncAnthropic(
        base_url=api.url, api_key="x", _strict_response_validation=True
    ) as client:
        async with client.messages.stream(**options) as stream:
            streamed = await stream.get_final_message()
        for reply in (streamed, await client.messages.create(**options)):
            texts = (
                "".join(getattr(b, k) for b in reply.content if b.type == k) for k in ("thinking", "text")
            )
            yield *texts, [block.input for block in reply.content if block.type == "tool_use"]


async def gather_ollama(api):
    async with ollama.AsyncClient(api.url) as client:
        streamed = [line.message async for line in await client.chat("played", [USER], stream=True)]
        for messages in (streamed, [(await client.chat("played", [USER])).message]):
            calls = [call.function.arguments for message in messages for call in message.tool_calls or []]
            yield "".join(m.thinking or "" for m in messages), "".join(m.content for m in messages), calls


@pytest.mark.parametrize("gather", [gather_chat, gather_responses, gather_messages, gather_ollama])
@settings(max_examples=15)
@given(answers())
def test_any_answer_reaches_the_client_whole_and_streamed(gather, answer):
    events, expected = answer

    async def run():
        async with playing() as api:
            api.player.events = events
            return [found async for found in gather(api)]

    found = asyncio.run(run())
    assert len(found) >= 2 and found == [expected] * len(found)
