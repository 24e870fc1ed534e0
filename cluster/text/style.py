"""What a chat template can express, found by rendering small chats with it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call
from cluster.text import thoughts
from cluster.text.formats import FORMATS, GENERIC, learned
from cluster.text.formats.base import Fit, Format
from cluster.text.formats.harmony import Harmony
from cluster.text.template import ChatTemplate

EFFORTS = ("low", "medium", "high")
FILLERS = ("", " ", "...")
MAX_BETWEEN_TURNS = 200  # characters
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them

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
_CALL = Call("", "probe_tool", '{"probe_key": "probe_value_0"}')
_THOUGHT: dict[str, Any] = dict.fromkeys(REASONING_FIELDS, "probe_thought")


@dataclass(frozen=True)
class Style:
    format: Format = GENERIC
    offers_tools: bool = False  # in a format that we know. Otherwise a prompt of ours does.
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
    empty_question: str = ""  # the least content that it takes of the user
    empty_answer: str = ""  # and of the assistant
    needs_tools: bool = False  # it fails unless `tools` is a list, if only an empty one
    between_turns: str = ""  # what it writes between the assistant's text and the user's
    fault: str = ""  # why it can't render a user's message
    takes_answers: bool = True  # it renders the assistant's earlier messages
    efforts: tuple[str, ...] = EFFORTS  # those that it doesn't refuse
    calls_beside_text: bool = True  # it writes the calls of a message that has text too
    text_before_results: bool = True  # and that text comes before their results
    think_tags: thoughts.Tags = thoughts.THINK
    answer_tags: thoughts.Tags = ("", "")
    thinking_parts: bool = False  # it reads reasoning only as a part of the content
    unknown_thoughts: bool = False  # it has reasoning, between tags that we don't know
    thinks: bool = False  # whether a grammar should leave room for reasoning


def in_parts(message: Mapping[str, Any], reasoning: str = "") -> dict[str, Any]:
    thought = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
    return {**message, "content": [*thought, {"type": "text", "text": message["content"] or ""}]}


class _Probe:
    """Renders small chats in the way that is known to suit the template so far. A refusal gives ""."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.style = Style()

    def learn(self, **found: Any) -> None:
        self.style = replace(self.style, **found)

    def render(self, *messages: Mapping[str, Any], **variables: Any) -> str:
        if self.style.needs_tools:
            variables.setdefault("tools", [])
        try:
            return self.template.render(
                [*map(in_parts, messages)] if self.style.parts else messages, variables
            )
        except InvalidRequest:
            return ""

    def with_tool(self, *messages: Mapping[str, Any], **variables: Any) -> str:
        return self.render(*messages, tools=[_TOOL], **variables)

    def round_trip(self, count: int = 1, call_id: str = "probecal", **fields: Any) -> list[Mapping[str, Any]]:
        """A question, a message with calls and with `fields`, and the results."""
        calls = []
        results = []
        for n in range(count):
            value = f"probe_value_{n}"
            arguments = {"probe_key": value} if self.style.object_arguments else f'{{"probe_key": "{value}"}}'
            function = {"name": "probe_tool", "arguments": arguments}
            calls.append({"id": f"{call_id}{n}", "type": "function", "function": function})
            results.append(
                {
                    "role": "tool",
                    "content": "probe_result",
                    "name": "probe_tool",
                    "tool_call_id": f"{call_id}{n}",
                }
            )
        return [_USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def style_of(template: ChatTemplate) -> Style:
    probe = _Probe(template)
    _learn_input(probe)
    if probe.render(_USER):  # otherwise its refusals say nothing about what it lacks
        _learn_turns(probe)
        _learn_tools(probe)
    _learn_thoughts(probe)
    return probe.style


def _learn_input(probe: _Probe) -> None:
    render = probe.render
    if not render(_USER) and render(_USER, tools=[]):
        probe.learn(needs_tools=True)
    if "probe_question" not in render(_USER) and "probe_question" in render(in_parts(_USER)):
        probe.learn(parts=True)
    if "probe_question" not in render(_USER) + render(_SYSTEM, _USER):
        probe.learn(fault=_fault(probe.template))


def _fault(template: ChatTemplate) -> str:
    try:
        template.render([_USER], {})
    except InvalidRequest as refusal:
        return template.syntax_fault() or str(refusal)
    return "it doesn't write the user's message, so it is plain text or no Jinja chat template"


def _learn_turns(probe: _Probe) -> None:
    render = probe.render
    chat = render(_USER, _ASSISTANT, _USER)
    answer_tags = thoughts.answer_tags(chat)
    between, found, _ = chat.partition("probe_answer")[2].partition("probe_question")
    probe.learn(
        takes_answers=bool(chat),
        answer_tags=answer_tags,
        between_turns=between.removeprefix(answer_tags[1])[:MAX_BETWEEN_TURNS] if found else "",
        system="probe_rule" in render(_SYSTEM, _USER),
        late_system=render(_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER).count("probe_rule") > 1,
        repeated_roles=render(_USER, _USER).count("probe_question") > 1,
        assistant_first="probe_answer" in render(_ASSISTANT, _USER),
        without_user="probe_rule" in render(_SYSTEM),
        empty_question=next((text for text in FILLERS if render({**_USER, "content": text})), ""),
        empty_answer=next(
            (text for text in FILLERS if render(_USER, {**_ASSISTANT, "content": text}, _USER)), ""
        ),
        efforts=tuple(effort for effort in EFFORTS if render(_USER, reasoning_effort=effort)),
    )


def _learn_tools(probe: _Probe) -> None:
    offer = probe.with_tool(_USER)
    offers = "probe_tool" in offer
    # Some of DeepSeek's templates offer no tools, and write calls only where the content is None.
    contents = [""] if offers else ["", None]
    history = "".join(probe.with_tool(*probe.round_trip(content=content)) for content in contents)
    # A template that wants a string fails on an object, or prints it as Python does.
    if "probe_value_0" not in history or "'probe_value_0'" in history:
        probe.learn(object_arguments=False)
        history = "".join(probe.with_tool(*probe.round_trip(content=content)) for content in contents)
    writes_calls = "probe_value_0" in history

    # Kimi's templates write a call's id in place of its name.
    rendered = offer + history + probe.with_tool(*probe.round_trip(call_id="functions.probe_tool:"))
    format = _described_format(rendered) or _learned_format(probe)
    if format is None or not (offers or (writes_calls and format != GENERIC)):
        probe.learn(unknown_tools=not offer or (format is None and (offers or writes_calls)))
        probe.learn(object_arguments=True)
        return

    unoffered = probe.render(*probe.round_trip())
    with_text = probe.with_tool(*probe.round_trip(content="probe_answer"))
    _, call, result = probe.round_trip()
    probe.learn(
        format=format,
        offers_tools=offers,
        writes_calls=writes_calls and offers,  # the others write them badly, and we can do it for them
        writes_many_calls="probe_value_1" in probe.with_tool(*probe.round_trip(2)),
        writes_results="probe_result" in history,
        needs_offer=any(
            mark in history and mark not in unoffered for mark in ("probe_value_0", "probe_result")
        ),
        user_after_result=bool(probe.with_tool(_USER, call, result, _USER)),
        assistant_first_with_tools=not writes_calls
        or "probe_value_0" in probe.with_tool(call, result, _USER),
        lone_results="probe_result" in probe.with_tool(_USER, _ASSISTANT, result),
        calls_beside_text="probe_value_0" in with_text,
        text_before_results="probe_answer" not in with_text.partition("probe_result")[2],
    )


def _described_format(rendered: str) -> Format | None:
    best = max(FORMATS, key=lambda format: format.fit(rendered, _CALL))
    return None if best.fit(rendered, _CALL) is Fit.NONE else best


def _learned_format(probe: _Probe) -> Format | None:
    said = probe.round_trip(len(learned.ARGUMENTS))[1]
    for call, arguments in zip(said["tool_calls"], learned.ARGUMENTS, strict=True):
        call["function"]["arguments"] = arguments if probe.style.object_arguments else json.dumps(arguments)
    with_calls = probe.with_tool(_USER, said, add_generation_prompt=False)
    with_answer = probe.with_tool(_USER, _ASSISTANT, add_generation_prompt=False)
    format = learned.learn(with_calls, with_answer)
    if format is None:
        return None
    # The reader never gets as far as a call that comes behind the end of a turn, or inside a thought.
    (opener,) = format.openers
    return None if opener in probe.style.between_turns or thoughts.seems_to_think(opener) else format


def _learn_thoughts(probe: _Probe) -> None:
    """Many templates write reasoning only in the last turn, or only before calls."""
    on = {"enable_thinking": True, "thinking": True, "add_generation_prompt": False}
    source = probe.template.source
    rendered = probe.render(_USER, {**_ASSISTANT, **_THOUGHT}, **on)
    rendered += probe.with_tool(*probe.round_trip(**_THOUGHT), **on)
    tags = thoughts.think_tags(source, rendered, "probe_thought")
    writes_thoughts = "probe_thought" in rendered
    if tags:
        in_a_part = probe.render(_USER, in_parts(_ASSISTANT, "probe_thought"), **on)
        parts = not writes_thoughts and f"{tags[0]}probe_thought{tags[1]}" in in_a_part
        probe.learn(think_tags=tags, thinks=True, thinking_parts=parts)
    elif not isinstance(probe.style.format, Harmony):
        probe.learn(unknown_thoughts=writes_thoughts or thoughts.seems_to_think(source))
