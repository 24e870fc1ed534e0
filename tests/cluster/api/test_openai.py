"""The official client, on a real two-node cluster."""

import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.models import greedy, reference, text_of

HELLO = [{"role": "user", "content": "hello"}]
PROMPT_TOKENS = len(b"user: hello" + b"assistant>") + 3


def chat(node, messages=HELLO, **options):
    """Text, finish reason and usage, once it is shown that streaming gives the same."""
    client = node.openai.with_options(_extra_kwargs={"_strict_response_validation": True})
    options = {"model": "scripted", "messages": messages, "temperature": 0, **options}
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    text, reason = whole.choices[0].message.content, whole.choices[0].finish_reason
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
    ]
    assert served.openai.models.retrieve("tiny").precision == "f32"


@pytest.mark.parametrize("name", ["gpt-4", "tiny:q4", "/etc", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_request_never_loads_a_model(served, name):
    with pytest.raises(openai.NotFoundError, match=r"scripted:f32, tiny:f32.*ringlet load"):
        served.complete("x", 1, model=name)


def test_the_example_runs(served):
    example = Path(__file__).parents[3] / "examples/openai_client.py"
    output = subprocess.check_output([sys.executable, example, "--url", served.url, "hello"], text=True)
    assert output.startswith("Hi 🦙龘!\n")
