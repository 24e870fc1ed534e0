"""Parses a JSON body into a checked model."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from cluster.api.exchange import CURRENT
from cluster.api.upload import parsed_bytes
from cluster.budget.memory import charge
from cluster.protocol.errors import InvalidRequest

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

MAX_NESTING = 64
INLINE_BYTES = 1 << 14


async def read_body(kind: type[M]) -> M:
    """Parses the current request's body, once its memory has been granted."""
    exchange = CURRENT.get()
    data = exchange.body
    exchange.body = bytearray()
    exchange.body_bytes = len(data)
    charge(await work_on_body(lambda: parsed_bytes(data)))
    return await work_on_body(lambda: parse(data, kind))


async def work_on_body(work: Callable[[], T]) -> T:
    """Does work that grows with the current request's body: off the event loop, unless the body is small."""
    exchange = CURRENT.get()
    if exchange.body_bytes < INLINE_BYTES:
        return work()
    return await exchange.budget.in_thread(exchange.body_bytes, work)


def parse(data: bytes | bytearray, kind: type[M]) -> M:
    try:
        value = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion" not in str(error):
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        raise InvalidRequest(f"the body is nested more than {MAX_NESTING} deep") from None
    if not isinstance(value, dict):
        raise InvalidRequest("the body must be a JSON object")
    check_nesting(value)
    try:
        # Clients send null for whatever they leave unset.
        return kind.model_validate({key: field for key, field in value.items() if field is not None})
    except ValidationError as error:
        raise _explain(error.errors(include_url=False)[0], value) from None


def _explain(fault: ErrorDetails, body: Any) -> InvalidRequest:
    place = _place(fault["loc"], body)
    context = fault.get("ctx", {})
    message = fault["msg"].removeprefix("Value error, ")
    match fault["type"]:
        case "unsupported":
            place.append(context["field"])
        case "literal_error" if isinstance(fault["input"], str):
            message = f"{fault['input'][:40]!r} is not supported, only {context['expected']}"
        case "union_tag_invalid":
            place.append("type")
            message = f"{context['tag'][:40]!r} is not supported, only {context['expected_tags']}"
        case "union_tag_not_found" | "model_type" | "model_attributes_type":
            message = "must be an object" + (" with a `type`" if "discriminator" in context else "")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in place).lstrip(".")
    return InvalidRequest(f"`{path}`: {message}" if path else message, path or None)


def _place(location: tuple[int | str, ...], value: Any) -> list[int | str]:
    """Returns pydantic's path to a fault, less the steps that the caller never wrote, such as a union's tag."""
    place: list[int | str] = []
    for number, step in enumerate(location, 1):
        last = number == len(location)
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        elif not isinstance(value, dict) or not (step in value or last):
            continue
        elif step == value.get("type") and not last and not isinstance(value.get(step), dict):
            continue  # a tag that is also a field's name, as in {"type": "text", "text": "..."}
        else:
            value = value.get(step)
        place.append(step)
    return place


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise InvalidRequest(f"the body is nested more than {MAX_NESTING} deep")
