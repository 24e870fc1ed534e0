"""With a strict tool the model may say anything, but what is read as a call is a valid one."""

import random
from dataclasses import replace

import jsonschema
import numpy
import pytest

from cluster.entry.prompts import prepare
from cluster.protocol.request import Call, Chat, Message, Request
from cluster.text.formats import FORMATS
from tests.support.chats import (
    CLOCK,
    QUESTION,
    WEATHER,
    accepts,
    asking,
    calls_in,
    events_of,
    language_in,
    matcher_for,
    turns,
)

TOOLS = (replace(WEATHER, strict=True), CLOCK)
STRICT = asking(TOOLS)
GOOD = Call("", "weather", '{"city": "Oslo"}')
BAD = Call("", "weather", '{"town": "Oslo"}')


@pytest.fixture(params=[True, False], ids=["tokens", "spelled"])
def special(request):
    return request.param


@pytest.fixture(params=[format for format in FORMATS if not format.exact], ids=lambda format: format.name)
def language(request, special, tmp_path):
    format = request.param
    markers = [marker for marker in format.markers if "DSML" not in marker] + ["｜DSML｜"]  # noqa: RUF001
    made = language_in(tmp_path, turns(""), special, markers)
    return replace(made, style=replace(made.style, format=format, offers_tools=True, thinks=False))


def test_text_is_free_and_a_call_is_not(language):
    format = language.style.format
    opener = format.openers[0] if format.unmarked else ""
    for text in ("", "No <b>call</b>, é {1} [2]\n<tool"):
        assert accepts(language, STRICT, text)
        assert accepts(language, STRICT, text + opener + format.write([GOOD]))
        assert not accepts(language, STRICT, text + opener + format.write([BAD]))
    assert accepts(language, STRICT, format.write([GOOD]))
    assert not accepts(language, STRICT, format.write([BAD]))


def test_a_model_that_keeps_trying_a_bad_call_makes_only_valid_ones(language):
    format = language.style.format
    pieces = [format.write([BAD]), format.write([GOOD]), *format.markers, "Hi ", "\n"]
    start = matcher_for(language, STRICT)
    rng = random.Random(0)
    calls = []
    for _ in range(12):
        matcher = start.deep_copy()
        wanted = language.tokenizer.encode("".join(rng.choices(pieces, k=3)), False)
        tokens = []
        while not matcher.is_stopped() and (wanted or not matcher.is_accepting()):
            token = wanted.pop(0) if wanted else None
            allowed = numpy.flatnonzero(numpy.frombuffer(matcher.compute_logit_bias(), numpy.uint8))
            token = token if token in allowed else int(rng.choice(allowed))
            if token in language.tokenizer.turn_stop_tokens:
                break
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        calls += calls_in(events_of(language, STRICT, tokens))
    assert calls
    for name, arguments in calls:
        schema = next(tool.parameters for tool in TOOLS if tool.name == name)
        jsonschema.validate(arguments, {**schema, "additionalProperties": False})


CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "reply", "allowed"),
    [
        ("switches-think", "<think>Hm.</think>\n\nNo.", True),
        ("switches-think", f"\n<think>Hm.</think>\n\nSo: {CLOCK_CALL}\n{CLOCK_CALL}", True),
        ("switches-think", "<think>Hm.</think><tool_call>{}", False),
        ("opens-think", f"Hm.</think>{CLOCK_CALL}", True),
        ("opens-think", "Hm.</think>It ends with </think>.", True),
        ("xml", "So <function=clock>\n</function>\n</tool_call>", True),
        ("xml", "So <function=weather>\n</function>\n</tool_call>", False),
        ("granite", '<tool_call>[{"name": "clock", "arguments": {}}]', True),
        ("granite", '<tool_call>[{"name": "weather", "arguments": {}}]', False),
    ],
)
def test_reasoning_and_each_opener_lead_to_the_same_calls(speaking, special, name, reply, allowed):
    assert accepts(speaking(name, special), STRICT, reply) == allowed


@pytest.mark.parametrize(
    ("rest", "allowed"),
    [
        ("final<|message|>Anything {", True),
        ('commentary to=functions.weather json<|message|>{"city": "Oslo"}', True),
        (
            "commentary<|message|>So<|end|><|start|>assistant<|channel|>"
            "commentary to=functions.clock json<|message|>{}",
            True,
        ),
        ("commentary to=functions.weather json<|message|>{}", False),
    ],
)
def test_gpt_oss_answers_freely_or_calls(speaking, rest, allowed):
    reply = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>{rest}"
    assert accepts(speaking("harmony"), STRICT, reply) == allowed


def test_a_continued_answer_may_go_on_to_a_call(speaking):
    chat = Chat((QUESTION, Message("assistant", "Well")), tools=TOOLS, continues=True)
    assert accepts(speaking("hermes"), Request((chat,)), f", then {CLOCK_CALL}")


@pytest.mark.parametrize("request_", [asking(), asking(TOOLS, tool_choice="none")])
def test_without_a_strict_tool_on_offer_there_is_no_grammar(speaking, request_):
    assert prepare(request_, speaking("hermes"), 10**4, True)[0].grammar == ""


def test_a_tokenizer_that_takes_no_grammar_leaves_a_strict_reply_free(speaking, monkeypatch):
    def unreadable(_):
        raise ValueError("its decoder is unknown")

    language = speaking("hermes")
    monkeypatch.setattr(type(language.tokenizer), "for_grammars", property(unreadable))
    assert prepare(STRICT, language, 10**4, True)[0].grammar == ""
