"""The one definition of the sampling fields and their limits.

`job.Sampling`, `request.Options`, every dialect's body and the experts file all take their fields from here.
To add one, give it a line in `SamplingFields` and a number in the proto's `Sampling`.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Generic, TypeVar, get_args

from cluster.protocol.limits import Limits

T = TypeVar("T")
Unset = TypeVar("Unset")  # None where a field may be left out, and Never where each has a value


@dataclass(frozen=True)
class Accepts:
    """What a user may give for one field."""

    limits: Limits
    in_experts_file: Limits | None = None  # where they differ from a request's
    aliases: tuple[str, ...] = ()  # other names for it in a request
    description: str | None = None  # for /openapi.json


@dataclass(frozen=True)
class SamplingFields(Generic[Unset]):
    temperature: Annotated[float | Unset, Accepts(Limits(ge=0, le=2))] = 1.0  # 0 is greedy
    top_p: Annotated[float | Unset, Accepts(Limits(ge=0, le=1))] = 1.0
    top_k: Annotated[
        int | Unset,
        Accepts(
            Limits(ge=-1, lt=2**31),
            in_experts_file=Limits(ge=0, lt=2**31),
            description="0 and -1 both mean no limit.",
        ),
    ] = 0
    min_p: Annotated[float | Unset, Accepts(Limits(ge=0, le=1))] = 0
    # OpenAI's two penalties count the answer's tokens.
    presence_penalty: Annotated[float | Unset, Accepts(Limits(ge=-2, le=2))] = 0
    frequency_penalty: Annotated[float | Unset, Accepts(Limits(ge=-2, le=2))] = 0
    # transformers' penalty counts the prompt's tokens too. Both 0 and 1 turn it off.
    repetition_penalty: Annotated[
        float | Unset,
        Accepts(Limits(ge=0, le=10), in_experts_file=Limits(gt=0, le=100), aliases=("repeat_penalty",)),
    ] = 1
    seed: Annotated[int | Unset, Accepts(Limits(ge=-(2**63), lt=2**64))] = 0


def always_set(subclass: type[T]) -> type[T]:
    """Gives every inherited sampling field its plain type, for code that reads types. It goes beneath `@dataclass`."""
    for name, number, _ in declared_fields(SamplingFields):
        subclass.__annotations__[name] = number
    return subclass


def unset_by_default(subclass: type[T]) -> type[T]:
    """Makes None the default of every inherited sampling field. It goes beneath `@dataclass`."""
    for field in fields(SamplingFields):
        subclass.__annotations__[field.name] = field.type
        setattr(subclass, field.name, None)
    return subclass


def declared_fields(owner: type) -> list[tuple[str, type, Accepts]]:
    """Lists the name, the type of number and the accepted values of each field of a dataclass."""
    declared = []
    for field in fields(owner):
        number_or_unset, accepts = get_args(field.type)
        declared.append((field.name, get_args(number_or_unset)[0], accepts))
    return declared
