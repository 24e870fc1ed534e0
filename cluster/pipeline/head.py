"""The first stage. It also schedules every entry node's jobs, and samples their tokens."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable

from cluster.errors import Busy, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.pipeline.frame import Frame
from cluster.pipeline.job import Job, Token
from cluster.pipeline.sampling import sample
from cluster.pipeline.scheduler import Scheduler, Step
from cluster.pipeline.sequence import Sequence
from cluster.pipeline.stage import OutOfMemory, Stage
from cluster.pipeline.worker import Worker
from cluster.tasks import first_of
from engines.batch import PAGE_TOKENS, Batch
from engines.interface import Shard
from engines.traits import Traits
from topology.state import Plan

log = logging.getLogger(__name__)

MAX_WAITING = 256
STALL_SECONDS = 300  # with frames out and none back. A slow disk can hold up a stage for minutes.


class Head(Stage):
    def __init__(self, plan: Plan, worker: Worker, on_ready: Callable[[], None]) -> None:
        super().__init__(plan, 0, worker)
        self.scheduler = Scheduler(plan.pages, len(plan.stages), plan.frame_tokens, Traits())
        self._room = plan.pages * PAGE_TOKENS  # less than the context only after a loss
        self._used_at = time.monotonic()
        self.ready = False
        self._on_ready = on_ready
        self._vocab_size = 0
        self._numbers = itertools.count()
        self._work = asyncio.Event()
        # A queue holds at most its job's `max_tokens`, so the head never waits on an entry node.
        self._listeners: dict[Sequence, asyncio.Queue[Token | RequestError]] = {}

    @property
    def active_requests(self) -> int:
        return len(self._listeners)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._listeners else time.monotonic() - self._used_at

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        self._check(job)
        sequence = Sequence(job)
        results = self._listeners[sequence] = asyncio.Queue()
        self.scheduler.add(sequence)
        self._work.set()
        try:
            while True:
                result = await results.get()
                if isinstance(result, RequestError):
                    raise result
                yield result
                if result.finish:
                    return
        finally:
            self._listeners.pop(sequence, None)
            self.scheduler.cancel(sequence)
            self._used_at = time.monotonic()
            self._work.set()

    def close(self, reason: str) -> None:
        self.ready = False
        for sequence in list(self._listeners):
            self._tell(sequence, Interrupted(reason))

    def receive(self, frame: Frame) -> None:
        super().receive(frame)
        self._work.set()

    async def run(self, shard: Shard, traits: Traits) -> None:
        self.scheduler = Scheduler(self.plan.pages, len(self.plan.stages), self.plan.frame_tokens, traits)
        await self.outbox.put(Frame(self.plan.id, next(self._numbers), Batch(())))
        await self.inbox.get()
        self.ready, self._vocab_size = True, shard.vocab_size
        self._on_ready()
        await first_of(self._turn(shard), self._watch())

    async def _turn(self, shard: Shard) -> None:
        while True:
            self._work.clear()
            # One of each in turn: a frame that is sampled goes out again before the next is sampled.
            returned = not self.inbox.empty()
            if returned:
                await self._record(shard, self.inbox.get_nowait())
            if step := self.scheduler.schedule():
                await self._pass_on(shard, Frame(self.plan.id, next(self._numbers), step.batch), step.tokens)
            elif not returned:
                await self._work.wait()

    def _check(self, job: Job) -> None:
        if not self.ready:
            raise Interrupted("the deployment is not ready")
        if len(self.scheduler.waiting) >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests are already waiting for this model; try again shortly")
        if len(job.tokens) <= job.answered or not 0 < job.max_tokens <= self.plan.model.context - len(
            job.tokens
        ):
            raise InvalidRequest(f"the job does not fit the context of {self.plan.model.context} tokens")
        if len(job.tokens) > self._room:
            raise self._outgrown()
        if max(job.tokens) >= self._vocab_size:
            raise InvalidRequest(f"token {max(job.tokens)} is outside the vocabulary of {self._vocab_size}")

    def _outgrown(self) -> Unavailable:
        return Unavailable(
            f"since it lost memory, the cluster has room for sequences of only {self._room} tokens. "
            "Bring the lost node back, or add another."
        )

    async def _watch(self) -> None:
        while True:
            oldest = self.scheduler.in_flight[0] if self.scheduler.in_flight else None
            await asyncio.sleep(STALL_SECONDS)
            if oldest and oldest in self.scheduler.in_flight:
                raise Interrupted(f"no frame has returned for {STALL_SECONDS} s")

    async def _record(self, shard: Shard, frame: Frame) -> None:
        step, fault = self.scheduler.in_flight[0], frame.error
        sampled: dict[Sequence, int] = {}
        if not fault and step.sampled():
            try:
                sampled = await self._compute(lambda: _sample(shard, step, frame))
            except OutOfMemory:
                raise
            except Exception as error:  # it costs these sequences, not the deployment
                log.exception("Sampling failed on frame %d", frame.number)
                fault = f"sampling failed: {error}"
        for sequence, token in self.scheduler.record(sampled, failed=bool(fault)):
            self._tell(sequence, token)
            if len(sequence.tokens) > self._room:
                self._tell(sequence, self._outgrown())
                self.scheduler.cancel(sequence)
        for sequence in step.sequences:
            if sequence.failed:
                self._tell(sequence, RequestError(fault or "the model's output is not a number"))

    def _tell(self, sequence: Sequence, result: Token | RequestError) -> None:
        if listener := self._listeners.get(sequence):
            listener.put_nowait(result)
            if isinstance(result, RequestError) or result.finish:
                del self._listeners[sequence]


def _sample(shard: Shard, step: Step, frame: Frame) -> dict[Sequence, int]:
    if frame.hidden is None:
        raise ValueError("the frame returned without hidden states")
    rows = zip(step.sampled(), shard.logits(frame.hidden).numpy(), strict=True)
    drawn = {sequence: sample(logits, sequence.job.sampling, span.end) for (sequence, span), logits in rows}
    return {sequence: token for sequence, token in drawn.items() if token is not None}
