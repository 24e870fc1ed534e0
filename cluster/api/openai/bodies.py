"""OpenAI's request bodies, and their translation into a `Request`."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from cluster.api.chats import (
    ANY_OBJECT,
    Function,
    FunctionTool,
    allowed,
    arguments_text,
    chat_of,
    with_effort,
    with_tools,
)
from cluster.api.fields import (
    MAX_MESSAGES,
    MAX_TOOL_NAME,
    MAX_TOOLS,
    Alternatives,
    Choices,
    Effort,
    Fields,
    Inputs,
    Json,
    Many,
    Stops,
    check_answers,
    or_string,
)
from cluster.api.images import MixedContent, images_of, text_of
from cluster.api.other_servers import EMBEDDINGS, OTHER_SERVERS
from cluster.api.sampling_body import NonzeroLimit, Prompted, SamplingBody, TokenLimit
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.infill import Infill
from cluster.protocol.request import Call, Chat, Message, Options, Prompt, Request, Schema, Tool


class FunctionCall(Fields):
    name: str
    arguments: str | Json = ""


class ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str = ""
    function: FunctionCall


class ChatMessage(Fields):
    unsupported = {"audio": (), "images": ([],), "tools": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: MixedContent = Field([], validation_alias=AliasChoices("content", "refusal"))
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str = ""

    def message(self) -> Message:
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        return Message(
            role="system" if self.role == "developer" else "tool" if self.role == "function" else self.role,
            content=text_of(self.content),
            images=images_of(self.content),
            name=self.name,
            reasoning=self.reasoning_content,
            calls=tuple(
                Call(call.id, call.function.name, arguments_text(call.function.arguments)) for call in calls
            ),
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
    name: str = Field(default="", max_length=MAX_TOOL_NAME)

    def modern(self) -> ChatToolChoice:
        if self.type != "function":
            return ChatToolChoice(type=self.type)
        if not self.name:
            raise InvalidRequest("`function_call.name` is missing", "function_call.name")
        return ChatToolChoice(function=Function(name=self.name))


class NamedSchema(Fields):
    value: Json = Field(default=ANY_OBJECT, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    value: Json | None = Field(
        default=None, alias="schema", description="llama-server's place for the schema."
    )

    def answer_schema(self) -> Schema | None:
        given = self.json_schema.value if self.json_schema else self.value
        if self.type == "json_object":
            return ANY_OBJECT if given is None else given
        if self.type == "json_schema" and given is None:
            raise InvalidRequest("`response_format.json_schema` is missing", "response_format.json_schema")
        if self.type == "text" and given:
            raise InvalidRequest(
                "`response_format.type` is 'text', which takes no schema", "response_format.type"
            )
        return given if self.type == "json_schema" else None


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Prompted, SamplingBody, Choices):
    synonyms = {**SamplingBody.synonyms, "n_cmpl": "n"}

    max_completion_tokens: NonzeroLimit | None = Field(default=None, description="In place of `max_tokens`.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat()

    def _request(self, prompts: tuple[Prompt, ...], max_tokens: int | None, logprobs: int | None) -> Request:
        check_answers(len(prompts), self.n)
        return replace(
            self.start(prompts, self, self.max_completion_tokens or max_tokens),
            samples=self.samples(),
            stop=tuple(self.stop),
            schema=self.response_format.answer_schema(),
            logprobs=logprobs,
        )


class ChatBody(Body):
    unsupported = {
        **OTHER_SERVERS,
        "audio": (),
        "chat_template": ("",),
        "documents": ([],),
        "echo": (False,),
        "modalities": (["text"], []),
        "moderation": (),
        "web_search_options": (),
    }

    messages: Many[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: NonzeroLimit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Many[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ChatToolChoice, or_string(ChatToolChoice, lambda text: {"type": text})] = (
        ChatToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    functions: Many[Function] = Field([], max_length=MAX_TOOLS, description="The older form of `tools`.")
    function_call: Annotated[LegacyChoice, or_string(LegacyChoice, lambda text: {"type": text})] = (
        LegacyChoice(type="auto")
    )
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def legacy(self) -> bool:
        return bool(self.functions) and not self.tools

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        chat = chat_of((message.message() for message in self.messages), self.chat_template_kwargs)
        chat = self._with_tools(replace(chat, continues=self._continues()))
        chat = with_effort(chat, self.reasoning_effort)
        return self._request((chat,), self.max_tokens, self.top_logprobs if self.logprobs else None)

    def _continues(self) -> bool:
        if self.continue_final_message and self.messages[-1].role != "assistant":
            field = "continue_final_message"
            raise InvalidRequest(f"`{field}` needs the last message to be the assistant's", field)
        if self.add_generation_prompt == self.continue_final_message:
            field = "add_generation_prompt"
            raise InvalidRequest(
                f"`{field}` must be false with `continue_final_message`, and only then", field
            )
        return self.continue_final_message

    def _tools(self) -> list[Tool]:
        older = [function.tool() for function in self.functions]
        tools = [tool.function.tool() for tool in self.tools]
        if older and tools and older != tools:
            raise InvalidRequest("`functions` contradicts `tools`; send only one of them", "functions")
        return tools or older

    def _choice(self) -> ChatToolChoice:
        older = self.function_call.modern()
        if older.type == "auto":
            return self.tool_choice
        if self.tool_choice.type != "auto" and self.tool_choice != older:
            raise InvalidRequest(
                "`function_call` contradicts `tool_choice`; send only one of them", "function_call"
            )
        return older

    def _with_tools(self, chat: Chat) -> Chat:
        tools = self._tools()
        choice = self._choice()
        parallel = self.parallel_tool_calls and not self.legacy  # the older reply has room for one call
        match choice.type:
            case "auto" | "none" | "required":
                return with_tools(chat, tools, choice.type, parallel=parallel)
            case "function" if choice.function:
                return with_tools(chat, tools, "required", choice.function.name, parallel=False)
            case "allowed_tools" if choice.allowed_tools:
                names = [tool.function.name for tool in choice.allowed_tools.tools]
                return with_tools(chat, allowed(tools, names), choice.allowed_tools.mode, parallel=parallel)
        raise InvalidRequest(f"`tool_choice.{choice.type}` is missing", f"tool_choice.{choice.type}")


class CompletionBody(Body):
    unsupported = {**OTHER_SERVERS, "tools": ([],)}

    prompt: Inputs
    suffix: str = Field("", description="The text after the answer, which fills in the middle.")
    max_tokens: TokenLimit | None = Field(default=None, description="16 unless an expert says otherwise.")
    logprobs: Annotated[
        Alternatives | None,
        BeforeValidator(lambda value: {False: None, True: 0}[value] if isinstance(value, bool) else value),
    ] = None
    echo: bool = False

    def request(self) -> Request:
        request = self._request(self._prompts(), self.max_tokens, self.logprobs)
        return replace(request, echo=self.echo, defaults=Options(max_tokens=16))

    def _prompts(self) -> tuple[Prompt, ...]:
        if not self.suffix:
            return self.prompt
        texts = [prompt for prompt in self.prompt if isinstance(prompt, str)]
        if self.echo or len(texts) < len(self.prompt):
            raise InvalidRequest("`suffix` can't go with `echo`, or with a prompt of token ids", "suffix")
        return tuple(Infill(text, self.suffix) for text in texts)


class EmbeddingsBody(Fields):
    unsupported = EMBEDDINGS

    model: str = Field("", description="Empty means the first sentence model.")
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, lt=2**31)
    truncate_prompt_tokens: NonzeroLimit | None = Field(
        default=None,
        description="Cuts each input to this many tokens or, with -1, to the model's context.",
    )
    prompt_name: str = Field("", description="One of the model's prompts, to go before each text.")
