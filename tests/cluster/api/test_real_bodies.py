"""Bodies as real clients send them, and bodies that contradict themselves."""

import sys

import openai
import pytest
from pydantic import ValidationError

from cluster.api.anthropic.bodies import MessagesBody
from cluster.api.body import parse
from cluster.api.encoding import dumps
from cluster.api.fields import MAX_STOP_LENGTH, MAX_TOOLS, SLICE
from cluster.api.ollama.bodies import OllamaChatBody
from cluster.api.openai.bodies import ChatBody, CompletionBody
from cluster.api.responses.bodies import ResponsesBody
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.events import CallArguments, CallStart, Done, Reasoning, Text
from cluster.protocol.request import NO_LIMIT, Call, Message, Options, Tool
from tests.support.dialects import CITY, DONE, GREETING, USER, WEATHER, WHOLE, objects, playing

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
TOOL = {"type": "function", "function": WEATHER}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b;"
LIMITS = {
    CHAT: ("max_tokens", "max_completion_tokens"),
    TEXT: ("max_tokens", "max_completion_tokens"),
    RESPONSES: ("max_output_tokens", "max_tokens"),
    MESSAGES: ("max_tokens",),
    "/api/chat": ("num_predict",),
    "/api/generate": ("num_predict",),
    "/process": ("max_new_tokens", "max_tokens"),
    "/v1/generate": ("max_new_tokens", "max_tokens"),
}
# llama-server's defaults, as its front ends send them.
NEUTRAL = {
    "adaptive_target": -1.0,
    "dry_multiplier": 0.0,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "grammar": "",
    "logit_bias": [],
    "lora": [{"id": 0, "scale": 0.0}],
    "min_keep": 0,
    "mirostat": 0,
    "n_probs": 0,
    "reasoning_format": "auto",
    "repeat_last_n": 64,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "seed": -1,
    "t_max_predict_ms": -1,
    "top_n_sigma": -1.0,
    "typ_p": 1.0,
    "xtc_probability": 0.0,
}


@pytest.fixture
async def api():
    async with playing() as client:
        yield client


def sampled(path, fields):
    """The body's fields that carry these sampling fields."""
    if path.startswith("/api/"):
        return {"options": fields}
    return {"llm_config": fields} if path == "/v1/generate" else fields


async def translated(api, path, change):
    response = await api.post(path, json=WHOLE[path] | change)
    assert response.status == 200, await response.text()
    return api.player.requests[-1]


async def chat_of(api, path, change):
    return (await translated(api, path, change)).prompts[0]


async def refusal(api, path, change):
    response = await api.post(path, json=WHOLE[path] | change)
    assert response.status == 400, await response.text()
    return await response.text()


@pytest.mark.parametrize("path", WHOLE)
async def test_fields_that_were_left_out_or_neutral_stay_unset(api, path):
    unset = Options(max_tokens=WHOLE[path].get("max_tokens"))
    assert (await translated(api, path, {})).options == unset
    request = await translated(api, path, sampled(path, NEUTRAL))
    assert (request.options, request.biases, request.add_special_tokens) == (unset, {}, None)


@pytest.mark.parametrize("path", WHOLE)
async def test_token_limits(api, path):
    async def limit(**fields):
        request = await translated(api, path, sampled(path, fields))
        return request.options.over(request.defaults).max_tokens

    for name in LIMITS[path]:
        assert await limit(**{name: -1}) == NO_LIMIT
        assert await limit(**{name: 7}) == 7
        assert await limit(**{name: 7, "n_predict": -1}) == 7
        assert await limit(**{name: -1, "n_predict": 5}) == 5
    assert await limit(n_predict=5) == 5


def test_no_limit_and_no_seed_on_a_real_node(served):
    def text(**fields):
        return served.call(TEXT, fields)[1]["choices"][0]["text"]

    assert text(prompt=">", max_tokens=-1, temperature=0) == GREETING
    endless = {"model": "tiny", "prompt": "a" * 480, "max_tokens": -1, "ignore_eos": True}
    assert served.call(TEXT, endless)[1]["usage"]["total_tokens"] == 512
    assert len({text(model="tiny", prompt="a", seed=-1, ignore_eos=True) for _ in range(3)}) == 3
    hot = {"model": "tiny", "prompt": "a", "stream": False, "options": {"temperature": 2.5, "num_predict": 2}}
    assert served.call("/api/generate", hot)[1]["done"]


def test_vllms_truncation_of_embeddings_on_a_real_node(served):
    def embedded(limit):
        return served.call("/v1/embeddings", {"input": "x" * 100, "truncate_prompt_tokens": limit})[1]

    assert [embedded(limit)["usage"]["prompt_tokens"] for limit in (-1, 64, 512)] == [64] * 3
    assert embedded(8)["usage"]["prompt_tokens"] == 8


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"max_tokens": -1}, "model_context_window_exceeded"), ({"n_predict": 2}, "max_tokens")],
)
async def test_anthropics_reason_follows_the_limit_in_force(api, change, reason):
    api.player.events = [Text("Hi"), Done("length", 3, 0, 2)]
    assert (await (await api.post(MESSAGES, json=WHOLE[MESSAGES] | change)).json())["stop_reason"] == reason


@pytest.mark.parametrize("path", WHOLE)
async def test_what_is_not_implemented_is_named_in_every_dialect(api, path):
    for name, value in {
        "dynatemp_range": 0.5,
        "top_n_sigma": 1,
        "lora": [{"id": 0, "scale": 0.5}],
        "adaptive_target": 0,
    }.items():
        assert f"{name}`: not supported" in await refusal(api, path, sampled(path, {name: value}))


@pytest.mark.parametrize("path", WHOLE)
async def test_other_servers_fields_are_honoured_in_every_dialect(api, path):
    for biases in ({"1": 2, "3": False}, [[1, 2], [3, False]]):
        assert (await translated(api, path, sampled(path, {"logit_bias": biases}))).biases == {1: 2, 3: -100}
    habits = await translated(
        api, path, sampled(path, {"min_tokens": 3, "stop_token_ids": [1], "guided_regex": "a+"})
    )
    assert (habits.min_tokens, habits.stop_tokens, habits.constraint.form.pattern) == (3, (1,), "a+")
    assert "contradicts" in await refusal(api, path, sampled(path, {"grammar": "a", "guided_regex": "a"}))
    off = sampled(path, {"repeat_penalty": 1.5, "repeat_last_n": 0})
    assert (await translated(api, path, off)).options.repetition_penalty == 1
    for added in (False, True):
        assert (await translated(api, path, {"add_special_tokens": added})).add_special_tokens is added


async def test_llama_servers_forms_of_a_chat(api):
    call = {"id": "c", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    change = {
        "messages": [{"role": "assistant", "tool_calls": [call]}],
        "response_format": {"type": "json_schema", "schema": CITY},
        "n_cmpl": 2,
        "samplers": "edkypmxt",
        "top_k": 5,
    }
    request = await translated(api, CHAT, change)
    assert (request.samples, request.schema, request.options.top_k) == (2, CITY, 5)
    assert request.prompts[0].messages[0].calls == (Call("c", "weather", '{"city": "Oslo"}'),)


@pytest.mark.parametrize("stream", [False, True])
async def test_vllms_switch_hides_reasoning(api, stream):
    api.player.events = [Reasoning("Hmm"), Reasoning("Hmm"), Text("Hi"), DONE]
    text = await (
        await api.post(CHAT, json=WHOLE[CHAT] | {"include_reasoning": False, "stream": stream})
    ).text()
    assert "Hmm" not in text and '"role":"assistant","content":"Hi"' in text


async def test_the_older_and_newer_tool_fields_mix(api):
    named = {"type": "function", "function": {"name": "weather"}}
    for change in (
        {"functions": [WEATHER], "tool_choice": named},
        {"tools": [TOOL], "function_call": {"name": "weather"}},
        {"tools": [TOOL], "functions": [WEATHER], "tool_choice": named, "function_call": {"name": "weather"}},
    ):
        assert (await chat_of(api, CHAT, change)).tool_name == "weather"


async def test_openllms_configuration_in_groups(api):
    config = {"generation_config": {"max_new_tokens": 7, "top_k": 5}, "sampling_config": {"n": 2}}
    request = await translated(api, "/v1/generate", {"llm_config": config | {"prompt_logprobs": 0}})
    assert (request.options, request.samples) == (Options(top_k=5, max_tokens=7), 2)


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        (f"{BILLING}\nBe brief.\nBe kind.", "Be brief.\nBe kind."),
        (f"{BILLING}\r\n\r\n  Be brief.", "  Be brief."),
        (
            [{"type": "text", "text": f"{BILLING}\nBe brief."}, {"type": "text", "text": "Go."}],
            "Be brief.\nGo.",
        ),
        (f"Explain this line:\n{BILLING}", f"Explain this line:\n{BILLING}"),
        (f"{BILLING}\n", None),
    ],
)
async def test_only_the_billing_line_goes(api, system, expected):
    *before, _ = (await chat_of(api, MESSAGES, {"system": system})).messages
    assert before == ([Message("system", expected)] if expected else [])


async def test_anthropics_documents_and_search_results(api):
    text = {"type": "text", "text": "It rains."}
    source = {"type": "text", "media_type": "text/plain", "data": "Snow."}
    blocks = [
        {
            "type": "document",
            "source": source,
            "title": "Oslo",
            "context": "Old",
            "citations": {"enabled": True},
        },
        {"type": "document", "source": {"type": "content", "content": [text, text]}},
        {"type": "search_result", "source": "notes/lima", "title": "Lima", "content": [text]},
    ]
    expected = (
        "<document>\nTitle: Oslo\nContext: Old\nSnow.\n</document>\n<document>\nIt rains.\nIt rains.\n</document>\n"
        "<search_result>\nTitle: Lima\nSource: notes/lima\nIt rains.\n</search_result>"
    )
    result = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
    chat = await chat_of(api, MESSAGES, {"messages": [USER | {"content": [result, *blocks]}]})
    assert chat.messages == (Message("tool", expected, call_id="c"), Message("user", expected))
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    refused = await refusal(api, MESSAGES, {"messages": [USER | {"content": [pdf]}]})
    assert "`messages[0].content[0].source.type`: 'base64'" in refused


async def test_anthropics_settings_of_turns_results_and_tools(api):
    passing = {"role": "system", "clear_at": "next_user_message"}
    failed = {"type": "tool_result", "tool_use_id": "c", "content": "no", "status": "failed"}
    messages = [
        USER,
        passing | {"content": "Old"},
        USER | {"content": [failed]},
        passing | {"content": "New"},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    tool = {
        "name": "weather",
        "description": "Tells",
        "input_schema": CITY,
        "input_examples": [{"city": "Oslo"}],
    }
    change = {"messages": messages, "tools": [tool], "output_config": {"effort": "high"}}
    chat = await chat_of(api, MESSAGES, change)
    assert [message.content for message in chat.messages] == ["hi", "Error: no", "New"]
    assert (chat.effort, chat.tools[0].description) == ("low", 'Tells\nExample input: {"city": "Oslo"}')


async def test_ollamas_client_names_a_model_in_either_field(api):
    path = "/api/show"
    missing = await api.post(path, json={"model": "", "name": "nosuch"})
    assert missing.status == 404 and "nosuch" in await missing.text()
    for body in ({"model": "", "name": "played"}, {"model": "played", "name": ""}, {"Name": "played"}):
        assert (await api.post(path, json=body)).status == 200


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"top_k": 40.0, "seed": 7.0, "num_predict": 9.5, "repeat_last_n": 64.0},
            Options(top_k=40, seed=7, max_tokens=9),
        ),
        ({"temperature": 2.5, "presence_penalty": 3}, Options(temperature=2.5, presence_penalty=3)),
        (
            {"temperature": -1, "top_p": 1.5, "min_p": -1, "top_k": -5.0},
            Options(temperature=0, top_p=1, min_p=0, top_k=0),
        ),
        (
            {"seed": -1.0, "num_predict": -2, "repeat_penalty": 20},
            Options(repetition_penalty=20, max_tokens=NO_LIMIT),
        ),
    ],
)
async def test_ollamas_numbers(api, given, expected):
    assert (await translated(api, "/api/chat", {"options": given})).options == expected


@pytest.mark.parametrize("value", ['"40"', "true", "1e999", "[1]"])
def test_ollamas_wrong_numbers_are_named(value):
    with pytest.raises(InvalidRequest):
        parse(b'{"options": {"seed": %s}}' % value.encode(), OllamaChatBody)


async def test_ollamas_keys_and_roles_in_any_case(api):
    call = {"ID": "c", "Function": {"Name": "read", "Arguments": {"Path": "A"}}}
    body = {
        "Model": "played",
        "Stream": False,
        "Messages": [{"Role": "User", "Content": "Hi"}, {"ROLE": "ASSISTANT", "Tool_Calls": [call]}],
        "Tools": [{"Type": "", "Function": {"Name": "read", "Parameters": {"properties": {"Path": {}}}}}],
        "Options": {"Temperature": 0},
    }
    assert (await (await api.post("/api/chat", json=body)).json())["message"]["content"] == "Hi"
    (request,) = api.player.requests
    (chat,) = request.prompts
    assert chat.messages == (
        Message("user", "Hi"),
        Message("assistant", calls=(Call("c", "read", '{"Path": "A"}'),)),
    )
    assert (chat.tools, request.options.temperature) == ((Tool("read", "", {"properties": {"Path": {}}}),), 0)
    for change in ({"Images": ["aGk="], "Raw": True}, {"options": {"Mirostat": 2}}):
        assert "not supported" in await refusal(api, "/api/generate", change)


@pytest.mark.parametrize(
    ("name", "arguments", "result", "shown"),
    [
        ("local_shell", '{"command": ["ls", "-l"]}', {"id": "c1", "output": "a"}, "a"),
        ("local_shell", '{"command": ["ls"], "timeout_ms": 5}', {"call_id": "c1", "output": "a"}, "a"),
        (
            "shell",
            '{"commands": ["ls"]}',
            {"call_id": "c1", "output": [{"stdout": "a", "stderr": "", "outcome": {"type": "timeout"}}]},
            '{"stdout": "a", "stderr": "", "outcome": {"type": "timeout"}}',
        ),
        (
            "apply_patch",
            '{"type": "update_file", "path": "a", "diff": "@@\\n-a\\n+b"}',
            {"call_id": "c1", "status": "failed", "output": "no such file"},
            "failed: no such file",
        ),
    ],
)
async def test_a_round_trip_of_a_tool_that_the_client_runs(api, name, arguments, result, shown):
    halves = (CallArguments(0, arguments[:5]), CallArguments(0, arguments[5:]))
    api.player.events = [CallStart(0, "c1", name), *halves, Done("tool_calls", 3, 0, 9)]
    options = {"model": "", "tools": [{"type": name}]}
    async with openai.AsyncOpenAI(
        base_url=f"{api.url}/v1", api_key="x", _strict_response_validation=True
    ) as client:
        async with client.responses.stream(input="hi", **options) as stream:
            events = [event async for event in stream]
        added, done = [event.item for event in events if event.type.startswith("response.output_item")]
        assert (added.type, done.type, done.status) == (f"{name}_call", f"{name}_call", "completed")
        assert [event.sequence_number for event in events] == list(range(len(events)))
        await client.responses.create(input=[done, {"type": f"{name}_call_output", **result}], **options)
    (chat,) = api.player.requests[-1].prompts
    assert [tool.name for tool in chat.tools] == [name]
    assert chat.messages == (
        Message("assistant", calls=(Call("c1", name, arguments),)),
        Message("tool", shown, name=name, call_id="c1"),
    )


@pytest.mark.parametrize(
    "arguments", ['{"type": "update_file", "path": "a"}', '{"type": "delete_file", "path": "a']
)
async def test_a_patch_that_is_not_whole_is_never_applied(api, arguments):
    api.player.events = [
        CallStart(0, "c1", "apply_patch"),
        CallArguments(0, arguments),
        Done("length", 3, 0, 9),
    ]
    body = {"input": "hi", "tools": [{"type": "apply_patch"}], "stream": True}
    events = objects(await (await api.post(RESPONSES, json=body)).text())
    assert [event["item"]["type"] for event in events if "item" in event] == ["function_call"] * 2
    assert [event["delta"] for event in events if "delta" in event] == [arguments]
    assert events[-1]["response"]["output"][0]["status"] == "incomplete"


async def test_a_choice_can_name_a_tool_in_a_namespace(api):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}]
    named = {"type": "function", "name": "read", "namespace": "files"}
    chat = await chat_of(api, RESPONSES, {"tools": tools, "tool_choice": named})
    assert chat.tool_name == "files__read"


@pytest.mark.parametrize(
    "host", ["host.docker.internal", "Host.Docker.Internal:7464", "host.containers.internal"]
)
async def test_a_containers_name_for_this_machine_is_admitted(api, host):
    async def status(**headers):
        return (await api.get("/v1/models", headers=headers)).status

    assert await status(Host=host) == 200
    assert await status(Host=host, Origin="https://page.example") == 403
    assert await status(Host="host.docker.internal.example") == await status(Host="other.internal") == 403


OTHER = WEATHER | {"parameters": {"type": "object"}}
FORMAT = {"type": "json_schema", "schema": CITY}
CALL = {"id": "c", "function": {"name": "weather"}}


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (CHAT, {"repetition_penalty": 1, "repeat_penalty": 1.2}, "`repeat_penalty`: contradicts"),
        (CHAT, {"n": 1, "n_cmpl": 2}, "`n_cmpl`: contradicts"),
        (CHAT, {"top_k": 5, "samplers": ["temperature"]}, "`samplers` leaves out `top_k`"),
        (CHAT, {"tools": [TOOL], "functions": [OTHER]}, "`functions` contradicts"),
        (
            CHAT,
            {"tools": [TOOL], "tool_choice": "required", "function_call": "none"},
            "`function_call` contradicts",
        ),
        (CHAT, {"tools": [TOOL, {"function": OTHER}]}, "'weather' twice"),
        (
            CHAT,
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [TOOL]}}},
            "names 'weather'",
        ),
        (CHAT, {"response_format": {"json_schema": {"schema": CITY}}}, "`response_format.type`"),
        (CHAT, {"messages": [USER | {"tool_calls": [CALL]}]}, "only the assistant"),
        (CHAT, {"add_generation_prompt": False}, "`add_generation_prompt`"),
        (
            CHAT,
            {
                "messages": [USER | {"role": "assistant"}],
                "continue_final_message": True,
                "add_generation_prompt": True,
            },
            "`add_generation_prompt`",
        ),
        (TEXT, {"max_tokens": -2}, "`max_tokens`"),
        (TEXT, {"logit_bias": [["word", 1]]}, "`logit_bias`"),
        (TEXT, {"stop": "x" * (MAX_STOP_LENGTH + 1)}, "`stop"),
        (RESPONSES, {"text": {"format": {"schema": CITY}}}, "`text.format.type`"),
        (
            RESPONSES,
            {"tools": [{"type": "function", **each} for each in (WEATHER, OTHER)]},
            "'weather' twice",
        ),
        (RESPONSES, {"tool_choice": {"type": "apply_patch"}}, "names 'apply_patch'"),
        (
            RESPONSES,
            {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "shell"}]}},
            "names 'shell'",
        ),
        (
            RESPONSES,
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "'container_auto'",
        ),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "`prompt_cache_options.prewarm`"),
        (
            MESSAGES,
            {"output_config": {"format": FORMAT}, "output_format": FORMAT | {"schema": {}}},
            "contradicts",
        ),
        ("/api/generate", {"raw": True, "system": "Be brief."}, "`system`"),
        ("/process", {"num_samples": 2, "num_return_sequences": 3}, "`num_return_sequences`: contradicts"),
        (
            "/v1/generate",
            {"llm_config": {"n": 2}, "sampling_params": {"n": 3}},
            "`sampling_params` contradicts",
        ),
    ],
)
async def test_a_contradiction_or_an_excess_is_named(api, path, change, named):
    assert named in await refusal(api, path, change)
    assert not api.player.requests


def test_too_many_tools():
    tools = [{"type": "function", "name": f"t{number}"} for number in range(MAX_TOOLS // 2 + 1)]
    spaces = [{"type": "namespace", "name": name, "tools": tools} for name in "ab"]
    with pytest.raises(InvalidRequest, match=f"the limit is {MAX_TOOLS}"):
        ResponsesBody(input="hi", tools=spaces).request()


def test_a_large_mapping_arrives_whole_or_makes_few_errors():
    tokens = range(3 * SLICE + 1)
    body = CompletionBody(prompt="a", logit_bias={str(token): 1 for token in tokens})
    assert body.request().biases == dict.fromkeys(tokens, 1)
    with pytest.raises(ValidationError) as caught:
        CompletionBody(prompt="a", logit_bias={str(token): 500 for token in tokens})
    assert caught.value.error_count() == SLICE


def test_results_do_not_multiply_a_long_name():
    call = {"id": "c", "function": {"name": "x" * 10_000}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c"}]
    assert ChatBody(messages=messages).request().prompts[0].messages[1].name == ""


def large_bodies(count):
    names = [f"t{number}" for number in range(count)]
    parts = [{"type": "text", "text": name} for name in names]
    tools = [{"function": {"name": name}} for name in names]
    calls = [{"id": name, "function": {"name": name}} for name in names]
    results = [{"role": "tool", "tool_call_id": name, "content": "a"} for name in names]
    history = [USER | {"content": parts}, {"role": "assistant", "tool_calls": calls}, *results]
    choice = {"type": "allowed_tools", "allowed_tools": {"tools": tools}}
    yield ChatBody, {"messages": history, "tools": tools, "tool_choice": choice}
    yield OllamaChatBody, {"messages": history, "tools": tools}
    yield CompletionBody, {"prompt": list(range(count)), "logit_bias": [[token, 1] for token in range(count)]}
    flat = [{"type": "function", "name": name} for name in names]
    items = [{"type": "function_call", "call_id": name, "name": name} for name in names]
    items += [{"type": "function_call_output", "call_id": name, "output": "a"} for name in names]
    yield (
        ResponsesBody,
        {"input": items, "tools": flat, "tool_choice": {"type": "allowed_tools", "tools": flat}},
    )
    found = [{"type": "tool_reference", "tool_name": name} for name in names]
    turns = [
        USER | {"content": [{"type": "tool_result", "tool_use_id": "c", "content": [each]}]} for each in found
    ]
    deferred = [{"name": name, "input_schema": {}, "defer_loading": True} for name in names]
    yield MessagesBody, {"messages": turns, "system": parts, "tools": deferred, "max_tokens": 1}


def steps_to_translate(kind, body):
    """Counts the lines of Python that run, which unlike time is the same on every machine."""
    data = dumps(body).encode()
    steps = []

    def trace(frame, event, argument):
        steps.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        parse(data, kind).request()
    finally:
        sys.settrace(before)
    return len(steps)


def test_translation_is_linear():
    for small, large in zip(large_bodies(50), large_bodies(500), strict=True):
        assert steps_to_translate(*large) <= 10 * steps_to_translate(*small), small[0]
