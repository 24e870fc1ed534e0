"""The official client, on a real two-node cluster."""

import json

import openai
import pytest
import torch
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from tests.support.dialects import CITIES, CITY, GREETING, WEATHER
from tests.support.models import END_OF_TURN, greedy, reference, text_of
from tests.support.sentences import reference_vectors

HELLO = [{"role": "user", "content": "hello"}]
PROMPT_TOKENS = len(b"user: hello" + b"assistant>") + 3
TOOLS = [{"type": "function", "function": WEATHER}]


def strict(node):
    return node.openai.with_options(_extra_kwargs={"_strict_response_validation": True})


def chat(node, messages=HELLO, **options):
    """Text, finish reason and usage, once it is shown that streaming gives the same."""
    client = strict(node)
    options = {"model": "scripted", "messages": messages, "temperature": 0, **options}
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    text = whole.choices[0].message.content
    reason = whole.choices[0].finish_reason
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert chunks[0].choices[0].delta.role == "assistant" and last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    return text, reason, whole.usage.prompt_tokens, whole.usage.completion_tokens


def test_a_chat_stops_at_the_end_of_turn_that_only_generation_config_names(served):
    assert chat(served) == ("Hi 🦙龘!", "stop", PROMPT_TOKENS, 12)


def test_split_characters_arrive_whole(served):
    chunks = served.openai.chat.completions.create(model="", messages=HELLO, stream=True, temperature=0)
    assert [chunk.choices[0].delta.content for chunk in chunks] == [*"Hi 🦙龘!", None]


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_limit_may_fall_inside_a_character(served, field):
    assert chat(served, **{field: 5}) == ("Hi \ufffd", "length", PROMPT_TOKENS, 5)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"), [("i 🦙", "H", 7), (["nope", "H"], "", 1), (["龘?", ""], "Hi 🦙龘!", 12)]
)
def test_stop_strings(served, stop, text, tokens):
    assert chat(served, stop=stop) == (text, "stop", PROMPT_TOKENS, tokens)


def test_text_parts_are_the_same_as_a_string(served):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    assert chat(served, parts, model="tiny", max_tokens=20) == chat(served, model="tiny", max_tokens=20)


def test_completions_are_transformers(served, tiny):
    model = reference(tiny)
    prompts = ["Once upon a time", "x"]
    expected = [text_of(greedy(model, list(prompt.encode()), 30)) for prompt in prompts]
    whole = served.complete(prompts, 30, model="tiny:f32")
    assert [choice.text for choice in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.model) == (17, 60, "tiny")
    chunks = served.complete(list(b"x"), 30, model="tiny", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[1]


def test_a_completion_has_16_tokens_unless_told(served):
    create = served.openai.completions.create
    assert create(model="", prompt="1", temperature=0).choices[0].text == "2345123451234512"
    assert create(model="", prompt="1", max_tokens=0).choices[0].finish_reason == "length"


def test_seeds_and_filters(served):
    def texts(**options):
        reply = served.openai.completions.create(model="tiny", prompt="Once", max_tokens=20, **options)
        return [choice.text for choice in reply.choices]

    assert texts(seed=-5) == texts(seed=-5) != texts(seed=6)
    assert texts() != texts()
    assert texts(top_p=0.001) == texts(extra_body={"top_k": 1}) == texts(temperature=0)
    assert len(set(texts(seed=6, n=3))) == 3


def test_max_tokens_is_clamped_to_the_context(served):
    reply = served.complete([1] * 500, 10**12, model="tiny")
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_a_repeated_prefix_is_reported_and_changes_nothing(served):
    first, second = (served.complete("cached " * 10, 40, 1, "tiny", seed=1) for _ in range(2))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, 64]
    assert first.choices[0].text == second.choices[0].text


def test_models(served):
    assert [(m.id, m.max_model_len) for m in served.openai.models.list()] == [
        ("scripted", 4096),
        ("tiny", 512),
        ("encoder", 64),
        ("claude-local", 4096),
    ]
    assert served.openai.models.retrieve("tiny").precision == "f32"


@pytest.mark.parametrize("name", ["gpt-4", "tiny:q4", "/etc", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_request_never_loads_a_model(served, name):
    with pytest.raises(openai.NotFoundError, match=r"scripted:f32, tiny:f32.*ringlet load"):
        served.complete("x", 1, model=name)


def test_usage_is_streamed_only_when_asked_for(served):
    chunks = list(strict(served).chat.completions.create(model="", messages=HELLO, stream=True, n=2))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert sorted(chunk.choices[0].index for chunk in chunks if chunk.choices[0].finish_reason) == [0, 1]


def test_a_tool_round_trip(served):
    completions = strict(served).chat.completions
    options = {"model": "", "tools": TOOLS}
    with completions.stream(messages=HELLO, **options) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    assert [call.index for delta in deltas for call in delta.tool_calls or [] if call.id] == [0, 1]
    for (choice,) in (streamed.choices, completions.create(messages=HELLO, **options).choices):
        calls = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id
        assert [json.loads(call.function.arguments) for call in calls] == CITIES
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
    assert chat(served, [*HELLO, choice.message, *results], tools=TOOLS)[:2] == (GREETING, "stop")


def test_a_random_model_is_held_to_the_named_tool_and_the_schema(served):
    create = strict(served).chat.completions.create
    options = {"model": "tiny", "messages": HELLO, "seed": 1}
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(create(**options, response_format=form).choices[0].message.content) in CITIES
    short = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]
    named = {"type": "function", "function": {"name": "f"}}
    (call,) = create(**options | {"model": ""}, tools=short, tool_choice=named).choices[0].message.tool_calls
    assert call.function.name == "f" and json.loads(call.function.arguments) in CITIES


def test_reasoning_is_kept_apart(served):
    reply = strict(served).chat.completions.create(model="", messages=HELLO, reasoning_effort="low")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Greet them.", GREETING)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2


def test_a_chats_logprobs_spell_its_text(served):
    options = {"model": "", "messages": HELLO, "logprobs": True, "top_logprobs": 2}
    whole = strict(served).chat.completions.create(**options).choices[0].logprobs.content
    chunks = strict(served).chat.completions.create(**options, stream=True)
    assert [
        token for c in chunks if c.choices[0].logprobs for token in c.choices[0].logprobs.content
    ] == whole
    assert bytes(byte for token in whole for byte in token.bytes).decode() == GREETING
    assert all(len(token.top_logprobs) == 2 and token.top_logprobs[0].bytes == token.bytes for token in whole)


def test_a_prompts_logprobs_are_transformers(served, tiny):
    tokens = list(b"Once upon a time")
    logits = reference(tiny)(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    (choice,) = served.complete(tokens, 0, model="tiny", echo=True, logprobs=1).choices
    found = choice.logprobs
    assert choice.text == "".join(found.tokens) == "Once upon a time" and found.text_offset == list(range(16))
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx(logits[range(15), tokens[1:]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
        logits.amax(-1).tolist(), abs=1e-3
    )


def test_the_end_of_text_has_its_logprob(served):
    """lm-eval asks for one more token and drops the last entry, whatever it is."""
    reply = served.openai.completions.create(model="", prompt="Hi!", max_tokens=1, echo=True, logprobs=1)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("Hi!", "stop", 4)


def test_biases_and_penalties_reach_the_sampler(served):
    def text(**options):
        reply = served.openai.completions.create(
            model="tiny", prompt="a", max_tokens=8, temperature=0, **options
        )
        return reply.choices[0].text

    assert text(logit_bias={ord("z"): 100}) == "z" * 8 and text(logit_bias={END_OF_TURN - 1: 100}) == ""
    assert set(text(logit_bias={ord("y"): 95, ord("z"): 100}, frequency_penalty=2)) == {"y", "z"}


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_sentence_transformers(served, encoder, options):
    texts = ["one", "and another"]
    reply = served.openai.embeddings.create(model="encoder", input=texts, **options)
    expected = reference_vectors(encoder, texts, normalize_embeddings=True)
    torch.testing.assert_close(
        torch.tensor([item.embedding for item in reply.data]), expected, atol=1e-4, rtol=0
    )
    assert reply.usage.total_tokens == len("".join(texts)) + 4


def test_embeddings_can_be_shortened_and_their_input_is_never_cut(served):
    create = strict(served).embeddings.create
    assert len(create(model="", input="a", dimensions=8, encoding_format="float").data[0].embedding) == 8
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        create(model="encoder", input="a" * 100)


def test_responses_make_a_tool_round_trip(served):
    responses = strict(served).responses
    options = {"model": "", "tools": [{"type": "function", **WEATHER}]}
    with responses.stream(input=HELLO, **options) as stream:
        calls = stream.get_final_response().output
    assert [json.loads(call.arguments) for call in calls] == CITIES
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    reply = responses.create(input=[*HELLO, *calls, *results], **options)
    assert (reply.output_text, reply.status, reply.usage.output_tokens) == (GREETING, "completed", 12)


def test_responses_reason_score_follow_a_schema_and_run_out(served):
    create = strict(served).responses.create
    thought, _ = create(input="hi", reasoning={"effort": "low"}).output
    assert thought.content[0].text == "Greet them."
    cut = create(input="hi", max_output_tokens=2, include=["message.output_text.logprobs"])
    assert [token.token for token in cut.output[0].content[0].logprobs] == ["H", "i"]
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    form = {"type": "json_schema", "name": "city", "schema": CITY}
    assert json.loads(create(model="tiny", input="hi", text={"format": form}).output_text) in CITIES
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(input="hi", previous_response_id="resp_absent")


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(served, use_responses_api):
    model = ChatOpenAI(
        model="scripted", base_url=f"{served.url}/v1", api_key="x", use_responses_api=use_responses_api
    )
    assert "".join(chunk.text for chunk in model.stream("hello")) == GREETING
    agent = model.bind_tools(TOOLS)
    question = HumanMessage("hello")
    first, *rest = agent.stream([question])
    asked = sum(rest, first)
    assert [call["args"] for call in asked.tool_calls] == CITIES
    results = [ToolMessage("rain", tool_call_id=call["id"]) for call in asked.tool_calls]
    assert agent.invoke([question, asked, *results]).text == GREETING
    assert model.with_structured_output(CITY | {"title": "city"}).invoke("hello") in CITIES
    with pytest.raises(ContextOverflowError):
        model.invoke("x" * 5000)


def test_a_configured_origin_needs_no_token(served):
    assert served.call("/v1/models", headers={"Origin": "https://chat.example"})[0] == 200


def test_a_special_token_that_a_bias_forces_can_be_a_stop_string(served):
    reply = served.complete("hi", 9, model="tiny", logit_bias={"256": 100}, stop="<s>")
    assert (reply.choices[0].finish_reason, reply.choices[0].text, reply.usage.completion_tokens) == (
        "stop",
        "",
        1,
    )
