"""Random walks through each grammar, read back and checked by jsonschema."""

import json

import jsonschema
import pytest

from cluster.entry.prompts import prepare
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request, Tool
from cluster.text.lark import MAX_REACH
from tests.support.chats import (
    CLOCK,
    DRAW,
    POINT,
    QUESTION,
    TEMPLATES,
    WEATHER,
    accepts,
    asking,
    calls_in,
    chain,
    matcher_for,
    texts,
    walks,
)

TOOLS = (WEATHER, CLOCK, DRAW)
# Markers as special tokens, and spelled out. gpt-oss has tokens for all of its own.
LANGUAGES = [(name, True) for name in TEMPLATES] + [(name, False) for name in TEMPLATES if name != "harmony"]
EVERY_LANGUAGE = pytest.mark.parametrize(("name", "special"), LANGUAGES)


@EVERY_LANGUAGE
def test_a_required_call_is_always_a_valid_one(speaking, name, special):
    for events in walks(speaking(name, special), asking(TOOLS, tool_choice="required")):
        assert (events[-1].reason, texts(events)) == ("tool_calls", [])
        for called, arguments in calls_in(events):
            schema = next(tool.parameters for tool in TOOLS if tool.name == called)
            jsonschema.validate(arguments, {**schema, "additionalProperties": False})


@EVERY_LANGUAGE
def test_a_named_tool_is_called_once(speaking, name, special):
    for events in walks(
        speaking(name, special), asking(TOOLS, tool_choice="required", tool_name="weather"), 3
    ):
        assert [called for called, _ in calls_in(events)] == ["weather"]


@EVERY_LANGUAGE
def test_beside_tools_a_schema_gives_an_answer_or_calls(speaking, name, special):
    reasons = set()
    for events in walks(speaking(name, special), asking(schema=POINT), 24):
        reasons.add(events[-1].reason)
        if calls_in(events):
            assert not texts(events)
        else:
            jsonschema.validate(json.loads("".join(texts(events))), POINT)
    assert reasons == {"stop", "tool_calls"}


@pytest.mark.parametrize("name", ["hermes", "xml", "mistral", "mistral-args", "granite"])
def test_a_second_call_needs_parallel_calls(speaking, name):
    language = speaking(name)
    two = language.style.format.write([Call("", "clock", "{}")] * 2)
    assert accepts(language, asking(tool_choice="required"), two)
    assert not accepts(language, asking(tool_choice="required", parallel_calls=False), two)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("xml", "<tool_call>\n<function=clock>\n</function>\n</tool_call>\n"),
        ("hermes", '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\n'),
        ("llama", '{"name": "clock", "parameters": {}}'),
        ("llama", '<|python_tag|>{"name": "clock", "parameters": {}}'),
        ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}"),
        ("harmony", "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"),
    ],
)
def test_a_required_call_may_take_each_form_that_the_models_learnt(speaking, name, reply):
    assert accepts(speaking(name), asking(tool_choice="required"), reply)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("name", "thinking", "reply", "allowed"),
    [
        ("switches-think", None, "<think>\n{ Hm.\n</think>\n\n{}", True),
        ("switches-think", None, "{}", True),
        ("switches-think", False, "<think>Hm.</think>{}", False),
        ("opens-think", None, "Hm.</think>\n\n{}", True),
        ("opens-think", None, "{}", False),
        ("opens-think", None, "Hm.</think>Yes</think>{}", False),
        ("opens-think", False, "{}", True),
        ("generic", None, "<think>Hm.</think>{}", False),
        ("generic", None, '{\n    "a": [\n\t1,2 ]\n}', True),
        ("generic", None, "{" + " " * 40 + "}", False),
        ("generic", None, "{\n\n\n}", False),
    ],
)
def test_reasoning_is_free_and_white_space_is_bounded(speaking, special, name, thinking, reply, allowed):
    request = asking((), schema={"type": "object"}, thinking=thinking)
    assert accepts(speaking(name, special), request, reply) == allowed


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, 'Unimplemented keys: ["uniqueItems"]'),
        ({"not": {}, "x-guidance": {"lenient": True}}, 'Unimplemented keys: ["not"]'),
        ({"type": "strin"}, "Invalid type: strin"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum (3) is greater than maximum (1)"),
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"$ref": "#"}, "no reply can satisfy it"),
        ({"oneOf": [{"type": "object"}, {"required": ["a"]}]}, "oneOf constraints are not supported"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(speaking, schema, cause):
    with pytest.raises(InvalidRequest) as refusal:
        prepare(Request(("text",), schema=schema), speaking("generic"), 100, True)
    assert cause in str(refusal.value)
    assert "guidance" not in str(refusal.value)
    assert refusal.value.param == "response_format"


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_tool_is_not_refused_for_a_keyword_that_cannot_be_enforced(speaking, name):
    tags = {"type": "array", "uniqueItems": True, "maxItems": 1, "items": {"type": "boolean"}}
    tool = Tool("f", parameters={"properties": {"tags": tags}, "required": ["tags"]})
    (events,) = walks(speaking(name), asking((tool,), tool_choice="required"), 1)
    assert isinstance(calls_in(events)[0][1]["tags"], list)


def test_a_continued_answer_cannot_have_a_schema(speaking):
    chat = Chat((QUESTION, Message("assistant", "{")), continues=True)
    with pytest.raises(InvalidRequest, match="continues"):
        prepare(Request((chat,), schema={}), speaking("hermes"), 100, True)


@pytest.mark.parametrize("nesting", [0, 1, 50])
def test_a_chain_of_references_is_refused_before_it_overflows_the_stack(speaking, nesting):
    longest = (MAX_REACH - 2) // (nesting + 2)
    assert not matcher_for(speaking("generic"), Request(("a",), schema=chain(longest, nesting))).is_error()
    for links in (longest + 1, longest * 10):
        schema = chain(links, nesting)
        for request in (
            Request(("a",), schema=schema),
            asking((Tool("f", "", schema),), tool_choice="required"),
        ):
            with pytest.raises(InvalidRequest, match="too many different"):
                prepare(request, speaking("hermes"), 10**7, True)


def test_a_reference_counts_once_however_often_it_is_used(speaking):
    properties = {f"p{n}": {"$ref": "#/$defs/point"} for n in range(MAX_REACH)}
    schema = {"properties": properties, "required": list(properties), "$defs": {"point": POINT}}
    reply = json.dumps({name: {"x": 1} for name in properties})
    assert accepts(speaking("generic"), Request(("a",), schema=schema), reply)


@pytest.mark.parametrize(("most", "allowed"), [(3, False), (3.0, False), (4.0, True), (None, True)])
def test_an_xml_strings_length_may_be_written_as_any_number(speaking, most, allowed):
    tool = Tool("f", parameters={"properties": {"x": {"type": "string", "maxLength": most}}})
    language = speaking("xml")
    request = asking((tool,), tool_choice="required")
    short, long = (
        language.style.format.write([Call("", "f", json.dumps({"x": x}))]) for x in ("abc", "abcd")
    )
    assert (accepts(language, request, short), accepts(language, request, long)) == (True, allowed)
