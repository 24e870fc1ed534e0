"""Decides how long to wait for a heartbeat's answer.

A late answer has three causes, and only the first is a loss:

- The peer is frozen, dead or cut off.
- Its event loop is busy. gRPC's own threads need neither that loop nor the GIL, so they still accept a new
  connection. That tells the two apart, and a peer of any version does it.
- This node was stalled or frozen, and has yet to read the answer. So only the time in which it ran counts.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import NoReturn

from cluster.protocol.errors import Interrupted
from cluster.tasks import stop_all

LATE_SECONDS = 1  # after this, the peer must show that its process runs
SILENT_SECONDS = 4  # without an answer or a new connection
STUCK_SECONDS = 30  # without an answer, though it accepts connections
TICK_SECONDS = 0.25


class Unanswered(Interrupted):
    """A call to a peer failed. `reason` says how, for the log."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"node {name} was lost")
        self.reason = reason


async def watch_for_silence(name: str, connect: Callable[[], Awaitable[None]]) -> NoReturn:
    """Raises Unanswered once a heartbeat has had its time. `connect` returns if the peer accepts a connection.

    It counts ticks and reads no clock, so a stall of any length here takes one tick from the peer.
    """
    probe: asyncio.Future[None] | None = None
    silent_ticks = 0
    try:
        for _ in range(_ticks(STUCK_SECONDS)):
            await asyncio.sleep(TICK_SECONDS)
            silent_ticks += 1
            if probe and probe.done():
                probe.result()
                probe = None
                silent_ticks = 0
            if silent_ticks == _ticks(LATE_SECONDS):
                probe = asyncio.ensure_future(connect())
            if silent_ticks == _ticks(SILENT_SECONDS):
                raise Unanswered(name, f"it was silent for {SILENT_SECONDS} s")
        raise Unanswered(name, f"its process runs, but it answered no heartbeat for {STUCK_SECONDS} s")
    finally:
        if probe:
            await stop_all([probe])


def _ticks(seconds: float) -> int:
    return math.ceil(seconds / TICK_SECONDS)
