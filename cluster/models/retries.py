"""When to ask the hub or a peer again."""

import contextlib
import email.utils
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from huggingface_hub.utils import parse_ratelimit_headers

from cluster.models.calls import BlockingCall, current_call
from engines.errors import ReadError

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (0.5, 2, 8)
RATE_LIMIT_WAITS = 4  # for one read or look-up
LONGEST_WAIT_SECONDS = 600  # two of the hub's windows
ROUNDING_SECONDS = 1  # the headers count whole seconds


class Transient(ReadError):
    """A failure after which it is worth asking again, though not before `until` if the hub has named a time."""

    def __init__(self, message: str, until: float = 0.0) -> None:
        super().__init__(message)
        self.until = until  # by `time.monotonic`

    @property
    def is_worth_the_wait(self) -> bool:
        return self.until > 0 and self.until - time.monotonic() <= LONGEST_WAIT_SECONDS


def rate_limited(repo: str, until: float) -> Transient:
    seconds = max(0, until - time.monotonic())
    return Transient(
        f"can't download {repo}: the hub's rate limit is reached, and it asks for a wait of {seconds:.0f} s; "
        "try again later, or set HF_TOKEN on this node",
        until,
    )


def wait_warnings(calls: Iterable[BlockingCall]) -> list[str]:
    """Returns what a node's status says while any of those calls waits out the rate limit."""
    seconds = max((call.limited_until for call in calls), default=0) - time.monotonic()
    if seconds <= 0:
        return []
    return [f"It has reached the hub's rate limit, and its downloads go on in {math.ceil(seconds)} s."]


def next_request_at(status: int, headers: Mapping[str, str]) -> float:
    """Returns the time before which an answer asks for no more requests, or 0 if it names none."""
    waits = []
    limit = parse_ratelimit_headers(headers)
    if limit and (limit.remaining == 0 or status == 429):
        waits.append(float(limit.reset_in_seconds))
    retry_after = headers.get("Retry-After", "").strip() if status >= 400 else ""
    if retry_after.isdecimal():
        waits.append(float(retry_after))
    else:
        with contextlib.suppress(ValueError):
            waits.append(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    return time.monotonic() + max(0, *waits) + ROUNDING_SECONDS if waits else 0.0


def retrying(attempt: Callable[[], T], retries: int | None = None) -> T:
    """Repeats an attempt that raises Transient. A wait that the hub asks for doesn't count among the `retries`."""
    call = current_call()
    delays = list(RETRY_SECONDS[:retries])
    waits = 0
    while True:
        call.check()
        try:
            return attempt()
        except Transient as fault:
            seconds = fault.until - time.monotonic()
            if fault.is_worth_the_wait and waits < RATE_LIMIT_WAITS:
                log.warning("Waiting %.0f s for the hub's rate limit", max(0, seconds))
                waits += 1
                call.limited_until = fault.until
            elif delays and not fault.until:
                seconds = delays.pop(0)
            else:
                raise
        call.sleep(seconds)
