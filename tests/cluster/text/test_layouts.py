"""Each family's calls and thoughts. The templates are small ones of ours, with the syntax of the real ones."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import json
from dataclasses import replace

import jsonschema
import pytest

from benchmarks.templates import check
from cluster.entry.prompts import prepare
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.events import CallArguments
from cluster.protocol.request import Call, Chat, Message, Tool
from cluster.text.formats import FORMATS
from cluster.text.formats.layout import Layout
from cluster.text.lark import MAX_REACH
from cluster.text.prompt import render
from tests.support.chats import (
    CLOCK,
    DRAW,
    HERMES_CALLS,
    OFFER,
    QUESTION,
    WEATHER,
    accepts,
    asking,
    calls_in,
    chain,
    each,
    events_of,
    joined,
    language_in,
    language_of,
    matcher_for,
    texts,
    turns,
    walks,
)

BY_NAME = {format.name: format for format in FORMATS}
LAYOUTS = [format.name for format in FORMATS if isinstance(format, Layout)] + ["Apriel"]
Q = '<|"|>'
OSLO = ("weather", {"city": "Oslo", "days": 2})
TIME = ("clock", {})
CALL = Message("assistant", calls=(Call("a", "weather", '{"city": "Oslo"}'),))
RESULT = Message("tool", "rain", call_id="a")


@pytest.fixture
def using(tmp_path):
    """Makes a language whose models write in that format."""

    def language(name, special=True):
        format = BY_NAME[name]
        markers = [marker for marker in format.markers if "DSML" not in marker] + ["｜DSML｜"]
        made = language_in(tmp_path, turns(""), special, markers)
        return replace(made, style=replace(made.style, format=format, offers_tools=True, thinks=False))

    return language


def dsml(section):
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="clock">\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


ARGS = json.dumps(OSLO[1])
TWO_CALLS = {
    "Gemma 4": f"<|tool_call>call:weather{{city:{Q}Oslo{Q},days:2}}<tool_call|><|tool_call>call:clock{{}}<tool_call|>",
    "GLM-4.5": (
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>"
    ),
    "GLM-4.7": (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>"
    ),
    "DeepSeek V3": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGS}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "DeepSeek V3.1": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "DeepSeek V3.2": dsml("function_calls"),
    "DeepSeek V4": dsml("tool_calls"),
    "Kimi K2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:11<|tool_call_argument_begin|>"
        f"{ARGS}<|tool_call_end|><|tool_call_begin|>functions.clock:12<|tool_call_argument_begin|>{{}}"
        "<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "MiniMax M2": (
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>'
    ),
    "LFM2": '<|tool_call_start|>[weather(city="Oslo", days=2), clock()]<|tool_call_end|>',
}


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TWO_CALLS)
def test_a_familys_calls_are_read_streamed_and_allowed(using, name, special):
    language = using(name, special)
    reply = TWO_CALLS[name]
    events = events_of(language, asking(), f"Wait.\n{reply}")
    assert (texts(events), calls_in(events)) == (["Wait."], [OSLO, TIME])
    assert name == "LFM2" or {*"slo"} <= {event.text for event in events if isinstance(event, CallArguments)}
    assert accepts(language, asking(tool_choice="required"), reply)
    assert not accepts(language, asking(tool_choice="required", parallel_calls=False), reply)
    assert not accepts(language, asking(tool_choice="required"), reply.replace("Oslo", "O" * 13))
    other = reply.replace("weather", "other").replace("clock", "clocks")
    assert joined(events_of(language, asking(), other)) == [other]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_required_call_is_always_a_valid_one(using, name, special):
    tools = (WEATHER, CLOCK, DRAW)
    for events in walks(using(name, special), asking(tools, tool_choice="required"), 4):
        assert (events[-1].reason, texts(events)) == ("tool_calls", [])
        for called, arguments in calls_in(events):
            schema = next(tool.parameters for tool in tools if tool.name == called)
            jsonschema.validate(arguments, {**schema, "additionalProperties": False})


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}


@pytest.mark.parametrize("name", ["Gemma 4", "LFM2", "GLM-4.7", "DeepSeek V4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, 'a "b",\n{c}: \\ <d>\n', None),
        ({"type": "string", "minLength": 2}, "ab", "a"),
        ({"type": "integer", "minimum": 1}, 12, 1.5),
        ({"type": ["number", "null"]}, None, [1]),
        ({"type": "boolean"}, False, 0),
        ({"enum": ["a", 1]}, 1, "b"),
        ({"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2}, ["", "]"], []),
        ({"type": "array", "maxItems": 1}, [{"a": [None, -1.5e-07]}], [1, 2]),
        ({"type": "object"}, {"a": {"b": True}, "c": "d"}, 1),
        ({"$ref": "#/$defs/tree"}, {"kids": [{}, {"kids": []}]}, {"kids": [1]}),
    ],
)
def test_a_value_is_held_to_its_schema_and_read_back_as_it_was(using, name, schema, good, bad):
    language = using(name)
    parameters = {"properties": {"x": schema}, "required": ["x"], "$defs": {"tree": TREE}}
    request = asking((Tool("f", "", parameters),), tool_choice="required")
    right, wrong = (language.style.format.write([Call("", "f", json.dumps({"x": x}))]) for x in (good, bad))
    assert accepts(language, request, right)
    assert calls_in(events_of(language, request, right)) == [("f", {"x": good})]
    assert bad is None or not accepts(language, request, wrong)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Gemma 4", f"{{ a : None, {Q}b c{Q}:[1,],d:bare word}}", {"a": None, "b c": [1], "d": "bare word"}),
        ("Gemma 4", '{"a": "b\\"}"}', {"a": 'b"}'}),
        ("LFM2", "(a='it\\'s', b=(1, 2), c={'d': true})", {"a": "it's", "b": [1, 2], "c": {"d": True}}),
    ],
)
def test_literals_are_read_as_models_stray(using, name, arguments, expected):
    reply = {"Gemma 4": "<|tool_call>call:clock$<tool_call|>", "LFM2": "<|tool_call_start|>[clock$]"}[name]
    assert calls_in(events_of(using(name), asking(), reply.replace("$", arguments))) == [("clock", expected)]


@pytest.mark.parametrize("nesting", [1, 50])
def test_a_chain_of_references_in_gemmas_grammar_is_refused_before_it_overflows_the_stack(using, nesting):
    language = using("Gemma 4")
    longest = (MAX_REACH - 2) // (nesting + 2)
    fits, too_long = (
        asking((Tool("f", "", chain(n, nesting)),), tool_choice="required") for n in (longest, 999)
    )
    assert accepts(language, fits, "<|tool_call>call:f{x:[]}<tool_call|>")
    with pytest.raises(InvalidRequest, match="too many different"):
        prepare(too_long, language, 10**7, True)


def text_of(language, *messages, **chat):
    return render(Chat(messages, **chat), language.template, language.style)[0]


def thinking(template, opener, closer):
    return template.replace("<think>", opener).replace("</think>", closer)


def glm(space):
    argument = f"<arg_key>{{{{ k }}}}</arg_key>{space}<arg_value>{{{{ v }}}}</arg_value>{space}"
    arguments = f"{{% for k, v in f.arguments | items %}}{argument}{{% endfor %}}"
    return turns(each(f"<tool_call>{{{{ f.name }}}}{space}{arguments}</tool_call>"))


GEMMA_CALLS = each(
    "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | dictsort %}{{ k }}:"
    f"{{% if v is string %}}{Q}{{{{ v }}}}{Q}{{% else %}}{{{{ v | tojson }}}}{{% endif %}}"
    "{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>"
)
KIMI = turns(
    "<|tool_calls_section_begin|>"
    + each(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    )
    + "<|tool_calls_section_end|>",
    before="{{ m.tool_call_id }}",
)
DEEPSEEK = turns(
    "<｜tool▁calls▁begin｜>"
    + each("<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}<｜tool▁call▁end｜>")
    + "<｜tool▁calls▁end｜>"
).removeprefix(OFFER)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (thinking(turns(GEMMA_CALLS), "<|channel>thought\n", "<channel|>"), "Gemma 4"),
        (glm("\n"), "GLM-4.5"),
        (glm(""), "GLM-4.7"),
        (glm(" \n"), "GLM-4.5"),
        (KIMI, "Kimi K2"),
        (DEEPSEEK, "DeepSeek V3.1"),
        (thinking(turns(HERMES_CALLS), "<new:thought>", "</new:thought>"), "Hermes"),
    ],
    ids=lambda value: value[:12],
)
def test_what_a_template_writes_is_read_back(template, name):
    result = check(template.replace("<s>assistant>", "<s>assistant: "))
    assert (result.chat, result.tools, result.thought, result.warned) == ("ok", name, "ok", False)


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        (thinking(turns(HERMES_CALLS), "(", ")"), "marks its reasoning"),
        (thinking(turns(HERMES_CALLS), "<turn>", "</turn>"), "marks its reasoning"),
        ("{% if enable_thinking %}Ponder.{% endif %}{{ messages[0].content }}", "marks its reasoning"),
        ("{{ functions + messages[0].content }}", "fails on a plain chat"),
        ("{{ messages[0].content }}{{ 1 / (messages | length == 1) }}", "refuses the assistant's messages"),
        ("{{ messages[0].content }}{{ tools[0].nothing.at_all if tools }}", "writes tool calls in a format"),
    ],
    ids=range(6),
)
def test_a_template_that_we_cannot_follow_warns_at_load(tmp_path, caplog, template, warning):
    language_in(tmp_path, template)
    assert warning in caplog.text
    assert not check(template).passed


def test_kimis_ids_name_the_tool_and_count_through_the_chat(tmp_path):
    text = text_of(language_in(tmp_path, KIMI), QUESTION, CALL, RESULT, CALL, RESULT)
    assert [text.count(f"functions.weather:{n}") for n in range(3)] == [2, 2, 0]


def test_a_template_that_offers_no_tools_is_told_of_them_in_its_own_format(tmp_path):
    text = text_of(language_in(tmp_path, DEEPSEEK), QUESTION, CALL, RESULT, tools=(WEATHER,))
    assert json.dumps(WEATHER.parameters) in text
    assert "<tool_call>" not in text
    assert text.count("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>") == 2  # the example, and the earlier call
    assert "<s>tool: rain" in text


def test_text_beside_a_call_is_reasoning_where_the_template_would_write_it_after_the_result(tmp_path):
    late = "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    template = (
        turns(HERMES_CALLS).replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}") + late
    )
    text = text_of(language_in(tmp_path, template), QUESTION, replace(CALL, content="Wait."), RESULT)
    assert "<think>Wait.</think><tool_call>" in text
    assert text.endswith("assistant>")


def test_a_call_beside_text_is_kept_where_the_template_would_drop_it(tmp_path):
    language = language_in(tmp_path, turns(f"{{% if not m.content %}}{HERMES_CALLS}{{% endif %}}"))
    assert 'Wait.\n\n<tool_call>\n{"name"' in text_of(
        language, QUESTION, replace(CALL, content="Wait."), RESULT
    )


def test_mistral_gets_earlier_reasoning_as_a_part(tmp_path):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}{% endfor %}"
    )
    said = Message("assistant", "Yes.", reasoning="Hm.")
    assert text_of(language_in(tmp_path, template), QUESTION, said) == "Rain?[THINK]Hm.[/THINK]Yes."


@pytest.mark.parametrize("special", [True, False])
def test_gemmas_thought_is_set_apart_and_may_precede_a_schema(tmp_path, special):
    template = thinking(turns(GEMMA_CALLS), "<|channel>thought\n", "<channel|>")
    language = language_in(tmp_path, template, special, ["<|channel>", "<channel|>"])
    reply = "<|channel>thought\nHm.\n<channel|>{}"
    assert joined(events_of(language, asking(()), reply)) == [("think", "Hm."), "{}"]
    assert accepts(language, asking((), schema={"type": "object"}), reply)


@pytest.mark.parametrize("special", [True, False])
def test_the_tags_around_an_answer_are_dropped_and_end_no_turn(tmp_path, special):
    tags = ["<|START_RESPONSE|>", "<|END_RESPONSE|>"]
    wrapped = "{{ m.content }}".join(tags)
    language = language_in(tmp_path, turns("").replace("{{ m.content }}", wrapped), special, tags)
    assert joined(events_of(language, asking(()), "Yes.".join(tags))) == ["Yes."]
    assert language.tokenizer.end_of_turn == language.tokenizer.added_tokens["<eot>"]


def tagged(argument):
    return f"{{% for k, v in f.arguments | items %}}{argument}{{% endfor %}}"


JSON = "{{ f.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"


@pytest.mark.parametrize(
    "calls",
    [
        each(f"<do>{{{{ f.name }}}}<with>{JSON}</do>"),
        "<|calls|>["
        + each(f'{{"{{{{ f.name }}}}": {JSON}}}{{{{ "" if loop.last else ", " }}}}')
        + "]<|done|>",
        "<calls>\n" + each(f'{{"name": "{{{{ f.name }}}}", "arguments": {JSON}}}\n') + "</calls>",
        each("<do>\n<tool={{ f.name }}>\n" + tagged(f"<arg={{{{ k }}}}>{BARE}</arg>\n") + "</tool>\n</do>\n"),
        "<acts>"
        + each('<act of="{{ f.name }}">' + tagged(f'<in key="{{{{ k }}}}">{BARE}</in>') + "</act>")
        + "</acts>",
        each("<do>{{ f.name }}" + tagged(f"<k>{{{{ k }}}}</k><v>{BARE}</v>") + "</do>"),
    ],
    ids=range(6),
)
def test_a_format_that_nobody_described_is_learned_from_the_template(tmp_path, calls):
    template = turns(calls).replace("<s>assistant>", "<s>assistant: ")
    result = check(template)
    assert (result.tools, result.passed) == ("learned", True)
    language = language_in(tmp_path, template)
    said = Message("assistant", calls=(Call("a", "weather", ARGS), Call("b", "clock", "{}")))
    written = text_of(language, QUESTION, said).split("<s>assistant: ")[1].removesuffix("<eot>").strip()
    assert accepts(language, asking(tool_choice="required"), written)
    for events in walks(language, asking(tool_choice="required", tool_name="weather"), 2):
        ((_, arguments),) = calls_in(events)
        jsonschema.validate(arguments, WEATHER.parameters)


@pytest.mark.parametrize(
    "calls",
    [
        each(f"<do>{{{{ c.id }}}} {{{{ f.name }}}} {JSON}</do>"),
        each(f"<eot><do>{{{{ f.name }}}} {JSON}</do>"),
        each("<do>{{ f.name }}" + tagged("<k>{{ k }}</k><v>{{ v | tojson }}</v>") + "</do>"),
    ],
    ids=["ids", "behind the end of turn", "quoted strings"],
)
def test_a_format_that_would_be_misread_is_not_learned(tmp_path, calls):
    assert language_in(tmp_path, turns(calls)).style.unknown_tools


def test_the_tag_that_closes_the_calls_may_be_a_stop_token(tmp_path):
    template = turns("<|calls|>" + each(f"<do>{{{{ f.name }}}} {JSON}</do>") + "<|done|>")
    done = language_in(tmp_path, template, markers=["<|done|>"]).tokenizer.added_tokens["<|done|>"]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": done}))
    language = language_of(tmp_path)
    matcher = matcher_for(language, asking(tool_choice="required"))
    assert matcher.consume_tokens(list(b"<|calls|><do>clock {}</do>"))
    assert matcher.is_accepting()
    assert matcher.compute_logit_bias()[done]
