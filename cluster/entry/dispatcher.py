"""Gets a job's tokens from whichever plan serves its model, for as long as some plan can."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from cluster.entry.leases import AdapterLeases
from cluster.entry.metrics import RequestMetrics, Stopwatch
from cluster.peers.roster import Roster
from cluster.protocol.errors import Busy, Interrupted, Unavailable
from cluster.protocol.job import Job, Token
from cluster.tasks import wait_at_most
from topology.reconcile import deployments
from topology.state import Model, Plan, PlanId

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_SECONDS = 30  # with the model neither ready nor loading
SHUN_SECONDS = 0.5  # a plan that broke may still be listed. One that still is after this gets another try.


class Dispatcher:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.leases = AdapterLeases(roster)
        self.meters = RequestMetrics()
        self._awaited = Counter[str]()
        self._waiting: list[str] = []
        self._closed = False

    def awaited(self) -> tuple[str, ...]:
        return tuple(sorted(+self._awaited))

    def close(self) -> None:
        self._closed = True
        self._roster.changed.fire()

    async def settled(self, name: str) -> Model:
        """The model, once its precision and context are known."""
        catalog = self._roster.catalog
        catalog.wake(catalog.find(name))
        return await self._wait_for(name, lambda: model if (model := catalog.find(name)).settled else None)

    async def ready(self, model: Model) -> Plan:
        """A plan with the model's draft too. Any other would give the same answers."""

        def look() -> Plan | None:
            plan = self._ready_plan(model, {})
            drafts = {each.ask.draft or "ngram" for each in (model, plan.model)} if plan else ()
            return plan if len(drafts) == 1 else None

        return await self._wait_for(model.name, look)

    async def tokens(self, model: Model, job: Job) -> AsyncGenerator[Token, None]:
        """Each attempt is the same job with the tokens so far added, and draws what the last would have."""
        tokens = list(job.tokens)
        broken = dict[PlanId, float]()
        first = position = job.score_from or len(tokens)
        stopwatch = Stopwatch(self.meters, model.name, len(tokens))
        resumed = False
        adapters = {share.adapter for share in job.mix}
        with self._awaiting(model.name), self.leases.hold(adapters):
            while True:
                plan = await self._wait_for(
                    model.name, lambda: self._ready_plan(model, broken), resuming=bool(broken)
                )
                answered = len(tokens) - len(job.tokens)
                attempt = replace(
                    job,
                    tokens=tuple(tokens),
                    max_tokens=job.max_tokens - answered,
                    answered=answered,
                    score_from=position if position < len(tokens) else 0,
                )
                try:
                    await self.leases.fitted(plan, adapters, patient=bool(broken))
                    async with contextlib.aclosing(
                        self._roster.member(plan.head).generate(plan.id, attempt)
                    ) as new:
                        async for token in new:
                            if token.position != position:
                                raise Interrupted(f"the head sent position {token.position} for {position}")
                            if position == len(tokens):
                                tokens.append(token.id)
                            stopwatch.add(token, resumed)
                            position = position + 1
                            resumed = False
                            yield token
                            if token.finish:
                                return
                except Interrupted as error:
                    log.debug("An answer will resume at position %d: %s", position, error)
                    resumed = True
                except Busy:
                    if position == first:  # an answer that has begun waits its turn
                        raise
                broken[plan.id] = time.monotonic() + SHUN_SECONDS

    def _ready_plan(self, model: Model, broken: dict[PlanId, float]) -> Plan | None:
        plans = [
            deployment.plan
            for deployment in deployments(self._roster.nodes(), model.name)
            if deployment.ready
        ]
        usable = (p for p in plans if p.model.serves_like(model) and broken.get(p.id, 0) < time.monotonic())
        plan = next(usable, None)
        if plan is None and not self._roster.catalog.find(model.name).serves_like(model):
            raise Unavailable(
                f"{model.name} has been loaded again with other settings; send the request again"
            )
        return plan

    @contextlib.contextmanager
    def _awaiting(self, name: str) -> Iterator[None]:
        self._awaited[name] += 1
        try:
            yield
        finally:
            self._awaited[name] -= 1

    async def _wait_for(self, name: str, look: Callable[[], T | None], resuming: bool = False) -> T:
        if not self._closed and (found := look()) is not None:
            return found
        with self._awaiting(name):
            if name not in self._waiting:
                self._roster.announce()
            self._waiting.append(name)
            try:
                deadline = time.monotonic() + PATIENCE_SECONDS
                while self._closed or (found := look()) is None:
                    if self._is_loading(name):
                        deadline = time.monotonic() + PATIENCE_SECONDS
                    self._check(name, time.monotonic() > deadline, resuming)
                    await wait_at_most(self._roster.changed.next(), SHUN_SECONDS)
                return found
            finally:
                self._waiting.remove(name)

    def _is_loading(self, name: str) -> bool:
        """Or about to, once the answers that run with its old settings have ended."""
        model = self._roster.catalog.find(name)
        running = deployments(self._roster.nodes(), name)
        return any(
            not (deployment.ready and deployment.plan.model.serves_like(model)) for deployment in running
        )

    def _check(self, name: str, overdue: bool, resuming: bool) -> None:
        """A model that has run before gets time for its memory to return. One that never has is refused at once."""
        if self._closed:
            raise Unavailable(f"node {self._roster.name} is stopping; send the request to another")
        model = self._roster.catalog.find(name)
        note = self._roster.unplaced(name)
        failed = any(failure.model == name for node in self._roster.nodes() for failure in node.failures)
        if note and (overdue or not (resuming or note.standby or (model.settled and not failed))):
            raise Unavailable(note.text)
        if model.unloaded:
            raise Unavailable(f"{name} was unloaded")
        if overdue:
            raise Unavailable(f"{name} was not placed within {PATIENCE_SECONDS} s; see `ringlet doctor`")
