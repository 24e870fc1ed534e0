"""The steps in building a `Chat` that every dialect takes."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from cluster.api.fields import Effort, Fields, Json
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Chat, Message, Tool

Choice = Literal["auto", "none", "required"]

ANY_OBJECT = {"type": "object"}
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Function(Fields):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: Json = Field(default_factory=dict)

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


def arguments_text(arguments: str | Json) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def chat_of(messages: Iterable[Message], variables: Json) -> Chat:
    """Builds a chat. Each result gets its tool's name, which some templates want and most dialects omit."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call.id: call.name for call in message.calls if call.id}
        named.append(replace(message, name=message.name or names.get(message.call_id, "")))
    return Chat(tuple(named), variables)


def with_tools(
    chat: Chat, tools: Sequence[Tool], choice: Choice = "auto", name: str = "", parallel: bool = True
) -> Chat:
    if name and all(tool.name != name for tool in tools):
        raise InvalidRequest(f"`tool_choice` names {name[:80]!r}, which is not in `tools`", "tool_choice")
    if choice == "required" and not tools:
        raise InvalidRequest("`tool_choice` demands a call, but `tools` is empty", "tool_choice")
    return replace(chat, tools=tuple(tools), tool_choice=choice, tool_name=name, parallel_calls=parallel)


def with_effort(chat: Chat, effort: Effort | None) -> Chat:
    if effort is None:
        return chat
    return replace(chat, thinking=effort != "none", effort=NEAREST_EFFORT.get(effort, effort))


def continued(chat: Chat) -> Chat:
    """Takes a last message of the assistant's for the beginning of the answer, as some dialects do."""
    last = chat.messages[-1]
    if last.role != "assistant" or last.calls:
        return chat
    if last.content:
        return replace(chat, continues=True)
    return replace(chat, messages=chat.messages[:-1] or chat.messages)
