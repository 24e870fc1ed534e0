"""Gets a job's tokens from whichever plan serves its model, for as long as some plan can."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot, why_unplaced
from cluster.entry.attempts import Attempts, AttemptTracker
from cluster.entry.balancer import Balancer, prefixes_of, suited
from cluster.entry.leases import AdapterLeases
from cluster.entry.metrics import RequestMetrics, Stopwatch
from cluster.peers.roster import Roster
from cluster.protocol.errors import Busy, Interrupted, InvalidRequest, Unavailable
from cluster.protocol.job import MIN_TOKENS_PROTOCOL, Job, Token
from cluster.protocol.node_api import NodeApi
from cluster.tasks import wait_at_most
from topology.groups import splits_alike
from topology.reconcile import deployments
from topology.state import IDLE, DeploymentStatus, Model, NodeId, NodeState, Plan, PlanId

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_SECONDS = 30  # with the model neither ready nor loading
SHUN_SECONDS = 0.5  # a plan that broke may still be listed. One that still is after this gets another try.
SNAPSHOT_SECONDS = 0.1


class _SharedSnapshot:
    """Every change wakes all the jobs that wait. They share one snapshot, so that many can't stall the event loop."""

    def __init__(self, roster: Roster, snapshot: Snapshot) -> None:
        self._roster = roster
        self._snapshot = snapshot
        self._nodes: list[NodeState] = []
        self._next_change: asyncio.Event | None = None
        self._until = 0.0

    def __call__(self) -> list[NodeState]:
        next_change = self._roster.changed.next()
        if next_change is not self._next_change or time.monotonic() > self._until:
            self._nodes = self._snapshot()
            self._next_change = next_change
            self._until = time.monotonic() + SNAPSHOT_SECONDS
        return self._nodes


class Dispatcher:
    def __init__(
        self,
        roster: Roster,
        catalog: Catalog,
        snapshot: Snapshot,
        api_of: Callable[[NodeId], NodeApi],
        leases: AdapterLeases,
        metrics: RequestMetrics,
    ) -> None:
        self._roster = roster
        self._catalog = catalog
        self._snapshot = _SharedSnapshot(roster, snapshot)
        self._tracker = AttemptTracker(roster, self._snapshot)
        self._balancer = Balancer()
        self._api_of = api_of
        self._leases = leases
        self._metrics = metrics
        # By model: the requests that need it, and those of them that are waiting for a plan.
        self._awaited = Counter[str]()
        self._waiting = Counter[str]()
        self._closed = False

    def awaited(self) -> tuple[str, ...]:
        """Returns the names of the models that this node's requests need."""
        return tuple(sorted(name for name, count in self._awaited.items() if count))

    def close(self) -> None:
        self._closed = True
        self._roster.changed.fire()

    async def settled(self, name: str) -> Model:
        """Wakes the model if it is unloaded, and returns it once its precision and context are known."""

        def look() -> Model | None:
            model = self._catalog.find(name)
            return model if model.settled else None

        self._catalog.wake(self._catalog.find(name))
        return await self._wait_for(name, look)

    async def ready(self, model: Model) -> Plan:
        """Waits for a plan that serves the model with its draft and split, though any other gives the same answers."""

        def look() -> Plan | None:
            plans = [each.plan for each in self._ready_replicas(model, {})]
            drafts = {plan.model.ask.draft or "ngram" for plan in plans}
            if not all(splits_alike(self._snapshot(), plan.model, model) for plan in plans):
                return None
            return plans[0] if drafts == {model.ask.draft or "ngram"} else None

        return await self._wait_for(model.name, look)

    async def tokens(self, model: Model, job: Job) -> AsyncGenerator[Token, None]:
        """Streams the job's tokens, and resumes on the next plan when one breaks.

        Each attempt is the same job with the tokens so far added, and draws what the last would have.
        """
        answer: list[int] = []
        shunned_until: dict[PlanId, float] = {}
        first_position = job.score_from or len(job.tokens)
        attempts = Attempts(model, job, first_position)
        stopwatch = Stopwatch(self._metrics, model.name, len(job.tokens))
        resumed = False
        adapters = {weight.adapter for weight in job.mix}
        prefixes = [] if model.embeds else prefixes_of(model.name, job)

        def look() -> Plan | None:
            self._tracker.check(attempts)
            ready = self._ready_replicas(model, shunned_until)
            if not ready:
                return None
            plan = self._balancer.choose(suited(ready, job, self._snapshot()), prefixes)
            if job.images and self._may_get_encoder_room(plan):
                self._catalog.expect_images(self._catalog.find(model.name))
                return None
            return plan

        with _counting(self._awaited, model.name), self._leases.hold(adapters):
            while True:
                retrying = bool(shunned_until)
                plan = await self._wait_for(model.name, look, resuming=retrying)
                if job.images:
                    self._check_takes_images(plan)
                with self._tracker.following(attempts), self._balancer.sending(plan, prefixes):
                    try:
                        await self._leases.wait_until_loaded(plan, adapters, patient=retrying)
                        if not await self._tracker.begin(attempts, plan):
                            raise Interrupted("the plan has ended")
                        remainder = _remainder(job, answer, attempts.position)
                        self._check_head(plan, remainder)
                        stream = self._api_of(plan.head).generate(plan.id, remainder)
                        async with contextlib.aclosing(stream):
                            async for token in stream:
                                if self._closed:
                                    raise Interrupted("this node is stopping")
                                if token.position != attempts.position:
                                    raise Interrupted(
                                        f"the head sent position {token.position} for {attempts.position}"
                                    )
                                if token.position >= len(job.tokens):
                                    answer.append(token.id)
                                stopwatch.add(token, resumed)
                                self._tracker.advance(attempts)
                                resumed = False
                                yield token
                                if token.finish:
                                    return
                        raise Interrupted("the head broke off the answer")
                    except Interrupted as error:
                        log.debug("An answer will resume at position %d: %s", attempts.position, error)
                        self._tracker.interrupt(attempts, plan, str(error))
                        resumed = True
                    except Busy:
                        # A job that a head has once taken waits its turn.
                        if attempts.position == first_position and not resumed:
                            raise
                shunned_until[plan.id] = time.monotonic() + SHUN_SECONDS

    def _check_head(self, plan: Plan, job: Job) -> None:
        """Refuses a job with a field that the plan's head would pass over."""
        if job.min_tokens <= job.answered:
            return
        for node in self._snapshot():
            if node.id == plan.head and node.protocol < MIN_TOKENS_PROTOCOL:
                raise InvalidRequest(
                    f"`min_tokens` needs a newer Ringlet on node {node.name}, which samples for {plan.model.name}",
                    "min_tokens",
                )

    def _may_get_encoder_room(self, plan: Plan) -> bool:
        """Says whether the plan went without for its speed's sake, and the coordinator would make another."""
        model = plan.model
        if model.holds_encoder or model.gets_images or not model.has_encoder:
            return False
        return all(node.protocol >= 2 for node in self._snapshot())

    def _check_takes_images(self, plan: Plan) -> None:
        """A node of protocol 1 would pass over a job's images, and answer about their bare tokens."""
        for node in self._snapshot():
            if node.id in plan.nodes and node.protocol < 2:
                raise Unavailable(
                    f"node {node.name} holds part of {plan.model.name}, and needs a newer Ringlet for images"
                )

    def _ready_replicas(self, model: Model, shunned_until: dict[PlanId, float]) -> list[DeploymentStatus]:
        ready = []
        for deployment in deployments(self._snapshot(), model.name):
            plan = deployment.plan
            shunned = shunned_until.get(plan.id, 0) >= time.monotonic()
            if deployment.ready and plan.model.serves_like(model) and not shunned:
                ready.append(deployment)
        if not ready and not self._catalog.find(model.name).serves_like(model):
            raise Unavailable(
                f"{model.name} has been loaded again with other settings; send the request again"
            )
        return ready

    async def _wait_for(self, name: str, look: Callable[[], T | None], resuming: bool = False) -> T:
        """Calls `look` after each change until it finds something, or the model can't be waited for."""
        found = None if self._closed else look()
        if found is not None:
            return found
        if not self._waiting[name]:
            self._roster.announce()  # the coordinator may have to make room for it
        deadline = time.monotonic() + PATIENCE_SECONDS
        with _counting(self._awaited, name), _counting(self._waiting, name):
            while found is None:
                if self._is_loading(name):
                    deadline = time.monotonic() + PATIENCE_SECONDS
                self._check(name, overdue=time.monotonic() > deadline, resuming=resuming)
                await wait_at_most(self._roster.changed.next(), SHUN_SECONDS)
                found = None if self._closed else look()
        return found

    def _is_loading(self, name: str) -> bool:
        """Says whether the model is loading, or will once the answers with its old settings have ended."""
        model = self._catalog.find(name)
        running = deployments(self._snapshot(), name)
        return not all(each.ready and each.plan.model.serves_like(model) for each in running)

    def _check(self, name: str, overdue: bool, resuming: bool) -> None:
        """Raises Unavailable if a request should stop waiting for the model.

        A model that has run before gets time for its memory to return. One that never has is refused at once.
        """
        if self._closed:
            raise Unavailable(f"node {self._roster.name} is stopping; send the request to another")
        model = self._catalog.find(name)
        if model.unloaded and model.unload_cause == IDLE:  # its time ran out just as this request came
            self._catalog.wake(model)
            return
        nodes = self._snapshot()
        problem = why_unplaced(nodes, model)
        if problem:
            failed = any(failure.model == name for node in nodes for failure in node.failures)
            may_return = resuming or problem.standby or (model.settled and not failed)
            if overdue or not may_return:
                raise Unavailable(problem.text)
        if model.unloaded:
            raise Unavailable(f"{name} was unloaded")
        if overdue:
            raise Unavailable(f"{name} was not placed within {PATIENCE_SECONDS} s; see `ringlet doctor`")


def _remainder(job: Job, answer: list[int], position: int) -> Job:
    """Returns the job that goes on from `position`, after the answer so far."""
    return replace(
        job,
        tokens=job.tokens + tuple(answer),
        max_tokens=job.max_tokens - len(answer),
        answered=len(answer),
        score_from=position if position < len(job.tokens) else 0,
    )


@contextlib.contextmanager
def _counting(counts: Counter[str], name: str) -> Iterator[None]:
    counts[name] += 1
    try:
        yield
    finally:
        counts[name] -= 1
