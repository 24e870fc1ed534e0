"""What a chat template can express, found by rendering small chats with it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cluster.protocol.errors import InvalidRequest
from cluster.text.formats import FORMATS, GENERIC
from cluster.text.formats.base import Format
from cluster.text.template import ChatTemplate

EFFORTS = ("low", "medium", "high")
FILLERS = ("", " ", "...")
MAX_BETWEEN_TURNS = 200  # characters
THINK = ("<think>", "</think>")
THINK_TAGS = (THINK, ("[THINK]", "[/THINK]"))

_USER = {"role": "user", "content": "probe_question"}
_ASSISTANT = {"role": "assistant", "content": "probe_answer"}
_SYSTEM = {"role": "system", "content": "probe_rule"}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS},
}


@dataclass(frozen=True)
class Style:
    format: Format = GENERIC
    offers_tools: bool = False  # in a format that we know. Otherwise a generic prompt does.
    unknown_tools: bool = False  # it has tools, in a format that we don't know
    writes_calls: bool = False
    writes_many_calls: bool = False  # in one message
    writes_results: bool = False
    needs_offer: bool = False  # it writes calls and results only while it is given tools
    user_after_result: bool = True  # with no turn of the assistant's between them
    object_arguments: bool = True  # rather than a string of JSON
    parts: bool = False  # it reads content only as a list of parts, as a vision model's may
    system: bool = True
    late_system: bool = True  # a system message that is not the first message
    repeated_roles: bool = True
    assistant_first: bool = True  # the assistant may speak before the user
    assistant_first_with_tools: bool = True
    without_user: bool = True  # a chat may have no message of the user's
    lone_results: bool = True  # a result may follow no call
    filler: str = ""  # the least content that it takes, for a turn that we add
    needs_tools: bool = False  # it fails unless `tools` is a list, if only an empty one
    between_turns: str = ""  # what it writes between the assistant's text and the user's
    fault: str = ""  # why it can't render a user's message
    efforts: tuple[str, ...] = EFFORTS  # those that it doesn't refuse
    think_tags: tuple[str, str] = THINK
    thinks: bool = False  # whether a grammar should leave room for reasoning


def in_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def style_of(template: ChatTemplate) -> Style:
    def render(*messages: Mapping[str, Any], **variables: Any) -> str:
        if style.needs_tools:
            variables.setdefault("tools", [])
        try:
            return template.render([*map(in_parts, messages)] if style.parts else messages, variables)
        except InvalidRequest:
            return ""

    tags = next((tags for tags in THINK_TAGS if any(tag in template.source for tag in tags)), None)
    style = Style(think_tags=tags or THINK, thinks=tags is not None)
    if not render(_USER) and render(_USER, tools=[]):
        style = replace(style, needs_tools=True)
    if "probe_question" not in render(_USER) and "probe_question" in render(in_parts(_USER)):
        style = replace(style, parts=True)
    if "probe_question" not in render(_USER) + render(_SYSTEM, _USER):
        style = replace(style, fault=_fault(template))
    if not render(_USER):  # then its refusals say nothing about what it lacks
        return style
    style = replace(
        style,
        system="probe_rule" in render(_SYSTEM, _USER),
        late_system=render(_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER).count("probe_rule") > 1,
        repeated_roles=render(_USER, _USER).count("probe_question") > 1,
        assistant_first="probe_answer" in render(_ASSISTANT, _USER),
        without_user="probe_rule" in render(_SYSTEM),
        filler=next((text for text in FILLERS if render(*_saying(text))), ""),
        between_turns=_between_turns(render(_USER, _ASSISTANT, _USER)),
        efforts=tuple(effort for effort in EFFORTS if render(_USER, reasoning_effort=effort)),
    )
    offer = render(_USER, tools=[_TOOL])
    if "probe_tool" not in offer:
        return style

    history = render(*_round_trip(1, True), tools=[_TOOL])
    # A template that wants a string fails on an object, or prints it as Python does.
    objects = "probe_value_0" in history and "'probe_value_0'" not in history
    if not objects:
        history = render(*_round_trip(1, False), tools=[_TOOL])
    found = next((format for format in FORMATS if re.search(format.sign, offer + history)), None)
    if found is None:
        return replace(style, unknown_tools=True)
    unoffered = render(*_round_trip(1, objects))
    return replace(
        style,
        format=found,
        offers_tools=True,
        writes_calls="probe_value_0" in history,
        writes_many_calls="probe_value_1" in render(*_round_trip(2, objects), tools=[_TOOL]),
        writes_results="probe_result" in history,
        needs_offer=any(
            mark in history and mark not in unoffered for mark in ("probe_value_0", "probe_result")
        ),
        user_after_result=bool(render(*_round_trip(1, objects), _USER, tools=[_TOOL])),
        assistant_first_with_tools="probe_value_0" not in history
        or "probe_value_0" in render(*_round_trip(1, objects)[1:], _USER, tools=[_TOOL]),
        lone_results=bool(render(_USER, _ASSISTANT, _round_trip(1, objects)[-1], tools=[_TOOL])),
        object_arguments=objects,
    )


def _fault(template: ChatTemplate) -> str:
    try:
        template.render([_USER], {})
    except InvalidRequest as refusal:
        return template.syntax_fault() or str(refusal)
    return "it doesn't write the user's message, so it is plain text or no Jinja chat template"


def _saying(text: str) -> list[Mapping[str, Any]]:
    return [{**_USER, "content": text}, {**_ASSISTANT, "content": text}, _USER]


def _between_turns(chat: str) -> str:
    between, found, _ = chat.partition("probe_answer")[2].partition("probe_question")
    return between[:MAX_BETWEEN_TURNS] if found else ""


def _round_trip(count: int, objects: bool) -> list[Mapping[str, Any]]:
    calls = []
    results = []
    for n in range(count):
        arguments = {"probe_key": f"probe_value_{n}"} if objects else f'{{"probe_key": "probe_value_{n}"}}'
        function = {"name": "probe_tool", "arguments": arguments}
        calls.append({"id": f"probecal{n}", "type": "function", "function": function})
        results.append(
            {"role": "tool", "content": "probe_result", "name": "probe_tool", "tool_call_id": f"probecal{n}"}
        )
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
