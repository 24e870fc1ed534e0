"""Renders a chat, and works out what kind of reply its prompt invites."""

import json
import secrets
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Tool
from cluster.text.formats import GENERIC
from cluster.text.formats.base import TAG
from cluster.text.formats.harmony import Harmony
from cluster.text.history import for_template
from cluster.text.schemas import plain_parameters
from cluster.text.style import EFFORTS, Style
from cluster.text.template import Renderer

GENERIC_PROMPT = """\
You can call tools. Each line here describes one, with a JSON Schema of its arguments:
{tools}

To call a tool, write this, once for each call, and then end your turn:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Each result will come back between <tool_response> and </tool_response>. If you need no tool, just answer."""
# For a template that writes calls in a format of its own, but leaves it to the caller to offer the tools
OWN_FORMAT_PROMPT = """\
You can call tools. Each line here describes one, with a JSON Schema of its arguments:
{tools}

To call a tool, write this, and then end your turn:
{example}
If you need no tool, just answer."""
EXAMPLE = Call("", "tool_name", '{"argument_name": "its value"}')


class Opening(Enum):
    """Where the prompt leaves the model."""

    FREE = auto()  # it may reason first
    THINKING = auto()  # inside its reasoning
    ANSWERING = auto()  # its reasoning is closed
    CONTINUING = auto()  # in the middle of its answer
    CONTINUING_THOUGHT = auto()  # in the middle of its reasoning


@dataclass(frozen=True)
class Turn:
    """What the reader and the grammar need to know of the reply to come."""

    style: Style
    opening: Opening = Opening.FREE
    tools: tuple[Tool, ...] = ()  # that may be called
    must_call: bool = False
    many_calls: bool = True

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that the reader must see."""
        format = self.style.format
        if isinstance(format, Harmony):
            return format.markers
        tags = [tag for tag in self.style.think_tags + self.style.answer_tags if tag]
        inner = TAG.findall(" ".join(tags))  # an opener may be a token and a word
        return tuple(dict.fromkeys([*tags, *inner, *(format.markers if self.tools else ())]))


def render(chat: Chat, template: Renderer, style: Style) -> tuple[str, Turn]:
    offered = () if chat.tool_choice == "none" else chat.tools
    must_call = chat.tool_choice == "required"
    named = chat.tool_name if must_call else ""
    callable_ = tuple(tool for tool in offered if named in ("", tool.name))

    variables = _variables(chat, style)
    instructions = ""
    definitions = [_definition(tool) for tool in offered]
    if offered and style.offers_tools:
        variables["tools"] = [{"type": "function", "function": function} for function in definitions]
        if not style.assistant_first_with_tools:
            style = replace(style, assistant_first=False)
    elif offered:
        lines = (json.dumps(function, ensure_ascii=False) for function in definitions)
        prompt = GENERIC_PROMPT if style.format == GENERIC else OWN_FORMAT_PROMPT
        instructions = prompt.format(tools="\n".join(lines), example=style.format.write([EXAMPLE]))
    elif style.needs_offer:  # earlier calls and results go in as text
        style = replace(style, writes_calls=False, writes_results=False)
    if style.needs_tools:
        variables.setdefault("tools", [])

    def write(messages: list[Message]) -> str:
        history = for_template(messages, style, instructions)
        try:
            return template.render(history, variables)
        except InvalidRequest:
            if not (offered and style.offers_tools):
                raise
        # Templates that spell out a schema themselves trip on all but the plainest.
        plain = [
            {**function, "parameters": plain_parameters(function["parameters"])} for function in definitions
        ]
        tools = [{"type": "function", "function": function} for function in plain]
        return template.render(history, {**variables, "tools": tools})

    messages = list(chat.messages)
    start = ""
    if chat.continues:
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            raise InvalidRequest("only a last message of the assistant's text can be continued", "messages")
        start = messages[-1].content
        if not start:
            messages.pop()
    if start:
        # The prompt ends where this mark lands. Its space shows whether the template trims.
        mark = secrets.token_hex(16)
        messages[-1] = replace(messages[-1], content=f"{start}{mark} ")
        variables["add_generation_prompt"] = False
        whole = write(messages)
        text, found, rest = whole.rpartition(mark)
        if not found:
            raise InvalidRequest("the model's chat template leaves out the message to continue", "messages")
        text = text if rest.startswith(" ") else text.rstrip()
    else:
        text = write(messages)

    opening = _opening(text, start, style)
    if opening is Opening.THINKING and chat.thinking is False:  # the template has no switch
        text = f"{text}\n{style.think_tags[1]}\n\n"
        opening = Opening.ANSWERING
    many_calls = chat.parallel_calls and not named
    return text, Turn(style, opening, tools=callable_, must_call=must_call, many_calls=many_calls)


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = dict(tool.parameters) or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _variables(chat: Chat, style: Style) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if chat.thinking is not None:
        variables |= {"enable_thinking": chat.thinking, "thinking": chat.thinking}
    always_thinks = isinstance(style.format, Harmony)
    effort = chat.effort or ("low" if chat.thinking is False and always_thinks else "")
    if effort in EFFORTS and style.efforts:
        variables["reasoning_effort"] = min(
            reversed(style.efforts), key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort))
        )
    return variables | dict(chat.variables)


def _opening(prompt: str, start: str, style: Style) -> Opening:
    opener, closer = style.think_tags
    if start:
        inside = start.lstrip().startswith(opener) and closer not in start
        return Opening.CONTINUING_THOUGHT if inside else Opening.CONTINUING
    end = prompt.rstrip()
    if end.endswith(opener):
        return Opening.THINKING
    return Opening.ANSWERING if end.endswith(closer) else Opening.FREE
