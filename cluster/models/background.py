"""Fetches and converts weights that no answer waits for, in a small share of the time while answers run.

The node that wants the weights asks for each piece, so its pauses spare the link and the sending node too.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence

from cluster.models.calls import current_call
from cluster.models.repository import ModelRepository
from topology.reconcile import deployments
from topology.state import NodeState

PAUSE_FACTOR = 15  # a piece of work is followed by a pause of this many times its own time
LONGEST_PAUSE_SECONDS = 30
POLL_SECONDS = 0.1
QUIET_SECONDS = 2  # after an answer. A head's state is a heartbeat old, and so may miss a short answer whole.


def answers_come_first(nodes: Sequence[NodeState]) -> bool:
    """Says whether answers run anywhere, unless this node, the first, is loading: that may need the same parts."""
    if any(report.loaded < 1 for deployment in nodes[0].deployments for report in deployment.stages):
        return False
    return any(
        head.active_requests or (head.ready and head.idle_seconds < QUIET_SECONDS)
        for head in deployments(nodes)
    )


class _Pacer:
    """Paces one blocking call."""

    def __init__(self) -> None:
        self.yielding = threading.Event()
        self._began = 0.0  # the present piece of work

    def run(self, work: Callable[[], None]) -> None:
        current_call().pacer = self
        self._began = time.monotonic()
        work()
        self.pause()

    def is_yielding(self) -> bool:
        return self.yielding.is_set()

    def pause(self) -> None:
        """It ends early once no answer runs."""
        left = min(PAUSE_FACTOR * (time.monotonic() - self._began), LONGEST_PAUSE_SECONDS)
        while left > 0 and self.is_yielding():
            current_call().sleep(min(left, POLL_SECONDS))
            left -= POLL_SECONDS
        self._began = time.monotonic()


class BackgroundWork:
    def __init__(self, repository: ModelRepository, snapshot: Callable[[], Sequence[NodeState]]) -> None:
        self._repository = repository
        self._snapshot = snapshot

    async def run(self, work: Callable[[], None]) -> None:
        """Calls a function that blocks, with pauses between the pieces that it reads, and at its end."""
        pacer = _Pacer()
        working = asyncio.create_task(self._repository.run(pacer.run, work))
        try:
            while not working.done():
                if answers_come_first(self._snapshot()):
                    pacer.yielding.set()
                else:
                    pacer.yielding.clear()
                await asyncio.wait([working], timeout=POLL_SECONDS)
        finally:
            working.cancel()
        working.result()
