"""Replies in each format, split into reasoning, text and calls."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.protocol.events import CallArguments, CallStart
from cluster.protocol.request import Call, Tool
from cluster.text.formats import FORMATS
from cluster.text.prompt import Opening, Turn
from cluster.text.reader import Reader
from cluster.text.style import Style
from tests.support.chats import CLOCK, MARKERS, WEATHER, asking, calls_in, events_of, joined

ARGS = '{"city": "Oslo"}'
OSLO = ("weather", ARGS)
TIME = ("clock", "{}")
CALL = f'{{"name": "weather", "arguments": {ARGS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
XML = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
TRICKY = r'{"city": "}</tool_call>\"\\"}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
THOUGHT = ("think", "Hm.")

REPLIES = [
    ("hermes", TAGGED, [OSLO]),
    ("hermes", f'Wait.\n{TAGGED}\n<tool_call>{{"name":"clock"}}</tool_call>\n', ["Wait.", OSLO, TIME]),
    ("hermes", f"Before {TAGGED} after", ["Before", OSLO, " after"]),
    ("hermes", f'<tool_call>{{"arguments": {ARGS}, "name": "weather"}}</tool_call>', [OSLO]),
    ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGS)}}}', [OSLO]),
    ("hermes", f"<tool_call>[{CALL}, {CALL}]</tool_call>", [OSLO, OSLO]),
    ("hermes", f'<tool_call>{{"name": "weather", "arguments": {TRICKY}}}</tool_call>', [("weather", TRICKY)]),
    ("hermes", f"<tool_call>{CALL[:-2]}</tool_call>Sorry", [("weather", ARGS[:-1]), "Sorry"]),
    ("hermes", f'<tool_call>{CALL[:-1]}, "days": 2}}', [OSLO, ', "days": 2}']),
    ("hermes", f"<think>\nHm.\n</think>\n\n{TAGGED}", [THOUGHT, OSLO]),
    ("hermes", f"<think>{TAGGED}</think>No.", [("think", TAGGED), "No."]),
    ("hermes", "<think>\n\n</think>\n\nYes. ", ["Yes. "]),
    ("opens-think", "Hm.\n</think>\n\nYes.", [THOUGHT, "Yes."]),
    ("opens-think", "<think>Hm.</think>Yes.", [THOUGHT, "Yes."]),
    ("opens-think", "Hm.", [THOUGHT]),
    ("generic", TAGGED, [OSLO]),
    (
        "xml",
        f"Wait.\n\n<tool_call>\n{XML}\n</tool_call>\n<function=clock>\n</function>",
        ["Wait.", OSLO, TIME],
    ),
    ("xml", f"{XML}\n</tool_call>", [OSLO]),
    ("xml", XML.replace("\n</parameter>", "") + "\n</tool_call>", [OSLO]),
    ("xml", "<function=weather><parameter=city></parameter>oops", [("weather", '{"city": ""}'), "oops"]),
    ("xml", "<function=weather>\n<parameter=city>\nOs", [("weather", '{"city": "Os')]),
    ("llama", f'{{"name": "weather", "parameters": {ARGS}}}', [OSLO]),
    ("llama", f'<|python_tag|>{{"type": "function", {CALL[1:]}; {CALL}', [OSLO, OSLO]),
    ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {CALL}]', [OSLO, OSLO]),
    ("mistral", f'[TOOL_CALLS][{CALL}, {{"name": "other"}}]', [OSLO, ', {"name": "other"}]']),
    (
        "mistral-args",
        f"Wait.[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]clock[ARGS]{{}}",
        ["Wait.", OSLO, TIME],
    ),
    ("mistral-args", f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGS}", [OSLO]),
    ("mistral-args", f"[TOOL_CALLS][{CALL}]", [OSLO]),
    ("granite", f"<|tool_call|>[{CALL}, {CALL}]", [OSLO, OSLO]),
    ("granite", f'<tool_call>[{{"arguments": {ARGS}, "name": "weather"}}]', [OSLO]),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes.", [THOUGHT, "Yes."]),
    ("harmony", f"{ANALYSIS}<|channel|>", [THOUGHT]),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGS}",
        [THOUGHT, OSLO],
    ),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{ARGS}", [OSLO]),
    (
        "harmony",
        "<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant to=functions.clock<|channel|>commentary<|message|>{}",
        ["Wait.", TIME],
    ),
]
NO_CALLS = [
    ("hermes", " \nA <tool_call> tag starts a call, and <think> a thought. <tool_"),
    ("hermes", '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>\n'),
    ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": "Oslo"}</tool_call>'),
    ("hermes", "<tool_call>{'name': 'weather'}</tool_call>"),
    ("hermes", '<tool_call>{"name": "weath'),
    ("hermes", CALL),
    ("xml", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
    ("llama", '{"name": "Ada", "parameters": {}}'),
    ("llama", f"For example, {CALL}"),
    ("llama", "<|python_tag|>print(1)"),
    ("mistral", "[TOOL_CALLS][]"),
    ("mistral-args", "[TOOL_CALLS]weather[ARGS]Oslo"),
    ("harmony", "No header at all."),
    ("harmony", "<|channel|>final The header never ends."),
    ("harmony", "<|channel|>analysis to=browser.open<|message|>{}"),
]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(("name", "reply", "expected"), REPLIES + [(n, text, [text]) for n, text in NO_CALLS])
def test_a_reply_is_split_into_its_parts(speaking, special, name, reply, expected):
    assert joined(events_of(speaking(name, special), asking(), reply)) == expected


@pytest.mark.parametrize(("name", "reply"), [("hermes", TAGGED), ("xml", XML)])
def test_arguments_stream_as_they_are_written(speaking, name, reply):
    events = events_of(speaking(name), asking(), reply)
    assert {*"slo"} <= {event.text for event in events if isinstance(event, CallArguments)}


def test_gpt_oss_can_quote_its_own_markers(speaking):
    language = speaking("harmony")
    quote = "A message ends with <|end|>, and <|start|> follows."
    reply = [*language.tokenizer.encode("<|channel|>final<|message|>", False), *quote.encode()]
    assert joined(events_of(language, asking(), reply)) == [quote]


def test_two_calls_have_distinct_ids_and_end_as_tool_calls(speaking):
    events = events_of(speaking("hermes"), asking(), TAGGED * 2)
    assert len({event.id for event in events if isinstance(event, CallStart)}) == 2
    assert events[-1].reason == "tool_calls"


def test_without_tools_a_call_is_text(speaking):
    for request in (asking(tools=()), asking(tool_choice="none")):
        assert joined(events_of(speaking("hermes", False), request, TAGGED)) == [TAGGED]


@pytest.mark.parametrize(("name", "reply"), [("hermes", '["<tool_call>{"]'), ("llama", CALL)])
def test_an_answer_held_to_a_schema_is_never_searched_for_calls(speaking, name, reply):
    assert joined(events_of(speaking(name), asking(schema={}), reply)) == [reply]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, '  a\n\n"b"\n', '  a\n\n"b"\n'),
        ({"type": "string"}, "<function>\n</function>", "<function>\n</function>"),
        ({"type": "integer"}, "42", 42),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": "array"}, '[1, "é"]', [1, "é"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"type": 3, "enum": "x"}, "true", True),
    ],
)
def test_an_xml_argument_takes_its_type_from_the_schema(speaking, schema, written, value):
    definitions = {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tool = Tool("f", parameters={"properties": {"x": schema}, "$defs": definitions})
    reply = f"<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    assert calls_in(events_of(speaking("xml"), asking((tool,)), reply)) == [("f", {"x": value})]


def read(format, chunks, opening=Opening.FREE):
    reader = Reader(Turn(Style(format), opening, (WEATHER, CLOCK)))
    return [event for chunk in chunks for event in reader.add(chunk)] + reader.end()


def scraps(rng, whole):
    """Replies, markers and parts of both."""
    for _ in range(rng.randint(1, 5)):
        text = rng.choice(rng.choice([whole, [*MARKERS, " ", "\n", "é", "{", '"', "\\", "</parameter>"]]))
        start, end = sorted(rng.randint(0, len(text)) for _ in range(2))
        yield rng.choice([text, text, text[:end], text[start:], text[:start] + text[end:]])


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_any_chunking_gives_the_same_events(format):
    rng = random.Random(0)
    replies = [case[1] for case in REPLIES + NO_CALLS]
    own = [reply for reply in replies if any(opener in reply for opener in format.openers)]
    own.append(
        format.write([Call("", "weather", '{"city": "O\\"", "days": [1, {"a": null}]}'), Call("", *TIME)])
    )
    for _ in range(300):
        text = "".join(scraps(rng, own * 5 + replies))
        opening = rng.choice(list(Opening))
        cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(1, 12)))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = joined(read(format, [text], opening))
        assert joined(read(format, chunks, opening)) == whole == joined(read(format, text, opening)), text
        if format.name != "gpt-oss" and opening is Opening.CONTINUING and all(type(i) is str for i in whole):
            assert "".join(whole) == text


@settings(max_examples=15)
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
@given(st.lists(st.tuples(st.text(), st.integers()), min_size=1, max_size=3))
def test_what_a_format_writes_it_reads_back(format, values):
    arguments = [{"city": city, "days": days} for city, days in values]
    text = format.write([Call("", "weather", json.dumps(value)) for value in arguments])
    assert calls_in(read(format, text)) == [("weather", value) for value in arguments]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_call_cut_anywhere_never_looks_whole_without_an_argument(format):
    whole = {"city": "Oslo", "days": 12}
    text = format.write([Call("", "weather", json.dumps(whole))])
    for end in range(len(text) + 1):
        events = read(format, text[:end])
        arguments = "".join(event.text for event in events if isinstance(event, CallArguments))
        assert not arguments.endswith("}") or json.loads(arguments) == whole, text[:end]
    assert json.loads(arguments) == whole
