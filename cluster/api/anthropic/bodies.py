"""Anthropic's request bodies, and their translation into a `Request`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from cluster.api.chats import arguments_text, chat_of, continued, with_effort, with_tools
from cluster.api.fields import (
    MAX_MESSAGES,
    OTHER_SERVERS,
    Addressed,
    Content,
    Effort,
    Fields,
    Json,
    Many,
    SamplingBody,
    Stops,
    joined,
    one_text,
    or_string,
)
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request, Tool

# Claude Code begins `system` with this line. It is for billing, and it differs in every request, so it would
# spoil the prefix cache.
BILLING_LINE = "x-anthropic-billing-header:"


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(Fields):
    """A client's search for tools has found this one."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


ResultPart = Annotated[TextBlock | ToolReference, Field(discriminator="type")]


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[ResultPart], or_string(list[ResultPart], one_text)] = []
    is_error: bool = False

    def message(self) -> Message:
        text = "\n".join(part.text for part in self.content)
        return Message("tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id)


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class AnthropicMessage(Fields):
    model_config = ConfigDict(title="Turn")

    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], or_string(list[Block], one_text)]

    def messages(self) -> Iterator[Message]:
        """Yields the turn's messages. A tool's result is a block here, and a message of its own in templates."""
        results = [block.message() for block in self.content if isinstance(block, ToolResultBlock)]
        yield from results
        if len(results) < len(self.content) or not results:
            yield Message(
                self.role,
                "\n".join(block.text for block in self.content if isinstance(block, TextBlock)),
                reasoning="".join(
                    block.thinking for block in self.content if isinstance(block, ThinkingBlock)
                ),
                calls=tuple(
                    Call(block.id, block.name, arguments_text(block.input))
                    for block in self.content
                    if isinstance(block, ToolUseBlock)
                ),
            )


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    input_schema: Json
    defer_loading: bool = Field(default=False, description="Hides it until a `tool_reference` names it.")


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: str = ""


class OutputFormat(Fields):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Addressed):
    unsupported = {"container": (), "mcp_servers": ([],), "thread": ()}

    messages: Many[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Content = []
    tools: Many[ClientTool] = []
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        messages = [message for turn in self.messages for message in turn.messages()]
        system = joined(part for part in self.system if not part.text.startswith(BILLING_LINE))
        if system:
            messages.insert(0, Message("system", system))
        chat = continued(chat_of(messages, self.chat_template_kwargs))
        chat = with_effort(chat, self.output_config.effort)
        return self._with_tools(replace(chat, thinking=self.thinking.type != "disabled"))

    def _with_tools(self, chat: Chat) -> Chat:
        blocks = (block for turn in self.messages for block in turn.content)
        parts = (part for block in blocks if isinstance(block, ToolResultBlock) for part in block.content)
        found = {part.tool_name for part in parts if isinstance(part, ToolReference)}
        found.add(self.tool_choice.name)
        shown = (tool for tool in self.tools if not tool.defer_loading or tool.name in found)
        tools = [Tool(tool.name, tool.description, tool.input_schema) for tool in shown]
        choice = self.tool_choice
        parallel = not self.tool_choice.disable_parallel_tool_use
        if choice.type != "tool":
            return with_tools(
                chat, tools, "required" if choice.type == "any" else choice.type, parallel=parallel
            )
        if not choice.name:
            raise InvalidRequest("`tool_choice.name` is missing", "tool_choice.name")
        return with_tools(chat, tools, "required", choice.name, parallel=False)


class MessagesBody(CountBody, SamplingBody):
    unsupported = {**OTHER_SERVERS, **CountBody.unsupported}

    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: Stops = []
    output_format: OutputFormat | None = Field(
        default=None, description="The older place of `output_config.format`."
    )

    @property
    def shows_thinking(self) -> bool:
        return self.thinking.type != "disabled" and self.thinking.display != "omitted"

    def request(self) -> Request:
        form = self.output_config.format or self.output_format
        return replace(
            self.address((self.chat(),), self.sampling(self.max_tokens)),
            stop=tuple(self.stop_sequences),
            ignore_eos=self.ignore_eos,
            schema=form.value if form else None,
        )
