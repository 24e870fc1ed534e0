"""The head as the event loop sees it: jobs come in from every entry node, and their tokens go back."""

import asyncio
import contextlib
import functools
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from llguidance import LLTokenizer

from cluster.machine.worker import Worker
from cluster.protocol.errors import Busy, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.protocol.job import MAX_WAITING, Job, Token
from cluster.ring.head.image_positions import check_images
from cluster.ring.head.loop import HeadLoop, Output
from cluster.ring.head.sampler import Sampler
from cluster.ring.head.sequence import Sequence
from cluster.ring.lasting.finder import KvFinder
from cluster.ring.lasting.restorer import Restorer
from cluster.ring.stage import Send
from cluster.tasks import sleep_awake
from engines.errors import ModelError
from topology.state import DeploymentStatus, Plan

# With frames out and none back. A device that hangs is noticed sooner by its own node, if that has a watchdog.
STALL_SECONDS = 300
OFFLOADED_STALL_SECONDS = 3600  # one frame may read every expert from a slow disk
STALL_LOOKS = 30
LIGHT_JOB = 1024  # tokens and biases. A job with more is checked and given its sampler off the event loop.
GRAMMAR_THREADS = 2
MAX_BACKLOG = 1 << 16  # a job's tokens and their alternatives, which its entry node has yet to take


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
        # Grammars have threads of their own, so that they hold up no job without one.
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammars")
        self._job_thread = ThreadPoolExecutor(1, "jobs")
        self._grammar_turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._preparing = 0
        self._restorer: Restorer | None = None
        self._listeners: dict[Sequence, asyncio.Queue[Output]] = {}
        self.loop = HeadLoop(plan, worker, send, self._opened.set, self._deliver, whole_page_tables)

    @property
    def ready(self) -> bool:
        return self._opened.is_set() and not self._closed

    @property
    def active_requests(self) -> int:
        return len(self._listeners) + self._preparing

    def restore_from(self, finder: KvFinder) -> None:
        """From now on, a job first has its stored prefix brought into the prefix cache."""
        self._restorer = Restorer(finder, self.loop)

    async def review_stores(self) -> None:
        """Keeps ended sequences' KV lasting. It never returns."""
        await (self._restorer.review() if self._restorer else asyncio.Future())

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
            idle_seconds=0 if self.active_requests else time.monotonic() - self._last_used,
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
        is_light = not job.grammar and len(job.tokens) + len(job.sampling.biases) <= LIGHT_JOB
        sampler = self._prepare(job) if is_light else await self._prepare_on_a_thread(job)
        sequence = Sequence(job)
        await self._restore(sequence, is_light)
        self._check_open()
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
            if self._restorer:
                self._restorer.review_later(sequence.request, sequence.known_page_keys())

    def close(self, reason: str) -> None:
        self._closed = True
        if self._restorer:
            self._restorer.close()
        self._grammar_threads.shutdown(wait=False)
        self._job_thread.shutdown(wait=False)
        self.loop.deliver_all()
        for sequence in list(self._listeners):
            self._deliver(sequence, Interrupted(reason))

    async def watch_for_stalls(self) -> None:
        """Raises Interrupted once a frame has been away for too long."""
        limit = OFFLOADED_STALL_SECONDS if self._plan.offloaded else STALL_SECONDS
        stalled = 0.0
        while stalled < limit:
            returned = self.loop.frames_returned
            # While an image is encoded, frames that have returned wait their turn.
            waiting_for_one = bool(self.loop.scheduler.in_flight) and not self.loop.images.busy
            seconds = await sleep_awake(limit / STALL_LOOKS)
            stalled = stalled + seconds if waiting_for_one and self.loop.frames_returned == returned else 0
        raise Interrupted(f"no frame has returned for {limit} s")

    def _deliver(self, sequence: Sequence, output: Output) -> None:
        """The head never waits on an entry node. One that falls far behind sends the job again when it catches up."""
        listener = self._listeners.get(sequence)
        if listener is None:
            return
        listener.put_nowait(output)
        if isinstance(output, RequestError) or output.finish:
            del self._listeners[sequence]
        elif listener.qsize() * (1 + sequence.job.alternatives) >= MAX_BACKLOG:
            listener.put_nowait(Busy("the answer is not being read"))
            del self._listeners[sequence]
            self.loop.remove(sequence)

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
        check_images(job)
        highest = max(max(job.tokens), job.sampling.biases.highest_token)
        if highest >= self.loop.vocab_size:
            raise InvalidRequest(f"token {highest} is outside the vocabulary of {self.loop.vocab_size}")

    async def _restore(self, sequence: Sequence, is_light: bool) -> None:
        if self._restorer is None:
            return
        find_keys = functools.partial(sequence.reusable_keys, self.loop.capabilities.recompute_after)
        self._preparing += 1
        try:
            await self._restorer.restore(find_keys() if is_light else await asyncio.to_thread(find_keys))
        finally:
            self._preparing -= 1

    async def _prepare_on_a_thread(self, job: Job) -> Sampler | None:
        """If the caller leaves before its turn, nothing is done. The jobs of one grammar take one thread at most."""
        if self._preparing >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests are already being prepared for this model; try again shortly")
        threads = self._grammar_threads if job.grammar else self._job_thread
        turn = self._grammar_turns.setdefault(job.grammar, asyncio.Lock()) if job.grammar else None
        self._preparing += 1
        try:
            async with turn or contextlib.nullcontext():
                self._check_open()
                return await asyncio.wrap_future(threads.submit(self._prepare, job))
        finally:
            self._preparing -= 1

    def _prepare(self, job: Job) -> Sampler | None:
        """Checks the job, and makes its sampler. A sentence model needs none."""
        if self._closed:
            raise Interrupted("the plan has ended")
        self._check_job(job)
        if not job.grammar:
            return None if self.loop.capabilities.embeds else Sampler(job)
        try:
            return Sampler(job, self._vocabulary())
        except (ModelError, OSError, ValueError) as error:
            raise Unavailable(f"the head can't read the tokenizer for a grammar: {error}") from None
