"""Anthropic's request bodies, and their translation into a `Request`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from cluster.api.anthropic.blocks import (
    Block,
    ImageBlock,
    Readable,
    ThinkingBlock,
    ToolReference,
    ToolResultBlock,
    ToolUseBlock,
)
from cluster.api.chats import arguments_text, chat_of, continued, with_effort, with_tools
from cluster.api.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Addressed,
    Content,
    Effort,
    Fields,
    Json,
    Many,
    Stops,
    ToolName,
    one_text,
    or_string,
)
from cluster.api.images import images_of, text_of
from cluster.api.other_servers import OTHER_SERVERS, Neutral
from cluster.api.sampling_body import Prompted, SamplingBody, TokenLimit
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request, Tool

# Claude Code begins `system` with this line. It is for billing, and it differs in every request, so it would
# spoil the prefix cache.
BILLING_LINE = "x-anthropic-billing-header:"

# These need state or tools at the server.
HOSTED: Neutral = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}


class TurnConfig(Fields):
    effort: Effort | None = None


class AnthropicMessage(Fields):
    model_config = ConfigDict(title="Turn")

    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], or_string(list[Block], one_text)]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="before")
    @classmethod
    def _allow_settings_alone(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("output_config") and value.get("content") is None:
            return value | {"content": []}
        return value

    def messages(self) -> Iterator[Message]:
        """Yields the turn's messages. A tool's result is a block here, and a message of its own in templates."""
        if self.output_config.effort and not self.content:
            return
        results = [block.message() for block in self.content if isinstance(block, ToolResultBlock)]
        yield from results
        if len(results) < len(self.content) or not results:
            shown = [block for block in self.content if isinstance(block, Readable | ImageBlock)]
            yield Message(
                self.role,
                text_of(shown),
                images=images_of(shown),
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
    name: ToolName
    description: str = ""
    input_schema: Json
    strict: bool = False
    defer_loading: bool = Field(default=False, description="Hides it until a `tool_reference` names it.")
    input_examples: Many[Json] = []

    def tool(self) -> Tool:
        examples = [f"Example input: {arguments_text(example)}" for example in self.input_examples]
        description = "\n".join([self.description, *examples] if self.description else examples)
        return Tool(self.name, description, self.input_schema, self.strict)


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
    unsupported = {**HOSTED, "add_special_tokens": (False,)}

    messages: Many[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Content = []
    tools: Many[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        messages = [message for turn in self._shown_turns() for message in turn.messages()]
        system = "\n".join(self._system_texts())
        if system:
            messages.insert(0, Message("system", system))
        if not messages:
            raise InvalidRequest("`messages` has no content", "messages")
        chat = continued(chat_of(messages, self.chat_template_kwargs))
        efforts = (turn.output_config.effort for turn in reversed(self.messages))
        chat = with_effort(chat, next(filter(None, efforts), self.output_config.effort))
        return self._with_tools(replace(chat, thinking=self.thinking.type != "disabled"))

    def _system_texts(self) -> Iterator[str]:
        for part in self.system:
            if not part.text.startswith(BILLING_LINE):
                yield part.text
                continue
            rest = part.text.partition("\n")[2].lstrip("\r\n")
            if rest:
                yield rest

    def _shown_turns(self) -> Iterator[AnthropicMessage]:
        last_user = max((at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for at, turn in enumerate(self.messages):
            if turn.clear_at == "never" or at >= last_user:
                yield turn

    def _with_tools(self, chat: Chat) -> Chat:
        blocks = (block for turn in self.messages for block in turn.content)
        parts = (part for block in blocks if isinstance(block, ToolResultBlock) for part in block.content)
        found = {part.tool_name for part in parts if isinstance(part, ToolReference)}
        found.add(self.tool_choice.name)
        shown = (tool for tool in self.tools if not tool.defer_loading or tool.name in found)
        tools = [tool.tool() for tool in shown]
        choice = self.tool_choice
        parallel = not self.tool_choice.disable_parallel_tool_use
        if choice.type != "tool":
            return with_tools(
                chat, tools, "required" if choice.type == "any" else choice.type, parallel=parallel
            )
        if not choice.name:
            raise InvalidRequest("`tool_choice.name` is missing", "tool_choice.name")
        return with_tools(chat, tools, "required", choice.name, parallel=False)


class MessagesBody(CountBody, Prompted, SamplingBody):
    unsupported = {**OTHER_SERVERS, **HOSTED}

    max_tokens: TokenLimit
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
        if self.output_format and self.output_format != form:
            raise InvalidRequest("`output_format` contradicts `output_config.format`", "output_format")
        return replace(
            self.start((self.chat(),), self, self.max_tokens),
            stop=tuple(self.stop_sequences),
            schema=form.value if form else None,
        )
