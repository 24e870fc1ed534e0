"""Reads a JSON body, within limits, into a checked model."""

import asyncio
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from cluster.errors import InvalidRequest, TooLarge

M = TypeVar("M", bound=BaseModel)

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 120
MAX_NESTING = 64
INLINE_BYTES = 1 << 16  # a larger body is checked off the event loop


async def read_body(request: web.Request, kind: type[M]) -> M:
    too_large = TooLarge(f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.content.iter_any():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise InvalidRequest(f"the body did not arrive within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise InvalidRequest("the body does not match its Content-Encoding or Transfer-Encoding") from None
    return parse(data, kind) if len(data) < INLINE_BYTES else await asyncio.to_thread(parse, data, kind)


def parse(data: bytes | bytearray, kind: type[M]) -> M:
    try:
        value = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion" not in str(error):
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        raise InvalidRequest(f"the body is nested more than {MAX_NESTING} deep") from None
    if not isinstance(value, dict):
        raise InvalidRequest("the body must be a JSON object")
    _check_nesting(value)
    try:
        # Clients send null for whatever they leave unset.
        return kind.model_validate({key: field for key, field in value.items() if field is not None})
    except ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(
            "."
        )
        raise InvalidRequest(f"`{path}`: {fault['msg'].removeprefix('Value error, ')}", path) from None


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise InvalidRequest(f"the body is nested more than {MAX_NESTING} deep")
