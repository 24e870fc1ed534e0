"""Ordinary chats and tools that a template or llguidance trips on."""

import json

import pytest

from cluster.entry.prompts import prepare
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request, Tool
from cluster.text.prompt import render
from tests.support.chats import HERMES_CALLS, QUESTION, WEATHER, accepts, asking, language_in, turns

RULE = Message("system", "Be brief.")
GREETING = Message("assistant", "Hello!")
CALL = Message("assistant", calls=(Call("a", "weather", '{"city": "Oslo"}'),))
RESULT = Message("tool", "rain", call_id="a")
# As Mistral's: all but calls and results alternate, and the assistant must say something.
STRICT = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
    "{% if m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}{% endif %}{% endfor %}"
    "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('no user') }}{% endif %}"
) + turns(
    HERMES_CALLS,
    "{% if m.role == 'tool' and loop.previtem.role != 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('no call') }}{% endif %}",
)
CALLED = 'assistant: <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def turns_of(language, *messages, **chat):
    text = render(Chat(messages, **chat), language.template, language.style)[0]
    return [turn.removeprefix("<s>").strip() for turn in text.split("<eot>")[:-1]]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ((GREETING, QUESTION), ["user:", "assistant: Hello!", "user: Rain?"]),
        ((RULE, GREETING, QUESTION), ["system: Be brief.", "user:", "assistant: Hello!", "user: Rain?"]),
        ((RULE,), ["system: Be brief.", "user:"]),
        (
            (QUESTION, CALL, RESULT, QUESTION),
            ["user: Rain?", CALLED, "tool: rain", "assistant:", "user: Rain?"],
        ),
        ((QUESTION, CALL, QUESTION), ["user: Rain?", CALLED, "assistant:", "user: Rain?"]),
        ((QUESTION, Message("assistant"), QUESTION), ["user: Rain?", "assistant:", "user: Rain?"]),
        (
            (QUESTION, GREETING, RESULT),
            ["user: Rain?", "assistant: Hello!", "user: <tool_response>\nrain\n</tool_response>"],
        ),
    ],
)
def test_a_strict_template_gets_the_turns_that_it_insists_on(tmp_path, messages, expected):
    assert turns_of(language_in(tmp_path, STRICT), *messages) == expected


def test_a_greeting_gets_a_turn_before_it_only_if_the_template_needs_one(speaking):
    assert turns_of(speaking("hermes"), GREETING, QUESTION) == ["assistant: Hello!", "user: Rain?"]
    assert turns_of(speaking("generic"), GREETING, QUESTION) == ["user:", "assistant: Hello!", "user: Rain?"]


def test_a_template_that_puts_its_tools_in_the_first_message_keeps_a_greeting_the_assistants(tmp_path):
    first = (
        "{% if tools %}<s>user: {{ messages[0].content }}<eot>{% set messages = messages[1:] %}{% endif %}"
    )
    language = language_in(tmp_path, first + turns(HERMES_CALLS))
    assert "assistant: Hello!" in turns_of(language, GREETING, QUESTION, tools=(WEATHER,))


def test_a_template_that_always_lists_tools_gets_an_empty_list(tmp_path):
    language = language_in(tmp_path, "{% for tool in tools %}{% endfor %}" + turns(HERMES_CALLS))
    assert turns_of(language, QUESTION) == ["user: Rain?"]
    assert language.style.offers_tools


# It spells each parameter out, and joins what it takes for strings.
SPELLING = (
    "{% for t in tools or [] %}{{ t.function.name }}{% for k, p in t.function.parameters.properties.items() %}"
    "{{ '(' + k + ' ' + p.type + ' ' + p.description + ')' }}"
    "{% if p.enum and p.default is defined %}{{ ' = ' + p.default }}{% endif %}{% endfor %}{% endfor %}"
) + turns(HERMES_CALLS).replace("{{ tools | tojson }}", "")


@pytest.mark.parametrize(
    ("schema", "spelled"),
    [
        ({"type": "string", "description": "X.", "enum": ["a"], "default": "a"}, "(x string X.) = a"),
        (
            {"type": "integer", "description": "X.", "enum": [1, 2], "default": 1},
            '(x integer X. {"enum": [1, 2], "default": 1})',
        ),
        ({"type": ["string", "null"], "description": "X."}, '(x string X. {"type": ["string", "null"]})'),
        ({"anyOf": [{"type": "null"}, {"type": "array"}]}, '(x array {"anyOf": [{"type": "null"}, '),
        ({"type": "string", "description": None}, "(x string )"),
        (True, "(x string )"),
    ],
)
def test_a_schema_that_the_template_trips_on_is_told_in_words(tmp_path, schema, spelled):
    tool = Tool("f", parameters={"type": "object", "properties": {"x": schema}})
    assert spelled in turns_of(language_in(tmp_path, SPELLING), QUESTION, tools=(tool,))[0]


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": "^(?!_)[a-z_]+$"}, "_a"),
        ({"type": "array", "items": {"type": "string", "pattern": "(?<=a)b"}}, ["c"]),
        ({"anyOf": [{"type": "string", "pattern": r"^(a)\1\Z"}, {"type": "null"}]}, "c"),
        ({"$ref": "#/$defs/name"}, "c"),
        ({"type": "object", "patternProperties": {"^(?!_)": {}}, "additionalProperties": False}, {"a": 1}),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, {"a": 1}),
        ({"type": "object", "propertyNames": {"pattern": "(?=a)"}}, {"a": 1}),
        ({"type": "string", "format": "colour"}, "red"),
        ({"type": "string", "required": True}, "a"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1),
        ({"type": "integer", "maximum": None}, 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, 1),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1),
        ({"type": "number", "multipleOf": 1e-12}, 1),
        ({"type": "array", "items": [{"type": "integer"}]}, [1]),
        ({"type": "array", "contains": {"const": 1}, "uniqueItems": True}, [1]),
        ({"type": "float"}, 1.5),
        ({"$ref": "#/components/schemas/Missing"}, 1),
        ({"$ref": "other.json#/a"}, 1),
        ({"type": "integer", "if": {"minimum": 1}, "then": {"maximum": 3}, "not": {"const": 2}}, 1),
    ],
)
def test_a_required_call_passes_over_what_llguidance_lacks_and_enforces_the_rest(
    speaking, name, schema, value
):
    parameters = {
        "properties": {
            "x": schema,
            "code": {"type": "array", "items": {"type": "string", "pattern": "^a+$"}},
        },
        "required": ["x", "code"],
        "$defs": {"name": {"type": "string", "pattern": "(?!_).*"}},
    }
    language = speaking(name)
    request = asking((Tool("f", "", parameters),), tool_choice="required")
    for code, allowed in (("aa", True), ("b", False)):
        reply = language.style.format.write([Call("", "f", json.dumps({"x": value, "code": [code]}))])
        assert accepts(language, request, reply) == allowed


def test_an_answers_schema_is_still_enforced_whole_or_refused(speaking):
    with pytest.raises(InvalidRequest, match="look-around"):
        prepare(Request(("a",), schema={"pattern": "^(?!_)"}), speaking("hermes"), 100, True)
