"""The Responses API's request body, and its translation into a `Request`."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from cluster.api.chats import ANY_OBJECT, allowed, arguments_text, by_name, chat_of, with_effort, with_tools
from cluster.api.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Alternatives,
    Content,
    Effort,
    Fields,
    Json,
    Many,
    Stops,
    Strings,
    joined,
    or_string,
)
from cluster.api.images import MixedContent, images_of, text_of
from cluster.api.other_servers import OTHER_SERVERS
from cluster.api.responses.built_in import BuiltInItem
from cluster.api.responses.tools import AnyTool, full_name, offered
from cluster.api.sampling_body import NonzeroLimit, Prompted, SamplingBody
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Request, Schema


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: MixedContent

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return Message(role, text_of(self.content), images=images_of(self.content))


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
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    output: MixedContent

    def message(self) -> Message:
        if not self.call_id and not self.name:
            raise InvalidRequest(f"`input` has a {self.type} with neither `call_id` nor `name`", "input")
        name = full_name(self.namespace, self.name) if self.name else ""
        return Message(
            "tool", text_of(self.output), name=name, call_id=self.call_id, images=images_of(self.output)
        )


def _typed(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | BuiltInItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class Chosen(Fields):
    type: Literal["function", "custom", "local_shell", "shell", "apply_patch"]
    name: str = ""
    namespace: str = ""

    def tool_name(self) -> str:
        if self.type not in ("function", "custom"):
            return self.type
        if not self.name:
            raise InvalidRequest("`tool_choice.name` is missing", "tool_choice.name")
        return full_name(self.namespace, self.name)


class ResponsesToolChoice(Fields):
    type: Literal[
        "auto", "none", "required", "function", "custom", "shell", "apply_patch", "allowed_tools"
    ] = "auto"
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Chosen] = []

    def described(self) -> str | Json:
        if self.type in ("auto", "none", "required"):
            return self.type
        if self.type == "allowed_tools":
            tools = [tool.model_dump(exclude_defaults=True) for tool in self.tools]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return self.model_dump(include={"type", "name", "namespace"}, exclude_defaults=True)


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str | None = None
    strict: bool = False
    value: Json = Field(default=ANY_OBJECT, alias="schema")

    def answer_schema(self) -> Schema | None:
        if self.type != "text":
            return self.value
        if self.value not in (ANY_OBJECT, {}):
            raise InvalidRequest("`text.format.type` is 'text', which takes no schema", "text.format.type")
        return None

    def described(self) -> Json:
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextSettings(Fields):
    format: TextFormat = TextFormat()


class ReasoningSettings(Fields):
    unsupported = {"experimental": ({},)}

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )


class CacheOptions(Fields):
    unsupported = {"prewarm": (False,)}


def _refuse_state(value: Any) -> None:
    raise ValueError("not supported; use `previous_response_id`, or send the whole conversation in `input`")


Stored = Annotated[None, BeforeValidator(_refuse_state), Field(description="Refused.")]


class ResponsesBody(Prompted, SamplingBody):
    unsupported = {
        **OTHER_SERVERS,
        "background": (False,),
        "enable_response_messages": (False,),
        "messages": (),
        "moderation": (),
        "n": (1,),
        "n_cmpl": (1,),
        "previous_input_messages": ([],),
        "response_format": (),
    }

    previous_response_id: str = Field("", description="A recent response of this same node.")
    store: bool = Field(True, description="Keeps the conversation in memory, for `previous_response_id`.")
    conversation: Stored = None
    prompt: Stored = None
    input: Annotated[
        Many[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES),
        or_string(list[InputItem], lambda text: [{"role": "user", "content": text}]),
    ]
    instructions: str | None = None
    max_output_tokens: NonzeroLimit | None = Field(
        default=None,
        validation_alias=AliasChoices("max_output_tokens", "max_completion_tokens", "max_tokens"),
    )
    stream: bool = False
    stop: Stops = []
    tools: Many[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        ResponsesToolChoice, or_string(ResponsesToolChoice, lambda text: {"type": text})
    ] = ResponsesToolChoice()
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Many[str] = []
    top_logprobs: Alternatives = 0
    metadata: Strings = {}
    prompt_cache_options: CacheOptions = CacheOptions()
    chat_template_kwargs: Json = {}

    def said(self) -> list[Message]:
        return [item.message() for item in self.input]

    def request(self, conversation: list[Message] | None = None) -> Request:
        """`conversation` is that of the previous response, and then what is `said` now. By default it is only that."""
        conversation = conversation or self.said()
        if len(conversation) > MAX_MESSAGES:
            raise InvalidRequest(
                f"the conversation has {len(conversation)} items, and the limit is {MAX_MESSAGES}", "input"
            )
        messages = _turns(conversation)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        chat = with_effort(chat_of(messages, self.chat_template_kwargs), self.reasoning.effort)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(
            self.start((self._with_tools(chat),), self, self.max_output_tokens),
            stop=tuple(self.stop),
            schema=self.text.format.answer_schema(),
            logprobs=self.top_logprobs if scored else None,
        )

    def _with_tools(self, chat: Chat) -> Chat:
        listed = [replace(each.tool.tool(), name=each.name) for each in offered(self.tools)]
        tools = list(by_name(listed).values())
        choice = self.tool_choice
        match choice.type:
            case "auto" | "none" | "required" as kind:
                return with_tools(chat, tools, kind, parallel=self.parallel_tool_calls)
            case "allowed_tools":
                tools = allowed(tools, [tool.tool_name() for tool in choice.tools])
                return with_tools(chat, tools, choice.mode, parallel=self.parallel_tool_calls)
            case kind:
                name = Chosen(type=kind, name=choice.name, namespace=choice.namespace).tool_name()
                return with_tools(chat, tools, "required", name, parallel=False)


def _turns(messages: Iterable[Message]) -> list[Message]:
    """Joins the assistant's reasoning, text and calls, which are items of their own here, into one message."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            content = "\n".join(each.content for each in run if each.content)
            reasoning = "\n".join(each.reasoning for each in run if each.reasoning)
            calls = tuple(call for each in run for call in each.calls)
            images = tuple(replace(image, offset=0) for each in run for image in each.images)
            run = [Message(role, content, reasoning=reasoning, calls=calls, images=images)]
        turns += run
    return turns
