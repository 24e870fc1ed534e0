"""A stage runs its layers on each frame and passes it on. It decides nothing."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cluster.machine.worker import Worker
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.ring.average import Average
from engines.backends.devices import is_out_of_memory
from engines.capabilities import MAX_SLOTS, Capabilities
from engines.interface import Shard
from engines.offload.cache import ExpertCache
from topology.state import Plan, StageReport

log = logging.getLogger(__name__)

T = TypeVar("T")


MAX_FAILED_FRAMES = 16  # in a row. One bad request fails two; this many is a broken device.


class NodeFault(Exception):
    """The fault is this node's, so the next plan should do without it."""


class OutOfMemory(Exception):
    """The device has less memory than its budget said."""

    def __init__(self, device: str) -> None:
        super().__init__(f"{device} ran out of memory")
        self.device = device


class Stage:
    def __init__(self, plan: Plan, index: int, worker: Worker) -> None:
        self.plan = plan
        self.index = index
        self.worker = worker
        # Room for every frame that can be in flight, so the ring can't deadlock.
        self.inbox: asyncio.Queue[Frame] = asyncio.Queue(len(plan.stages) + 1)
        self.outbox: asyncio.Queue[Frame] = asyncio.Queue(len(plan.stages) + 1)
        self.loaded = 0.0
        self.token_seconds = Average()
        budget = plan.stages[index].expert_cache
        self.experts = ExpertCache(budget) if budget else None
        self._received = self._frames = self._failed = 0
        self._busy = 0.0
        self._born = time.monotonic()

    def report(self) -> StageReport:
        age = time.monotonic() - self._born
        experts = self.experts
        counts = (experts.hits, experts.misses) if experts else (0, 0)
        return StageReport(
            self.index, self.loaded, self._frames, self._busy, age, self.token_seconds.value, *counts
        )

    def receive(self, frame: Frame) -> None:
        """Page reuse is safe only while every stage sees every frame, in order."""
        if (frame.plan, frame.number) != (self.plan.id, self._received) or self.inbox.full():
            raise Interrupted(f"stage {self.index} got frame {frame.number} of plan {frame.plan} out of turn")
        self._received += 1
        self.inbox.put_nowait(frame)

    async def run(self, shard: Shard, capabilities: Capabilities) -> None:
        while True:
            await self._pass_on(shard, await self.inbox.get())

    async def _pass_on(self, shard: Shard, frame: Frame, tokens: list[int] | None = None) -> None:
        def forward() -> Frame:
            hidden = shard.embed(tokens) if tokens else frame.hidden
            if hidden is None or (not tokens and len(hidden) > self.plan.frame_tokens):
                raise ValueError("the frame has no hidden states, or more than the plan allows")
            if any(
                span.slot >= MAX_SLOTS or span.end > self.plan.model.context for span in frame.batch.spans
            ):
                raise ValueError("the frame names a slot or a position beyond the plan's")
            return replace(frame, hidden=shard.forward(hidden, frame.batch).cpu())

        if frame.batch.spans and not frame.error:
            self._frames += 1
            try:
                before = self._busy
                frame = await self._compute(forward)
                self._failed = 0
                if frame.batch.rows == 1:
                    self.token_seconds.add(self._busy - before)
                if self.index:
                    frame = replace(frame, seconds=frame.seconds + self._busy - before)
            except OutOfMemory:
                raise
            except Exception as error:  # the frame must return, whatever went wrong
                log.exception("Stage %d failed on frame %d", self.index, frame.number)
                self._failed += 1
                if self._failed >= MAX_FAILED_FRAMES:
                    raise NodeFault(f"{self.worker.device.name} keeps failing: {error}") from None
                frame = replace(frame, hidden=None, error=f"stage {self.index} failed: {error}")
        await self.outbox.put(frame)

    async def _compute(self, function: Callable[[], T]) -> T:
        def timed() -> T:
            start = time.monotonic()
            try:
                return function()
            except Exception as error:
                if is_out_of_memory(error):
                    raise OutOfMemory(self.worker.device.name) from None
                raise
            finally:
                self._busy += time.monotonic() - start

        return await self.worker.run(timed)
