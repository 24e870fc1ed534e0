"""The Responses API's kinds of tool, as the plain functions that templates know."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from cluster.api.chats import Function
from cluster.api.fields import Fields, Json, Many
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Tool


class FlatFunction(Function):
    type: Literal["function"]
    strict: bool = False


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Fields):
    """It takes free text. The model sees a function of one string."""

    type: Literal["custom"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    format: InputFormat = InputFormat()

    def tool(self) -> Tool:
        text = {"type": "string"}
        if self.format.definition:
            text["description"] = (
                f"It must match this {self.format.syntax} grammar:\n{self.format.definition}"
            )
        return Tool(
            self.name,
            self.description,
            {"type": "object", "properties": {"input": text}, "required": ["input"]},
        )


class Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Many[Annotated[FlatFunction | CustomTool, Field(discriminator="type")]]


class WebSearch(Fields):
    """Agents list it beside their own tools whatever the server. The model is not told of it."""

    type: Literal["web_search", "web_search_preview"]


AnyTool = Annotated[FlatFunction | CustomTool | Namespace | WebSearch, Field(discriminator="type")]


@dataclass(frozen=True)
class Offered:
    tool: FlatFunction | CustomTool
    namespace: str = ""


def full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offered(tools: Sequence[AnyTool]) -> dict[str, Offered]:
    """Returns the tools that the model may call, by the names that it sees."""
    found: dict[str, Offered] = {}
    for tool in tools:
        if isinstance(tool, Namespace):
            found |= {full_name(tool.name, inner.name): Offered(inner, tool.name) for inner in tool.tools}
        elif not isinstance(tool, WebSearch):
            found[tool.name] = Offered(tool)
    if not found and any(isinstance(tool, WebSearch) for tool in tools):
        raise InvalidRequest(
            "`tools`: 'web_search' is not supported; this server runs no tools itself", "tools"
        )
    return found


def described(tools: Sequence[AnyTool]) -> list[Json]:
    return [tool.model_dump() for tool in tools if not isinstance(tool, WebSearch)]


def custom_input(arguments: str) -> str:
    """Returns the one string that the model was asked for or, if it wrote something else, all of that."""
    try:
        text = json.loads(arguments)["input"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments
