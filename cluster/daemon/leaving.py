"""The few seconds in which a node that was told to stop finishes its work."""

import asyncio
import contextlib

from cluster.api.open_requests import OpenRequests
from cluster.control.drain import Drainer
from cluster.peers.roster import Roster

GRACE_SECONDS = 5  # well within the 10 s after which Docker kills
HEARTBEAT_SECONDS = 0.1


async def leave(roster: Roster, drainer: Drainer, requests: OpenRequests) -> None:
    """Drains until no answer needs this node, or the time is up. An idle node returns at once."""

    def is_needed() -> bool:
        return requests.count() > 0 or drainer.is_computing()

    async def ask_again() -> None:
        """Has the peers send their states, since a head's count of answers may be a second old."""
        roster.announce()
        await asyncio.sleep(HEARTBEAT_SECONDS)

    requests.refuse_new(f"node {roster.name} is stopping; send the request to another")
    if is_needed():
        await ask_again()
    if not is_needed():
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GRACE_SECONDS):
            await drainer.drain()
            while is_needed():
                await ask_again()
