"""What the dialects' request bodies have in common."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Options, Prompt, Request
from cluster.protocol.sampling import Accepts, SamplingFields, declared_fields

T = TypeVar("T")
Json = dict[str, Any]
Neutral = Mapping[str, tuple[Any, ...]]

MAX_ANSWERS = 256
MAX_INPUTS = 2048
MAX_MESSAGES = 10_000
MAX_STOPS = 32

Many = Annotated[list[T], Field(fail_fast=True)]  # a million wrong items make one error, not a million
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Samples = Annotated[int, Field(ge=1, le=16)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Fields(BaseModel):
    """An object in a request. A null is a field left out, and unknown fields pass."""

    model_config = ConfigDict(strict=True)

    # The fields that would change the answer and aren't implemented, with the values that change nothing.
    unsupported: ClassVar[Neutral] = {}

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
        return given


class Choices(Fields):
    n: Samples = 1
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
Stops = Annotated[Many[str], Field(max_length=MAX_STOPS), or_string(list[str], lambda text: [text])]
Inputs = Annotated[
    tuple[str | tuple[int, ...], ...],
    PlainValidator(_inputs, json_schema_input_type=str | list[TokenId] | list[str | list[TokenId]]),
]

# Sampling and decoding fields of vLLM and llama.cpp, which clients written for those may send.
OTHER_SERVERS: Neutral = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "dry_multiplier": (0,),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "min_new_tokens": (0,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "tfs_z": (1,),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}


def _sampling_field(name: str, number: type, accepts: Accepts) -> Any:
    names = AliasChoices(name, *accepts.aliases) if accepts.aliases else None
    field = Field(None, validation_alias=names, description=accepts.description, **vars(accepts.limits))
    return number | None, field


_SAMPLING_FIELDS = {
    name: _sampling_field(name, number, accepts) for name, number, accepts in declared_fields(SamplingFields)
}

if TYPE_CHECKING:  # a type checker can't follow a base class that is built at run time
    _WithSamplingFields = Fields
else:
    _WithSamplingFields = create_model("_WithSamplingFields", __base__=Fields, **_SAMPLING_FIELDS)


class SamplingBody(_WithSamplingFields):
    unsupported = OTHER_SERVERS

    ignore_eos: bool = False

    def sampling(self, max_tokens: int | None = None) -> Options:
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if given["top_k"] == -1:
            given["top_k"] = 0
        return Options(**given, max_tokens=max_tokens)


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

    def address(self, prompts: tuple[Prompt, ...], options: Options) -> Request:
        """Starts a request. The dialect adds the rest with `dataclasses.replace`."""
        return Request(
            prompts,
            options,
            model=self.target,
            experts=None if self.experts is None else tuple(self.experts),
            top_experts=self.top_experts,
        )


def check_answers(prompts: int, samples: int) -> None:
    if prompts * samples > MAX_ANSWERS:
        raise InvalidRequest(f"`prompt` and `n` ask for more than {MAX_ANSWERS} answers", "prompt")
