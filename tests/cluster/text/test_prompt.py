"""Chats through templates, against transformers."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from cluster.entry.prompts import tokenize
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message
from cluster.text.prompt import render
from tests.support.chats import (
    CLOCK,
    HERMES_CALLS,
    QUESTION,
    TEMPLATES,
    WEATHER,
    each,
    language_in,
    language_of,
    turns,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OSLO = Call("abcdefgh1", "weather", '{"city": "Tromsø"}')
ROME = Call("abcdefgh2", "weather", '{"city": "Rome"}')
TWO_CALLS = (
    QUESTION,
    Message("assistant", calls=(OSLO, ROME)),
    Message("tool", "sun", call_id=ROME.id),
    Message("tool", "rain", call_id=OSLO.id),
)
FUNCTION = {"name": WEATHER.name, "description": WEATHER.description, "parameters": WEATHER.parameters}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER = {"role": "user", "content": "Rain?"}


def text_of(language, *messages, **chat):
    return render(Chat(messages, **chat), language.template, language.style)[0]


def theirs(folder, messages, **options):
    options.setdefault("add_generation_prompt", True)
    return list(AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, **options)["input_ids"])


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("hermes", "Hermes"),
        ("xml", "Qwen3-Coder XML"),
        ("llama", "Llama 3"),
        ("mistral", "Mistral"),
        ("mistral-args", "Mistral with [ARGS]"),
        ("harmony", "gpt-oss"),
    ],
)
def test_tools_and_their_history_are_rendered_as_transformers_does(tmp_path, caplog, name, format):
    language = language_in(tmp_path, TEMPLATES[name])
    assert (language.style.format.name, caplog.text) == (format, "")
    said = Message("assistant", reasoning="Hm.", calls=(OSLO,))
    chat = Chat((QUESTION, said, Message("tool", "rain", call_id=OSLO.id)), tools=(WEATHER,), effort="high")
    call = {
        "id": OSLO.id,
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": "Tromsø"}},
    }
    messages = [
        USER,
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_call_id": OSLO.id},
    ]
    assert list(tokenize(chat, language)) == theirs(tmp_path, messages, tools=TOOLS, reasoning_effort="high")


def test_granites_own_template_offers_the_tools_and_we_write_the_calls_that_it_leaves_out():
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*token*.json", "*config.json"]))
    language = language_of(folder, 49155)
    chat = Chat(
        (
            Message("system", "Be brief."),
            QUESTION,
            Message("assistant", calls=(OSLO,)),
            Message("tool", "rain"),
        ),
        tools=(WEATHER,),
    )
    said = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Tromsø"}}]'
    messages = [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": said},
        {"role": "tool", "content": "rain"},
    ]
    assert language.style.format.name == "Granite"
    assert list(tokenize(chat, language)) == theirs(folder, messages, tools=TOOLS)


@pytest.mark.parametrize("name", ["hermes", "generic", "harmony"])
def test_a_continued_message_ends_the_prompt_as_in_transformers(tmp_path, name):
    language = language_in(tmp_path, TEMPLATES[name])
    chat = Chat((QUESTION, Message("assistant", "Rain? Well, ")), continues=True)
    messages = [USER, {"role": "assistant", "content": "Rain? Well, "}]
    expected = theirs(tmp_path, messages, continue_final_message=True, add_generation_prompt=False)
    assert list(tokenize(chat, language)) == expected


def test_a_template_without_tools_or_a_system_role_gets_it_all_in_alternating_turns(speaking):
    rule = Message("system", "Be brief.")
    more = Message("user", "And?")
    text = text_of(speaking("generic"), rule, *TWO_CALLS, more, tools=(WEATHER,))
    first, said, results, _ = text.split("<eot>")
    assert re.fullmatch(r"(?s)<s>user: Be brief\.\n\nYou can call tools.*\n\nRain\?", first)
    assert json.dumps(FUNCTION) in first
    assert said.count('<tool_call>\n{"name": "weather", "arguments": {"city": ') == 2
    assert results == (
        "<s>user: <tool_response>\nsun\n</tool_response>\n\n<tool_response>\nrain\n</tool_response>\n\nAnd?"
    )


def test_an_unknown_format_is_a_warning_at_load_and_gets_the_generic_prompt(tmp_path, caplog):
    language = language_in(tmp_path / "odd", turns(each("CALL {{ f.name }} {{ f.arguments | tojson }}")))
    assert "odd writes tool calls in a format that Ringlet doesn't know" in caplog.text
    text = text_of(language, *TWO_CALLS, tools=(WEATHER,))
    assert "You can call tools" in text
    assert "CALL" not in text


@pytest.mark.parametrize("name", ["llama", "harmony"])
def test_calls_made_together_take_turns_where_the_template_holds_one(speaking, name):
    text = text_of(speaking(name), *TWO_CALLS)
    assert re.findall("Tromsø|Rome|rain|sun", text) == ["Tromsø", "rain", "Rome", "sun"]


def test_gpt_oss_keeps_both_the_text_and_the_reasoning_before_a_call(speaking):
    said = Message("assistant", "Wait.", reasoning="Hm.", calls=(OSLO,))
    assert "(Hm.\n\nWait.)" in text_of(speaking("harmony"), QUESTION, said)


@pytest.mark.parametrize("ids", [("call_0123456789abcdef", "toolu_1"), ("", "")])
def test_mistral_gets_nine_character_ids_that_still_pair_up(tmp_path, ids):
    shown = "{% for m in messages %}{{ m.tool_calls | map(attribute='id') | join(' ') }} {{ m.tool_call_id }}"
    language = language_in(tmp_path, TEMPLATES["mistral"] + shown + "{% endfor %}")
    said = Message("assistant", calls=(Call(ids[0], "weather", "{}"), Call(ids[1], "clock", "")))
    results = Message("tool", "noon", "clock", call_id=ids[1]), Message("tool", "rain", call_id=ids[0])
    first, second, *answered = text_of(language, QUESTION, said, *results).rpartition(">")[2].split()
    assert answered == [second, first]
    assert first != second
    assert first.isalnum()


def test_a_template_that_wants_the_assistant_between_a_result_and_the_user_gets_an_empty_turn(tmp_path):
    check = "{% if m.role == 'user' and loop.index0 and loop.previtem.role == 'tool' %}{{ 1 / 0 }}{% endif %}"
    text = text_of(language_in(tmp_path, turns(HERMES_CALLS, check)), *TWO_CALLS, QUESTION)
    assert text.endswith("rain<eot><s>assistant: <eot><s>user: Rain?<eot><s>assistant>")


def test_system_messages_that_a_template_would_drop_are_kept(tmp_path):
    source = "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
    language = language_in(tmp_path, source + "[{{ m.role }} {{ m.content }}]{% endif %}{% endfor %}")
    one, two, late = (Message("system", text) for text in ("One.", "Two.", "Late."))
    assert text_of(language, one, two, QUESTION, late) == "[system One.\n\nTwo.][user Rain?\n\nLate.]"


@pytest.mark.parametrize("arguments", ["{{ '' + f.arguments }}", "{{ f.arguments }}"])
def test_a_template_that_wants_arguments_as_a_string_gets_one(tmp_path, arguments):
    language = language_in(tmp_path, turns(each(f'<tool_call>{{"arguments": {arguments}}}')))
    assert '{"arguments": {"city": "Rome"}}' in text_of(language, *TWO_CALLS)


@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', "[1]", '{"a": "\\ud800"}', pytest.param("[" * 100_000, id="deep")]
)
def test_a_malformed_call_in_the_history_is_kept_and_ends_nothing(speaking, arguments):
    said = Message("assistant", calls=(Call("a", "weather", arguments),))
    assert f"<parameter=arguments>{arguments}</parameter>" in text_of(speaking("xml"), QUESTION, said)


def test_a_template_named_tool_use_serves_requests_with_tools(tmp_path):
    language_in(tmp_path, "")
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TEMPLATES["hermes"]}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    language = language_of(tmp_path, 300)
    assert text_of(language, QUESTION) == "plain"
    assert text_of(language, QUESTION, tools=(CLOCK,)).startswith("<s>tools: ")


@pytest.mark.parametrize("chat", [{}, {"tools": (WEATHER,), "tool_choice": "none"}])
def test_earlier_calls_survive_a_default_template_that_knows_no_tools(tmp_path, chat):
    language_in(tmp_path, "")
    default = "{% for m in messages if m.role != 'tool' %}<s>{{ m.role }}: {{ m.content }}{% endfor %}"
    named = [{"name": "default", "template": default}, {"name": "tool_use", "template": TEMPLATES["hermes"]}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    text = text_of(language_of(tmp_path, 300), *TWO_CALLS, **chat)
    assert re.search(
        r"assistant: <tool_call>.*Tromsø.*Rome.*user: <tool_response>\nsun.*\nrain", text, re.DOTALL
    )


def test_tool_choice_none_offers_no_tools(speaking):
    assert "weather" not in text_of(speaking("hermes"), QUESTION, tools=(WEATHER,), tool_choice="none")


@pytest.mark.parametrize(
    ("name", "chat", "expected"),
    [
        ("switches-think", {}, "assistant>$"),
        ("switches-think", {"thinking": False}, "<think></think>$"),
        ("switches-think", {"thinking": False, "variables": {"enable_thinking": True}}, "assistant>$"),
        ("opens-think", {"thinking": False}, "<think>\n\n</think>\n\n$"),
        ("harmony", {"thinking": False}, r"\|>low "),
    ],
)
def test_thinking_is_switched_in_the_way_that_the_template_has(speaking, name, chat, expected):
    assert re.search(expected, text_of(speaking(name), QUESTION, **chat))


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(tmp_path):
    source = "{{ {'none': 0, 'high': 9}[reasoning_effort | default('none')] + 0 }}"
    assert text_of(language_in(tmp_path, source), QUESTION, effort="medium") == "9"


def test_a_users_message_is_not_continued(speaking):
    with pytest.raises(InvalidRequest, match="only a last message of the assistant's"):
        text_of(speaking("hermes"), QUESTION, continues=True)


@pytest.mark.parametrize("text", ["{{ part.text }}", "{{ part.text + '' }}"])  # one drops a string, one fails
def test_a_template_that_reads_only_parts_gets_them(tmp_path, text):
    source = f"{{% for m in messages %}}{{% for part in m.content %}}{text}{{% endfor %}}{{% endfor %}}"
    assert text_of(language_in(tmp_path, source), QUESTION) == QUESTION.content
