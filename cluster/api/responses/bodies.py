"""The Responses API's request body, and its translation into a `Request`."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cluster.api.chats import ANY_OBJECT, arguments_text, chat_of, with_effort, with_tools
from cluster.api.fields import (
    MAX_MESSAGES,
    OTHER_SERVERS,
    Addressed,
    Alternatives,
    Content,
    Effort,
    Fields,
    Json,
    Many,
    SamplingBody,
    Stops,
    joined,
    or_string,
)
from cluster.api.responses.tools import AnyTool, full_name, offered
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, joined(self.content))


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []

    def message(self) -> Message:
        return Message("assistant", reasoning=joined(self.content or self.summary))


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    def message(self) -> Message:
        arguments = self.arguments if self.type == "function_call" else arguments_text({"input": self.input})
        return Message(
            "assistant", calls=(Call(self.call_id, full_name(self.namespace, self.name), arguments),)
        )


class ResultItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def message(self) -> Message:
        return Message("tool", joined(self.output), call_id=self.call_id)


def _typed(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class Chosen(Fields):
    type: Literal["function", "custom"]
    name: str


class ResponsesToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"] = "auto"
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Chosen] = []

    def described(self) -> str | Json:
        if self.type in ("auto", "none", "required"):
            return self.type
        return self.model_dump(exclude={"name"} if self.type == "allowed_tools" else {"mode", "tools"})


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str | None = None
    strict: bool = False
    value: Json = Field(default=ANY_OBJECT, alias="schema")

    def described(self) -> Json:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextSettings(Fields):
    format: TextFormat = TextFormat()


class ReasoningSettings(Fields):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


def _refuse_state(value: Any) -> None:
    raise ValueError("not supported, as nothing is stored here; send the whole conversation in `input`")


Stored = Annotated[None, BeforeValidator(_refuse_state), Field(description="Refused: nothing is stored.")]


class ResponsesBody(Addressed, SamplingBody):
    unsupported = {
        **OTHER_SERVERS,
        "background": (False,),
        "messages": (),
        "moderation": (),
        "response_format": (),
    }

    previous_response_id: Stored = None
    conversation: Stored = None
    prompt: Stored = None
    input: Annotated[
        Many[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES),
        or_string(list[InputItem], lambda text: [{"role": "user", "content": text}]),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    stop: Stops = []
    tools: Many[AnyTool] = []
    tool_choice: Annotated[
        ResponsesToolChoice, or_string(ResponsesToolChoice, lambda text: {"type": text})
    ] = ResponsesToolChoice()
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Many[str] = []
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}

    def request(self) -> Request:
        messages = _turns(item.message() for item in self.input)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        chat = with_effort(chat_of(messages, self.chat_template_kwargs), self.reasoning.effort)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(
            self.address((self._with_tools(chat),), self.sampling(self.max_output_tokens)),
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            schema=None if self.text.format.type == "text" else self.text.format.value,
            logprobs=self.top_logprobs if scored else None,
        )

    def _with_tools(self, chat: Chat) -> Chat:
        tools = [replace(each.tool.tool(), name=name) for name, each in offered(self.tools).items()]
        choice = self.tool_choice
        match choice.type:
            case "auto" | "none" | "required" as kind:
                return with_tools(chat, tools, kind, parallel=self.parallel_tool_calls)
            case "allowed_tools":
                names = {tool.name for tool in choice.tools}
                tools = [tool for tool in tools if tool.name in names]
                return with_tools(chat, tools, choice.mode, parallel=self.parallel_tool_calls)
        if not choice.name:
            raise InvalidRequest("`tool_choice.name` is missing", "tool_choice.name")
        return with_tools(chat, tools, "required", choice.name, parallel=False)


def _turns(messages: Iterable[Message]) -> list[Message]:
    """Joins the assistant's reasoning, text and calls, which are items of their own here, into one message."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            content = "\n".join(each.content for each in run if each.content)
            reasoning = "\n".join(each.reasoning for each in run if each.reasoning)
            calls = tuple(call for each in run for call in each.calls)
            run = [Message(role, content, reasoning=reasoning, calls=calls)]
        turns += run
    return turns
