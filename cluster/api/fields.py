"""What the dialects' request bodies have in common."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from cluster.api.other_servers import Neutral
from cluster.protocol.errors import InvalidRequest

T = TypeVar("T")
Json = dict[str, Any]

MAX_ANSWERS = 256
MAX_INPUTS = 2048
MAX_MESSAGES = 10_000
MAX_STOPS = 32
MAX_STOP_LENGTH = 4096
MAX_TOOLS = 16_384
MAX_TOOL_NAME = 256
SLICE = 1024  # entries of a mapping

Many = Annotated[list[T], Field(fail_fast=True)]  # a million wrong items make one error, not a million
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
ToolName = Annotated[str, Field(min_length=1, max_length=MAX_TOOL_NAME)]
Samples = Annotated[int, Field(ge=1, le=16)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _in_slices(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Does for a mapping what `fail_fast` does for a list, which not every pydantic that we support can."""
    if not isinstance(value, dict):
        return validate(value)
    checked = {}
    entries = iter(value.items())
    for _ in range(0, len(value), SLICE):
        checked.update(validate(dict(itertools.islice(entries, SLICE))))
    return checked


IN_SLICES = WrapValidator(_in_slices)
Strings = Annotated[dict[str, str], IN_SLICES]


class Fields(BaseModel):
    """An object in a request. A null is a field left out, and unknown fields pass."""

    model_config = ConfigDict(strict=True)

    # The fields that would change the answer and aren't implemented, with the values that change nothing.
    unsupported: ClassVar[Neutral] = {}
    # Other names of fields, each with its usual name. If a request gives both, they must agree.
    synonyms: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = {name: field for name, field in value.items() if field is not None}
        for name, neutral in cls.unsupported.items():
            if name in given and given[name] not in neutral:
                raise PydanticCustomError(
                    "unsupported", "not supported, and ignoring it would change the answer", {"field": name}
                )
        for name, usual in cls.synonyms.items():
            if name in given and usual in given and given[name] != given[usual]:
                raise PydanticCustomError("unsupported", f"contradicts `{usual}`", {"field": name})
        return given


class Choices(Fields):
    n: Samples = Field(default=1, validation_alias=AliasChoices("n", "n_cmpl"))
    best_of: int = Field(default=1, description="Only 1, or the same as `n`.")

    def samples(self) -> int:
        if self.best_of not in (1, self.n):
            raise InvalidRequest("`best_of` is not supported; ask for `n` answers and choose one", "best_of")
        return self.n


def or_string(full: Any, expand: Callable[[str], Any]) -> BeforeValidator:
    """Lets a string stand for a value of type `full`. Unlike a union, it reports one error, at its true place."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value, json_schema_input_type=str | full
    )


def one_text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def joined(parts: Iterable[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def _inputs(value: Any) -> tuple[str | tuple[int, ...], ...]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int and 0 <= token < 2**31 for token in item)

    inputs = [value] if isinstance(value, str) or is_tokens(value) else value
    if not isinstance(inputs, list) or not all(isinstance(item, str) or is_tokens(item) for item in inputs):
        raise ValueError("must be a string, a list of token ids, or a list of those")
    if len(inputs) > MAX_INPUTS:
        raise ValueError(f"has {len(inputs)} items, and the limit is {MAX_INPUTS}")
    return tuple(item if isinstance(item, str) else tuple(item) for item in inputs)


Content = Annotated[Many[TextPart], or_string(list[TextPart], one_text)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Many[Stop], Field(max_length=MAX_STOPS), or_string(list[str], lambda text: [text])]
Inputs = Annotated[
    tuple[str | tuple[int, ...], ...],
    PlainValidator(_inputs, json_schema_input_type=str | list[TokenId] | list[str | list[TokenId]]),
]


class Addressed(Fields):
    """Says who answers: a model, and any of its adapters."""

    model: str = Field("", description="A model, an alias or an adapter. Empty means the default model.")
    adapter_name: str = Field("", description="An adapter, in place of `model`.")
    experts: Many[str] | None = Field(
        default=None, max_length=1024, description="The adapters to route among."
    )
    top_experts: int = Field(default=1, ge=1, le=1024, description="How many of the best to mix.")

    @property
    def target(self) -> str:
        return self.adapter_name or self.model


def check_answers(prompts: int, samples: int) -> None:
    if prompts * samples > MAX_ANSWERS:
        raise InvalidRequest(f"`prompt` and `n` ask for more than {MAX_ANSWERS} answers", "prompt")
