"""The head as the event loop sees it: jobs come in from every entry node, and their tokens go back."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from llguidance import LLTokenizer

from cluster.machine.worker import Worker
from cluster.protocol.errors import Busy, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.protocol.job import MAX_WAITING, Job, Token
from cluster.ring.head.loop import HeadLoop, Output
from cluster.ring.head.sampler import Sampler
from cluster.ring.head.sequence import Sequence
from cluster.ring.stage import Send
from engines.errors import ModelError
from topology.state import DeploymentStatus, Plan

STALL_SECONDS = 300  # with frames out and none back. A slow disk can hold up a stage for minutes.


class Head:
    def __init__(
        self,
        plan: Plan,
        worker: Worker,
        send: Send,
        vocabulary: Callable[[], LLTokenizer],
        whole_page_tables: bool = False,
    ) -> None:
        """`vocabulary` may block, and is called only for a job with a grammar."""
        self._plan = plan
        self._vocabulary = vocabulary
        self._opened = asyncio.Event()
        self._closed = False
        self._last_used = time.monotonic()
        # A queue holds at most a context of tokens, so the head never waits on an entry node.
        self._listeners: dict[Sequence, asyncio.Queue[Output]] = {}
        self.loop = HeadLoop(plan, worker, send, self._opened.set, self._deliver, whole_page_tables)

    @property
    def ready(self) -> bool:
        return self._opened.is_set() and not self._closed

    @property
    def active_requests(self) -> int:
        return len(self._listeners)

    def describe(self, status: DeploymentStatus) -> DeploymentStatus:
        """Fills in the figures that only the head knows."""
        pool = self.loop.scheduler.pool
        speculator = self.loop.speculator
        return replace(
            status,
            ready=self.ready,
            active_requests=self.active_requests,
            pages_used=pool.used,
            pages_cached=pool.idle,
            idle_seconds=0 if self._listeners else time.monotonic() - self._last_used,
            waiting=self.loop.waiting,
            lap_seconds=speculator.lap_seconds,
            draft_tokens=speculator.draft_tokens,
            accepted=speculator.accepted,
        )

    async def wait_until_ready(self) -> None:
        await self._opened.wait()

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """Yields the job's tokens. Closing the generator cancels its sequence."""
        self._check_open()
        self._check_job(job)
        sampler = await self._sampler_for(job)
        self._check_open()
        sequence = Sequence(job)
        outputs = self._listeners[sequence] = asyncio.Queue()
        self.loop.add(sequence, sampler)
        try:
            while True:
                output = await outputs.get()
                if isinstance(output, RequestError):
                    raise output
                yield output
                if output.finish:
                    return
        finally:
            self._listeners.pop(sequence, None)
            self.loop.remove(sequence)
            self._last_used = time.monotonic()

    def close(self, reason: str) -> None:
        self._closed = True
        self.loop.deliver_all()
        for sequence in list(self._listeners):
            self._deliver(sequence, Interrupted(reason))

    async def watch_for_stalls(self) -> None:
        """Raises Interrupted once a frame has been away for too long."""
        while True:
            returned = self.loop.frames_returned
            waiting_for_one = bool(self.loop.scheduler.in_flight)
            await asyncio.sleep(STALL_SECONDS)
            if waiting_for_one and self.loop.frames_returned == returned:
                raise Interrupted(f"no frame has returned for {STALL_SECONDS} s")

    def _deliver(self, sequence: Sequence, output: Output) -> None:
        listener = self._listeners.get(sequence)
        if listener:
            listener.put_nowait(output)
            if isinstance(output, RequestError) or output.finish:
                del self._listeners[sequence]

    def _check_open(self) -> None:
        if not self.ready:
            raise Interrupted("the deployment is not ready")
        if self.loop.waiting >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests are already waiting for this model; try again shortly")

    def _check_job(self, job: Job) -> None:
        model = self._plan.model
        capabilities = self.loop.capabilities
        length = len(job.tokens)
        new_positions = 0 if capabilities.embeds else job.max_tokens
        if length <= job.answered or length + new_positions > model.context:
            raise InvalidRequest(f"the job does not fit the context of {model.context} tokens")
        if job.score_from >= length or not (job.max_tokens or job.score_from):
            raise InvalidRequest("the job asks for no token")
        if job.score_from and capabilities.whole_prompt:
            raise InvalidRequest(f"{model.name} does not predict its prompt, so it can't score one")
        if length > self.loop.longest_sequence:
            raise self.loop.too_long()
        highest = max([*job.tokens, *(bias.token for bias in job.sampling.biases)])
        if highest >= self.loop.vocab_size:
            raise InvalidRequest(f"token {highest} is outside the vocabulary of {self.loop.vocab_size}")

    async def _sampler_for(self, job: Job) -> Sampler | None:
        """A sentence model needs none."""
        if not job.grammar:
            return None if self.loop.capabilities.embeds else Sampler(job)
        try:
            return await asyncio.to_thread(lambda: Sampler(job, self._vocabulary()))
        except (ModelError, OSError, ValueError) as error:
            raise Unavailable(f"the head can't read the tokenizer for a grammar: {error}") from None
