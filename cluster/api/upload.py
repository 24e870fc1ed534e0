"""Receives a request's body, and works out what parsing it will cost."""

import asyncio
import contextlib

from aiohttp import web

from cluster.budget.memory import current_reservation
from cluster.protocol.errors import Busy, InvalidRequest, TooLarge

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 120
MAX_CONTAINERS = 250_000
MAX_STRINGS = 1_000_000
MAX_VALUES = 2_500_000

# A body's bytes in memory, once it is parsed, checked and translated. One emoji makes a string four times as large.
PER_BYTE = 6
PER_VALUE = 64
PER_CONTAINER = 700


async def receive(request: web.Request) -> bytearray:
    """Reads the body. Until it has all arrived, another request may take its memory."""
    _check_length(request.content_length or 0)
    reservation = current_reservation()
    loop = asyncio.get_running_loop()
    deadline = asyncio.timeout(BODY_SECONDS)
    data = bytearray()

    def expire() -> None:
        with contextlib.suppress(RuntimeError):  # the body has arrived meanwhile
            deadline.reschedule(loop.time())

    try:
        async with deadline:
            reservation.on_preempted = lambda: loop.call_soon_threadsafe(expire)
            async for chunk in request.content.iter_any():
                _check_length(len(data) + len(chunk))
                reservation.grow(len(chunk))
                data += chunk
    except TimeoutError:
        if reservation.closed:
            raise Busy("the body had not arrived when other requests needed its memory; try again") from None
        raise InvalidRequest(f"the body did not arrive within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise InvalidRequest("the body does not match its Content-Encoding or Transfer-Encoding") from None
    finally:
        reservation.on_preempted = None
    return data


def parsed_bytes(data: bytes | bytearray) -> int:
    """Estimates the memory that a JSON body will take, and refuses one with too many values.

    A parser holds the GIL from start to end, so the values are counted first, by the punctuation outside strings.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    _check_count(unescaped.count(b'"') // 2, MAX_STRINGS, "strings")
    punctuation = b"".join(bytes(unescaped).split(b'"')[::2])
    containers = punctuation.count(b"[") + punctuation.count(b"{")
    _check_count(containers, MAX_CONTAINERS, "arrays and objects")
    values = containers + punctuation.count(b",") + punctuation.count(b":")
    _check_count(values, MAX_VALUES, "values")
    return PER_BYTE * len(data) + PER_VALUE * values + PER_CONTAINER * containers


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise TooLarge(f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequest(f"the body has {count:,} JSON {what}, and the limit is {limit:,}")
