"""The steps in building a `Chat` that every dialect takes."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from cluster.api.fields import MAX_TOOL_NAME, MAX_TOOLS, Effort, Fields, Json, ToolName
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Chat, Message, Tool

Choice = Literal["auto", "none", "required"]

ANY_OBJECT = {"type": "object"}
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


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
        if message.calls and message.role != "assistant":
            raise InvalidRequest(
                f"`messages`: only the assistant calls tools, not {message.role!r}", "messages"
            )
        for call in message.calls:
            # A longer name is no tool's, and copying it to each result would multiply the prompt's size.
            if call.id and len(call.name) <= MAX_TOOL_NAME:
                names[call.id] = call.name
        named.append(replace(message, name=message.name or names.get(message.call_id, "")))
    return Chat(tuple(named), variables)


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Indexes the tools. It refuses too many, and one name for two kinds of call."""
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` has {len(tools)} tools, and the limit is {MAX_TOOLS}", "tools")
    latest: dict[str, Tool] = {}
    for tool in tools:
        if latest.get(tool.name, tool).parameters != tool.parameters:
            raise InvalidRequest(f"`tools` has {tool.name[:80]!r} twice, with different parameters", "tools")
        latest[tool.name] = tool
    return latest


def allowed(tools: Sequence[Tool], names: Collection[str]) -> list[Tool]:
    """Returns the tools that an `allowed_tools` choice names."""
    wanted = set(names)
    unknown = wanted - {tool.name for tool in tools}
    if unknown:
        raise _not_offered(min(unknown))
    return [tool for tool in tools if tool.name in wanted]


def _not_offered(name: str) -> InvalidRequest:
    return InvalidRequest(f"`tool_choice` names {name[:80]!r}, which is not in `tools`", "tool_choice")


def with_tools(
    chat: Chat, tools: Sequence[Tool], choice: Choice = "auto", name: str = "", parallel: bool = True
) -> Chat:
    offered = by_name(tools)
    if name and name not in offered:
        raise _not_offered(name)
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
    if last.content or last.images:
        return replace(chat, continues=True)
    return replace(chat, messages=chat.messages[:-1] or chat.messages)
