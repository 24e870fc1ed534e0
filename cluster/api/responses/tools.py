"""The Responses API's kinds of tool, as the plain functions that templates know."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from cluster.api.chats import Function
from cluster.api.fields import MAX_TOOLS, Fields, Json, Many, ToolName
from cluster.api.responses.built_in import BuiltInTool
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Tool


class FlatFunction(Function):
    type: Literal["function"]


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Fields):
    """It takes free text. The model sees a function of one string."""

    type: Literal["custom"]
    name: ToolName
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
    name: ToolName
    description: str = ""
    tools: Many[Annotated[FlatFunction | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS
    )


class WebSearch(Fields):
    """Agents list it beside their own tools whatever the server. The model is not told of it."""

    type: Literal[
        "web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"
    ]


AnyTool = Annotated[
    FlatFunction | CustomTool | BuiltInTool | Namespace | WebSearch, Field(discriminator="type")
]


@dataclass(frozen=True)
class Offered:
    tool: FlatFunction | CustomTool | BuiltInTool
    namespace: str = ""

    @property
    def name(self) -> str:
        """The name that the model sees."""
        return full_name(self.namespace, self.tool.name)


def full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offered(tools: Sequence[AnyTool]) -> list[Offered]:
    """Lists the tools that the model may call."""
    found: list[Offered] = []
    for tool in tools:
        if isinstance(tool, Namespace):
            found.extend(Offered(inner, tool.name) for inner in tool.tools)
        elif not isinstance(tool, WebSearch):
            found.append(Offered(tool))
    if not found and any(isinstance(tool, WebSearch) for tool in tools):
        raise InvalidRequest(
            "`tools`: 'web_search' is not supported; this server runs no tools itself", "tools"
        )
    return found


def described(tools: Sequence[AnyTool]) -> list[Json]:
    return [tool.model_dump(exclude_none=True) for tool in tools if not isinstance(tool, WebSearch)]


def custom_input(arguments: str) -> str:
    """Returns the one string that the model was asked for or, if it wrote something else, all of that."""
    try:
        text = json.loads(arguments)["input"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments
