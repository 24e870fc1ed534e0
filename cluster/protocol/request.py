"""The one request type that every API dialect translates to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from cluster.protocol.constraint import Constraint, LineLimits
from cluster.protocol.infill import Infill
from cluster.protocol.limits import Limits
from cluster.protocol.sampling import Accepts, SamplingFields, unset_by_default

Schema = Mapping[str, Any]  # a JSON Schema

NO_LIMIT = 2**31 - 1  # as `max_tokens`: the rest of the context, whatever the defaults say


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False  # even a call that the model chooses to make follows `parameters`


@dataclass(frozen=True)
class Call:
    """A call of a tool that the assistant made earlier."""

    id: str  # empty in a dialect that has none
    name: str
    arguments: str  # JSON, as far as the model wrote it


@dataclass(frozen=True)
class Image:
    """An image's file, not yet decoded."""

    data: bytes = field(default=b"", repr=False)
    digest: str = ""  # of `data`
    offset: int = 0  # how many characters of its message's content come before it
    fault: str = ""  # why there is no data. It completes a sentence, as in "is not valid base64".


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str = ""  # of the speaker, or of the tool whose result this is
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool's result answers
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Chat:
    """A prompt that the model's chat template has yet to render."""

    messages: tuple[Message, ...]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str = ""  # with "required": the one tool to call
    parallel_calls: bool = True
    continues: bool = False  # the last message is the assistant's, and the answer goes on from it
    thinking: bool | None = None  # None leaves it to the template
    effort: str = ""  # of reasoning: "low", "medium" or "high"

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]


Prompt = Chat | Infill | str | tuple[int, ...]


@dataclass(frozen=True)
@unset_by_default
class Options(SamplingFields[None]):
    """The sampling fields as a caller gave them. One that was left out is None."""

    max_tokens: Annotated[int | None, Accepts(Limits(ge=1))] = None  # each dialect has limits of its own

    def over(self, defaults: "Options") -> "Options":
        """Returns these options, with `defaults` for those that were left out."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return Options(**vars(defaults) | given)


@dataclass(frozen=True)
class Request:
    """What a client asks for, whichever dialect it spoke."""

    prompts: tuple[Prompt, ...]
    options: Options = Options()
    defaults: Options = Options()  # the dialect's. An adapter's come before them.
    model: str = ""  # a model, an alias or an adapter; empty for the cluster's default
    samples: int = 1  # answers to each prompt
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()  # beside the model's own
    line_limits: LineLimits | None = None
    min_tokens: int = 0  # no stop token or stop string ends a shorter answer
    ignore_eos: bool = False
    biases: Mapping[int, float] = field(default_factory=dict)
    schema: Schema | None = None  # the answer is JSON that follows it
    constraint: Constraint | None = None  # in place of `schema`
    logprobs: int | None = None  # how many alternatives to report beside each token's own logprob
    add_special_tokens: bool | None = None  # None adds them to a text, and not to a chat
    echo: bool = False  # the prompt comes first, as `Echo`
    experts: tuple[str, ...] | None = None  # the adapters to route among; None for the experts file's
    top_experts: int = 1

    @property
    def constrained(self) -> bool:
        return self.schema is not None or self.constraint is not None
