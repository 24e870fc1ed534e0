"""OpenAI's request bodies, and their translation into a `Request`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from cluster.errors import InvalidRequest
from cluster.pipeline.request import Chat, Options, Prompt, Request
from cluster.pipeline.request import Message as Turn

MAX_CHOICES = 256

# Fields that would change the answer and aren't implemented, with the values that change nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "min_p": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}


def _content(value: Any) -> Any:
    if not isinstance(value, list):
        return "" if value is None else value
    texts = []
    for part in value:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"parts of type {kind[:40]!r} are not supported, only text")
            case _:
                raise ValueError('each part must be {"type": "text", "text": "..."}')
    return "\n".join(texts)


def _prompts(value: Any) -> tuple[Prompt, ...]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int and token >= 0 for token in item)

    batch = [value] if isinstance(value, str) or is_tokens(value) else value
    if not isinstance(batch, list) or not all(isinstance(item, str) or is_tokens(item) for item in batch):
        raise ValueError("must be a string, a list of token ids, or a list of those")
    return tuple(item if isinstance(item, str) else tuple(item) for item in batch)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_content)] = ""
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None

    def for_template(self) -> Turn:
        return Turn("system" if self.role == "developer" else self.role, self.content, self.name or "")


class StreamOptions(_Strict):
    include_usage: bool | None = False


class Body(_Strict):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1 both mean no limit
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=16)
    stop: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        [], max_length=32
    )
    ignore_eos: bool = False

    def _request(self, prompts: tuple[Prompt, ...], max_tokens: int | None) -> Request:
        for name, value in (self.model_extra or {}).items():
            if (name in NEUTRAL and value not in NEUTRAL[name]) or (
                name == "logprobs" and value is not False
            ):
                raise InvalidRequest(
                    f"`{name}` is not supported, and ignoring it would change the answer", name
                )
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"`prompt` and `n` ask for more than {MAX_CHOICES} answers", "prompt")
        options = Options(
            self.temperature, self.top_p, max(0, self.top_k), seed=self.seed, max_tokens=max_tokens
        )
        return Request(
            prompts,
            options,
            model=self.model,
            samples=self.n,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
        )


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] = {}

    def request(self) -> Request:
        chat = Chat(tuple(message.for_template() for message in self.messages), self.chat_template_kwargs)
        return self._request((chat,), self.max_completion_tokens or self.max_tokens)


class CompletionBody(Body):
    prompt: Annotated[Any, PlainValidator(_prompts)]
    max_tokens: int = Field(16, ge=0)

    def request(self) -> Request:
        return self._request(self.prompt, self.max_tokens)
