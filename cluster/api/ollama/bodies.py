"""Ollama's request bodies, and their translation into a `Request`."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from cluster.api.chats import (
    ANY_OBJECT,
    Function,
    arguments_text,
    chat_of,
    continued,
    with_effort,
    with_tools,
)
from cluster.api.fields import (
    MAX_INPUTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Alternatives,
    Content,
    Effort,
    Fields,
    Json,
    Many,
    Stops,
    joined,
    or_string,
)
from cluster.api.images import image_from
from cluster.api.ollama.context import Context, decode_context
from cluster.api.ollama.durations import KeepAlive
from cluster.api.other_servers import Neutral
from cluster.api.sampling_body import Prompted, SamplingBody
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.infill import Infill
from cluster.protocol.request import Call, Chat, Message, Options, Prompt, Request

DEFAULTS = Options(temperature=0.8, top_k=40, top_p=0.9)
INTEGER_OPTIONS = ("num_predict", "repeat_last_n", "seed", "top_k")
CLAMPED_OPTIONS = {"temperature": (0, 1000), "top_k": (0, 2**31 - 1), "top_p": (0, 1), "min_p": (0, 1)}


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


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class GoFields(Fields):
    """An object as Go decodes it: the case of its keys doesn't matter."""

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name.lower(): field for name, field in value.items() if field is not None}


class ModelOptions(GoFields, SamplingBody):
    # Ollama has no limits of its own on these.
    temperature: float | None = None
    presence_penalty: float | None = Field(default=None, ge=-100, le=100)
    frequency_penalty: float | None = Field(default=None, ge=-100, le=100)
    repetition_penalty: float | None = Field(
        default=None, ge=0, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )

    num_predict: int | None = Field(default=None, description="0 or less means the rest of the context.")
    stop: Stops = []

    @field_validator(*INTEGER_OPTIONS, mode="before")
    @classmethod
    def _truncate(cls, value: Any) -> Any:
        return int(value) if isinstance(value, float) and math.isfinite(value) else value

    @field_validator(*CLAMPED_OPTIONS, mode="before")
    @classmethod
    def _clamp(cls, value: Any, info: ValidationInfo) -> Any:
        if type(value) not in (int, float):
            return value
        lowest, highest = CLAMPED_OPTIONS[info.field_name or ""]
        return min(max(value, lowest), highest)

    @property
    def max_tokens(self) -> int | None:
        return -1 if self.num_predict is not None and self.num_predict <= 0 else self.num_predict


class AnswerBody(GoFields, Prompted):
    unsupported: ClassVar[Neutral] = {"_debug_render_only": (False,)}

    stream: bool = True
    options: ModelOptions = ModelOptions()
    format: AnswerFormat = None
    think: Think = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    keep_alive: KeepAlive = None
    truncate: bool = Field(True, description="Drops the oldest turns of a chat that is beyond the context.")
    chat_template_kwargs: Json = {}

    def _chat(self, messages: list[Message]) -> Chat:
        chat = chat_of(messages, self.chat_template_kwargs)
        return replace(chat, thinking=True) if self.think == "true" else with_effort(chat, self.think)

    def _request(self, prompt: Prompt) -> Request:
        return replace(
            self.start((prompt,), self.options, self.options.max_tokens),
            defaults=DEFAULTS,
            stop=tuple(self.options.stop),
            schema=self.format,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class CalledFunction(GoFields):
    name: str
    arguments: Json = {}


class OllamaCall(GoFields):
    id: str = ""
    function: CalledFunction


class OllamaMessage(GoFields):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: Content = []
    images: Many[str] = Field([], description="Files in base64. They come before the text.")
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
            images=tuple(map(image_from, self.images)),
            name=self.tool_name,
            reasoning=self.thinking,
            calls=calls,
            call_id=self.tool_call_id,
        )


class OllamaFunction(GoFields, Function):
    pass


class OllamaTool(GoFields):
    type: Literal["function", ""] = "function"  # Go sends "" for a field that was never set
    function: OllamaFunction


class OllamaChatBody(AnswerBody):
    messages: Many[OllamaMessage] = Field(
        [], max_length=MAX_MESSAGES, description="None only loads the model."
    )
    tools: Many[OllamaTool] = Field([], max_length=MAX_TOOLS)

    def request(self) -> Request | None:
        if not self.messages:
            return None
        chat = continued(self._chat([message.message() for message in self.messages]))
        return self._request(with_tools(chat, [tool.function.tool() for tool in self.tools]))


class GenerateBody(AnswerBody):
    unsupported = {
        **AnswerBody.unsupported,
        "template": ("",),
        **dict.fromkeys(("width", "height", "steps"), (0,)),  # of an image to draw
    }

    prompt: str = Field("", description="An empty one only loads the model.")
    suffix: str = Field("", description="The text after the answer, which fills in the middle.")
    images: Many[str] = Field([], description="Files in base64. They come before the prompt.")
    system: str = ""
    raw: bool = Field(False, description="Leaves out the chat template.")
    context: Context = Field([], description="That of an earlier reply, whose conversation this continues.")

    def conversation(self) -> list[Message]:
        """Returns the messages of `context`, and then the prompt. A new `system` takes the place of the old."""
        earlier = decode_context(self.context)
        if self.system:
            earlier = [Message("system", self.system), *(each for each in earlier if each.role != "system")]
        return [*earlier, Message("user", self.prompt, images=tuple(map(image_from, self.images)))]

    def request(self, has_template: bool) -> Request | None:
        if self.images and not self.prompt:
            raise InvalidRequest(
                "`images` need a `prompt`, since an empty one only loads the model", "prompt"
            )
        if self.images and (self.raw or self.suffix or not has_template):
            raise InvalidRequest("`images` are not supported without the chat template", "images")
        if self.suffix:  # as in Ollama, such a prompt has no system message
            return self._request(Infill(self.prompt, self.suffix))
        if not self.prompt:
            return None
        if self.raw and (self.system or self.context):
            field = "system" if self.system else "context"
            raise InvalidRequest(
                f"`raw` leaves out the chat template, so it has no place for `{field}`", field
            )
        if self.raw:
            return self._request(self.prompt)
        messages = self.conversation()
        if not has_template:
            texts = (f"{each.content}\n\n" if each.role == "system" else each.content for each in messages)
            return self._request("".join(texts))
        return self._request(self._chat(messages))


class NameBody(GoFields):
    model: str = ""
    name: str = Field("", description="The older form of `model`. Ollama's own client sends both, one empty.")

    @property
    def target(self) -> str:
        return self.model or self.name


class PullBody(NameBody):
    stream: bool = True


class CopyBody(GoFields):
    source: str = Field(min_length=1)
    destination: str


class EmbedBody(NameBody):
    keep_alive: KeepAlive = None
    input: Annotated[
        Many[str], Field(max_length=MAX_INPUTS), or_string(list[str], lambda text: [text] if text else [])
    ] = []
    truncate: bool = True
    dimensions: int = Field(0, ge=0, lt=2**31)


class OldEmbedBody(NameBody):
    keep_alive: KeepAlive = None
    prompt: str = ""
