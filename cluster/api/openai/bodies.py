"""OpenAI's request bodies, and their translation into a `Request`."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from cluster.api.chats import ANY_OBJECT, Function, FunctionTool, chat_of, with_effort, with_tools
from cluster.api.fields import (
    MAX_MESSAGES,
    OTHER_SERVERS,
    Addressed,
    Alternatives,
    Choices,
    Content,
    Effort,
    Fields,
    Inputs,
    Json,
    Many,
    SamplingBody,
    Stops,
    check_answers,
    joined,
    or_string,
)
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Call, Chat, Message, Options, Prompt, Request, Schema

Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class FunctionCall(Fields):
    name: str
    arguments: str = ""


class ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str = ""
    function: FunctionCall


class ChatMessage(Fields):
    unsupported = {"audio": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = Field([], validation_alias=AliasChoices("content", "refusal"))
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str = ""

    def message(self) -> Message:
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        return Message(
            role="system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            content=joined(self.content),
            name=self.name,
            reasoning=self.reasoning_content,
            calls=tuple(Call(call.id, call.function.name, call.function.arguments) for call in calls),
            call_id=self.tool_call_id,
        )


class AllowedFunctions(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[FunctionTool]


class ChatToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedFunctions | None = None


class LegacyChoice(Fields):
    type: Literal["auto", "none", "function"] = "function"
    name: str = ""


class NamedSchema(Fields):
    value: Json = Field(default=ANY_OBJECT, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    value: Json = Field(
        default=ANY_OBJECT, alias="schema", description="With `json_object`, as llama.cpp takes it."
    )

    def answer_schema(self) -> Schema | None:
        if self.type != "json_schema":
            return self.value if self.type == "json_object" else None
        if not self.json_schema:
            raise InvalidRequest("`response_format.json_schema` is missing", "response_format.json_schema")
        return self.json_schema.value


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Addressed, SamplingBody, Choices):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = []
    logit_bias: Biases = {}
    response_format: ResponseFormat = ResponseFormat()

    def _request(self, prompts: tuple[Prompt, ...], max_tokens: int | None, logprobs: int | None) -> Request:
        check_answers(len(prompts), self.n)
        return replace(
            self.address(prompts, self.sampling(max_tokens)),
            samples=self.samples(),
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            biases={int(token): amount for token, amount in self.logit_bias.items()},
            schema=self.response_format.answer_schema(),
            logprobs=logprobs,
        )


class ChatBody(Body):
    unsupported = {
        **OTHER_SERVERS,
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }

    messages: Many[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Many[FunctionTool] = []
    tool_choice: Annotated[ChatToolChoice, or_string(ChatToolChoice, lambda text: {"type": text})] = (
        ChatToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    functions: Many[Function] = Field([], description="The older form of `tools`.")
    function_call: Annotated[LegacyChoice, or_string(LegacyChoice, lambda text: {"type": text})] = (
        LegacyChoice(type="auto")
    )
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def legacy(self) -> bool:
        return bool(self.functions) and not self.tools

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        chat = chat_of((message.message() for message in self.messages), self.chat_template_kwargs)
        chat = self._with_tools(replace(chat, continues=self._continues()))
        chat = with_effort(chat, self.reasoning_effort)
        limit = self.max_completion_tokens or self.max_tokens
        return self._request((chat,), limit, self.top_logprobs if self.logprobs else None)

    def _continues(self) -> bool:
        if self.continue_final_message and self.messages[-1].role != "assistant":
            field = "continue_final_message"
            raise InvalidRequest(f"`{field}` needs the last message to be the assistant's", field)
        if not (self.add_generation_prompt or self.continue_final_message):
            field = "add_generation_prompt"
            raise InvalidRequest(f"`{field}` can be false only with `continue_final_message`", field)
        return self.continue_final_message

    def _with_tools(self, chat: Chat) -> Chat:
        if self.legacy:
            tools = [function.tool() for function in self.functions]
            old = self.function_call
            return with_tools(
                chat, tools, "required" if old.type == "function" else old.type, old.name, parallel=False
            )
        tools = [tool.function.tool() for tool in self.tools]
        choice = self.tool_choice
        match choice.type:
            case "auto" | "none" | "required":
                return with_tools(chat, tools, choice.type, parallel=self.parallel_tool_calls)
            case "function" if choice.function:
                return with_tools(chat, tools, "required", choice.function.name, parallel=False)
            case "allowed_tools" if choice.allowed_tools:
                allowed = choice.allowed_tools
                names = {tool.function.name for tool in allowed.tools}
                tools = [tool for tool in tools if tool.name in names]
                return with_tools(chat, tools, allowed.mode, parallel=self.parallel_tool_calls)
        raise InvalidRequest(f"`tool_choice.{choice.type}` is missing", f"tool_choice.{choice.type}")


class CompletionBody(Body):
    unsupported = {**OTHER_SERVERS, "add_special_tokens": (True,), "suffix": ("",), "tools": ([],)}

    prompt: Inputs
    max_tokens: int | None = Field(default=None, ge=0, description="16 unless an expert says otherwise.")
    logprobs: Annotated[
        Alternatives | None,
        BeforeValidator(lambda value: {False: None, True: 0}[value] if isinstance(value, bool) else value),
    ] = None
    echo: bool = False

    def request(self) -> Request:
        request = self._request(self.prompt, self.max_tokens, self.logprobs)
        return replace(request, echo=self.echo, defaults=Options(max_tokens=16))


class EmbeddingsBody(Fields):
    model: str = Field("", description="Empty means the first sentence model.")
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, lt=2**31)
