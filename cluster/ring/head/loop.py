"""The first stage. It also schedules every entry node's jobs, and samples their tokens."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable

from llguidance import LLTokenizer

from cluster.machine.worker import Worker
from cluster.protocol.errors import Busy, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from cluster.ring.head.sampler import Sampler
from cluster.ring.head.scheduler import Scheduler
from cluster.ring.head.sequence import Sequence
from cluster.ring.head.speculation.speculator import Speculator
from cluster.ring.head.verify import Verdict, judge
from cluster.ring.stage import Stage
from cluster.tasks import first_of
from engines.batch import PAGE_TOKENS, Batch
from engines.capabilities import Capabilities
from engines.errors import ModelError
from engines.interface import Shard
from topology.state import Plan

log = logging.getLogger(__name__)

MAX_WAITING = 256
STALL_SECONDS = 300  # with frames out and none back. A slow disk can hold up a stage for minutes.


class Head(Stage):
    def __init__(
        self, plan: Plan, worker: Worker, on_ready: Callable[[], None], vocabulary: Callable[[], LLTokenizer]
    ) -> None:
        """`vocabulary` may block, and is called only for a job with a grammar."""
        super().__init__(plan, 0, worker)
        self.scheduler = Scheduler(plan.pages, len(plan.stages), plan.frame_tokens, Capabilities())
        self.speculator = Speculator(self.scheduler, enabled=False)
        self._room = plan.pages * PAGE_TOKENS  # less than the context only after a loss
        self._used_at = time.monotonic()
        self.ready = False
        self._on_ready = on_ready
        self._vocabulary = vocabulary
        self._vocab_size = 0
        self._capabilities = Capabilities()
        self._choosers: dict[Sequence, Sampler | None] = {}
        self._numbers = itertools.count()
        self._work = asyncio.Event()
        # A queue holds at most a context of tokens, so the head never waits on an entry node.
        self._listeners: dict[Sequence, asyncio.Queue[Token | RequestError]] = {}

    @property
    def active_requests(self) -> int:
        return len(self._listeners)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._listeners else time.monotonic() - self._used_at

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        self._check(job)
        chooser = await self._chooser(job)
        self._check_open()
        sequence = Sequence(job)
        self._choosers[sequence] = chooser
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
            del self._choosers[sequence]
            self.speculator.guesser.forget(sequence)
            self.scheduler.cancel(sequence)
            self._used_at = time.monotonic()
            self._work.set()

    def close(self, reason: str) -> None:
        self.ready = False
        for sequence in list(self._listeners):
            self._tell(sequence, Interrupted(reason))

    def receive(self, frame: Frame) -> None:
        super().receive(frame)
        self.speculator.arrived(time.monotonic())
        self._work.set()

    async def run(self, shard: Shard, capabilities: Capabilities) -> None:
        self.scheduler = Scheduler(
            self.plan.pages, len(self.plan.stages), self.plan.frame_tokens, capabilities
        )
        # Without pages, an engine can't go back to before a wrong guess.
        self.speculator = Speculator(
            self.scheduler, capabilities.paged and self.plan.model.ask.draft != "off"
        )
        await self.outbox.put(Frame(self.plan.id, next(self._numbers), Batch(())))
        await self.inbox.get()
        self.ready = True
        self._vocab_size = shard.vocab_size
        self._capabilities = capabilities
        self._on_ready()
        await first_of(self._turn(shard), self._watch())

    async def _turn(self, shard: Shard) -> None:
        while True:
            self._work.clear()
            # One of each in turn: a frame that is sampled goes out again before the next is sampled.
            returned = not self.inbox.empty()
            if returned:
                await self._record(shard, self.inbox.get_nowait())
            sequence = self.speculator.plan(time.monotonic())
            if sequence:
                await self._draft(sequence)
            elif step := self.scheduler.schedule():
                began = time.monotonic()
                await self._pass_on(shard, Frame(self.plan.id, next(self._numbers), step.batch), step.tokens)
                self.speculator.sent(step, began, time.monotonic())
            elif not returned:
                await self._work.wait()

    async def _draft(self, sequence: Sequence) -> None:
        guesser = self.speculator.guesser
        line = sequence.line()
        began = time.monotonic()
        draft = guesser.draft
        assert draft
        typical = draft.behind(line) <= 2
        try:
            guess = await self._compute(lambda: draft.step(line, sequence.job.sampling))
        except Exception as error:  # answers don't depend on it
            log.warning(
                "The draft model of %s failed, and is no longer used: %s", self.plan.model.name, error
            )
            guesser.draft = None
            return
        if typical:
            guesser.draft_seconds.add(time.monotonic() - began)
        if guess:
            guesser.add_drafted(sequence, guess)

    def _check_open(self) -> None:
        if not self.ready:
            raise Interrupted("the deployment is not ready")
        if len(self.scheduler.waiting) >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests are already waiting for this model; try again shortly")

    def _check(self, job: Job) -> None:
        self._check_open()
        context = self.plan.model.context
        length = len(job.tokens)
        if length <= job.answered or length + job.max_tokens - self._capabilities.embeds > context:
            raise InvalidRequest(f"the job does not fit the context of {context} tokens")
        if job.score_from >= length or not (job.max_tokens or job.score_from):
            raise InvalidRequest("the job asks for no token")
        if job.score_from and self._capabilities.whole_prompt:
            raise InvalidRequest(f"{self.plan.model.name} does not predict its prompt, so it can't score one")
        if length > self._room:
            raise self._outgrown()
        highest = max([*job.tokens, *(bias.token for bias in job.sampling.biases)])
        if highest >= self._vocab_size:
            raise InvalidRequest(f"token {highest} is outside the vocabulary of {self._vocab_size}")

    async def _chooser(self, job: Job) -> Sampler | None:
        if not job.grammar:
            return None if self._capabilities.embeds else Sampler(job)
        try:
            return await asyncio.to_thread(lambda: Sampler(job, self._vocabulary()))
        except (ModelError, OSError, ValueError) as error:
            raise Unavailable(f"the head can't read the tokenizer for a grammar: {error}") from None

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
        spans = list(self.scheduler.in_flight[0].live())
        began = time.monotonic()
        verdicts = {
            s: Verdict(self._choosers[s], range(row, row + span.logit_rows), s.told, s.line(s.told, span.end))
            for s, span, row in spans
            if span.logit_rows and not (frame.error or s.ended or s.spoiled)
        }
        if verdicts:
            await self._compute(lambda: judge(shard, frame.hidden, list(verdicts.values())))
        results = {sequence: verdict.tokens for sequence, verdict in verdicts.items() if not sequence.ended}
        now = time.monotonic()
        self.speculator.returned(results, frame.seconds, now - began, now)
        for sequence, token in self.scheduler.record(results, failed=bool(frame.error)):
            self._tell(sequence, token)
        for sequence, _, _ in spans:
            if sequence.failed:
                fault = verdicts[sequence].fault if sequence in verdicts else None
                self._tell(sequence, fault or RequestError(frame.error))
            elif len(sequence.tokens) > self._room:
                self._tell(sequence, self._outgrown())
                self.scheduler.cancel(sequence)

    def _tell(self, sequence: Sequence, result: Token | RequestError) -> None:
        listener = self._listeners.get(sequence)
        if listener:
            listener.put_nowait(result)
            if isinstance(result, RequestError) or result.finish:
                del self._listeners[sequence]
