"""The one request type that every API dialect translates to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Schema = Mapping[str, Any]  # a JSON Schema


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    id: str  # empty in a dialect that has none
    name: str
    arguments: str  # JSON, as far as the model wrote it


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str = ""  # of the speaker, or of the tool whose result this is
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool's result answers


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str = ""  # with "required": the one tool to call
    parallel_calls: bool = True
    continues: bool = False  # the last message is the assistant's, and the answer goes on from it
    thinking: bool | None = None  # None leaves it to the template
    effort: str = ""  # of reasoning: "low", "medium" or "high"


Prompt = Chat | str | tuple[int, ...]


@dataclass(frozen=True)
class Options:
    """How to sample. None is what the caller left out. `job.Sampling` explains the fields."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 is no limit
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None

    def over(self, defaults: "Options") -> "Options":
        given = {name: value for name, value in vars(self).items() if value is not None}
        return Options(**vars(defaults) | given)


@dataclass(frozen=True)
class Request:
    prompts: tuple[Prompt, ...]
    options: Options = Options()
    defaults: Options = Options()  # the dialect's. An expert's come before them.
    model: str = ""  # a model, an alias or an adapter; empty for the cluster's default
    samples: int = 1  # answers to each prompt
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    biases: Mapping[int, float] = field(default_factory=dict)
    schema: Schema | None = None  # the answer is JSON that follows it
    logprobs: int | None = None  # how many alternatives to report beside each token's own logprob
    echo: bool = False  # the prompt comes first, as `Echo`
    experts: tuple[str, ...] | None = None  # the adapters to route among; None for the experts file's
    top_experts: int = 1
