"""Ollama's request bodies, and their translation into a `Request`."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from cluster.api.chats import (
    ANY_OBJECT,
    FunctionTool,
    arguments_text,
    chat_of,
    continued,
    with_effort,
    with_tools,
)
from cluster.api.fields import (
    MAX_INPUTS,
    MAX_MESSAGES,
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
from cluster.protocol.request import Call, Chat, Message, Options, Prompt, Request

DEFAULTS = Options(temperature=0.8, top_k=40, top_p=0.9)


def _format(value: Any) -> Any:
    if isinstance(value, str) and value not in ("", "json"):
        raise ValueError('must be "json" or a JSON Schema')
    return {"": None, "json": ANY_OBJECT}[value] if isinstance(value, str) else value


def _think(value: Any) -> Any:
    return {True: "true", False: "none"}[value] if isinstance(value, bool) else value


AnswerFormat = Annotated[
    Json | None, BeforeValidator(_format, json_schema_input_type=Literal["", "json"] | Json)
]
Think = Annotated[
    Literal["true", Effort] | None, BeforeValidator(_think, json_schema_input_type=bool | Effort)
]


class ModelOptions(SamplingBody):
    num_predict: int = Field(default=-1, description="0 or less means the rest of the context.")
    repeat_last_n: int = Field(
        default=-1, description="0 turns the penalty off. Any other value means every token."
    )
    stop: Stops = []

    def options(self) -> Options:
        given = self.sampling(self.num_predict if self.num_predict > 0 else None)
        return replace(
            given,
            seed=None if given.seed == -1 else given.seed,
            repetition_penalty=given.repetition_penalty if self.repeat_last_n else 1,
        )


class AnswerBody(Addressed):
    stream: bool = True
    options: ModelOptions = ModelOptions()
    format: AnswerFormat = None
    think: Think = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    keep_alive: float | str | None = Field(
        default=None, description="0, with nothing to answer, unloads the model."
    )
    chat_template_kwargs: Json = {}

    @property
    def unloads(self) -> bool:
        return self.keep_alive is not None and bool(
            re.fullmatch(r"0+(\.0*)?(ms|[smh])?", str(self.keep_alive))
        )

    def _chat(self, messages: list[Message]) -> Chat:
        chat = chat_of(messages, self.chat_template_kwargs)
        return replace(chat, thinking=True) if self.think == "true" else with_effort(chat, self.think)

    def _request(self, prompt: Prompt) -> Request:
        return replace(
            self.address((prompt,), self.options.options()),
            defaults=DEFAULTS,
            stop=tuple(self.options.stop),
            ignore_eos=self.options.ignore_eos,
            schema=self.format,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class CalledFunction(Fields):
    name: str
    arguments: Json = {}


class OllamaCall(Fields):
    id: str = ""
    function: CalledFunction


class OllamaMessage(Fields):
    unsupported = {"images": ([],)}

    role: Literal["system", "user", "assistant", "tool"]
    content: Content = []
    thinking: str = ""
    tool_calls: Many[OllamaCall] = []
    tool_name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""

    def message(self) -> Message:
        calls = tuple(
            Call(c.id, c.function.name, arguments_text(c.function.arguments)) for c in self.tool_calls
        )
        return Message(
            role=self.role,
            content=joined(self.content),
            name=self.tool_name,
            reasoning=self.thinking,
            calls=calls,
            call_id=self.tool_call_id,
        )


class OllamaChatBody(AnswerBody):
    messages: Many[OllamaMessage] = Field(
        [], max_length=MAX_MESSAGES, description="None only loads the model."
    )
    tools: Many[FunctionTool] = []

    def request(self) -> Request | None:
        if not self.messages:
            return None
        chat = continued(self._chat([message.message() for message in self.messages]))
        return self._request(with_tools(chat, [tool.function.tool() for tool in self.tools]))


class GenerateBody(AnswerBody):
    unsupported = {"context": ([],), "images": ([],), "suffix": ("",), "template": ("",)}

    prompt: str = Field("", description="An empty one only loads the model.")
    system: str = ""
    raw: bool = Field(False, description="Leaves out the chat template.")

    def request(self, has_template: bool) -> Request | None:
        if not self.prompt:
            return None
        if self.raw:
            return self._request(self.prompt)
        if not has_template:
            return self._request(f"{self.system}\n\n{self.prompt}" if self.system else self.prompt)
        system = [Message("system", self.system)] if self.system else []
        return self._request(self._chat([*system, Message("user", self.prompt)]))


class NameBody(Fields):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))


class EmbedBody(NameBody):
    input: Annotated[
        Many[str], Field(max_length=MAX_INPUTS), or_string(list[str], lambda text: [text] if text else [])
    ] = []
    truncate: bool = True
    dimensions: int = Field(0, ge=0, lt=2**31)


class OldEmbedBody(NameBody):
    prompt: str = ""
