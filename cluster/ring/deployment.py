"""This node's part in one plan, from its reservation to its end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping

from llguidance import LLTokenizer

from cluster.adapters.loader import AdapterLoader
from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.models.weights import Weights
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.ring.head.loop import Head
from cluster.ring.head.speculation.loading import load_draft
from cluster.ring.stage import NodeFault, OutOfMemory, Stage
from cluster.tasks import drain, first_of
from engines.backends.devices import is_out_of_memory
from engines.errors import ModelError
from engines.interface import Shard, shard_parts
from topology.state import DeploymentStatus, Plan

log = logging.getLogger(__name__)

RESERVATION_SECONDS = 10


class Deployment:
    def __init__(
        self,
        plan: Plan,
        workers: Mapping[str, Worker],
        repository: ModelRepository,
        roster: Roster,
        adapter_loader: AdapterLoader,
    ) -> None:
        self.plan = plan
        self.started = asyncio.Event()
        self.reason = ""  # why it ended
        self._ended = asyncio.Event()
        self._serving = asyncio.Event()
        self._fault: Exception | None = None
        self._repository = repository
        self._roster = roster
        self._adapter_loader = adapter_loader
        own = {index: workers[s.device] for index, s in enumerate(plan.stages) if s.node == roster.id}
        self.head = Head(plan, own[0], self._ready, self._vocabulary) if 0 in own else None
        self.stages = {i: self.head if self.head and i == 0 else Stage(plan, i, w) for i, w in own.items()}

    def holding(self) -> DeploymentStatus:
        reports = tuple(stage.report() for stage in self.stages.values())
        if self.head is None:
            return DeploymentStatus(self.plan, reports)
        pool = self.head.scheduler.pool
        speculator = self.head.speculator
        return DeploymentStatus(
            self.plan,
            reports,
            self.head.ready,
            self.head.active_requests,
            pool.used,
            pool.idle,
            self.head.idle_seconds,
            len(self.head.scheduler.waiting),
            speculator.lap_seconds,
            speculator.draft_tokens,
            speculator.accepted,
        )

    def end(self, reason: str) -> None:
        """Its links close, which ends the plan on the next node, and so on round the ring."""
        if not self.reason:
            self.reason = reason
            self._ended.set()
            if self.head:
                self.head.close(reason)

    async def run(self, on_loaded: Callable[[], None]) -> None:
        """Raises Interrupted, NodeFault or OutOfMemory, and never returns."""
        try:
            await first_of(
                self._until_ended(), self._watch_members(), self._work(on_loaded), self._add_draft()
            )
        except Interrupted as error:
            raise self._fault or error from None  # a fault closes the links, which may be noticed first

    async def feed(self, index: int, frames: AsyncIterator[Frame]) -> None:
        if index not in self.stages:
            raise Interrupted(f"stage {index} is not on this node")

        async def receive() -> None:
            async for frame in frames:
                self.stages[index].receive(frame)

        try:
            await first_of(self._until_ended(), receive())
        except Interrupted as error:
            self.end(str(error))
            raise
        finally:
            self.end(f"the link from node {self._roster.name_of(self.plan.stages[index - 1].node)} closed")

    async def _until_ended(self) -> None:
        await self._ended.wait()
        raise Interrupted(self.reason)

    async def _watch_members(self) -> None:
        while True:
            changed = self._roster.changed.next()
            for stage in self.plan.stages:
                if not self._roster.is_alive(stage.node, stage.incarnation):
                    raise Interrupted(f"node {self._roster.name_of(stage.node)} was lost")
            await changed.wait()

    async def _work(self, on_loaded: Callable[[], None]) -> None:
        try:
            await asyncio.wait_for(self.started.wait(), RESERVATION_SECONDS)
        except TimeoutError:
            raise Interrupted("its coordinator never started it") from None
        # Links open before the load, so that a node which fails in it stops the others' too.
        await first_of(*map(self._link, self.stages.values()), self._noting_faults(on_loaded))

    async def _link(self, stage: Stage) -> None:
        following = (stage.index + 1) % len(self.plan.stages)
        node = self.plan.stages[following].node
        await self._roster.member(node).feed(self.plan.id, following, drain(stage.outbox))
        raise Interrupted(f"the link to node {self._roster.name_of(node)} closed")

    async def _noting_faults(self, on_loaded: Callable[[], None]) -> None:
        try:
            await self._serve(on_loaded)
        except Exception as error:
            self._fault = error
            self.end(f"on node {self._roster.name}, {error}")
            raise

    async def _serve(self, on_loaded: Callable[[], None]) -> None:
        try:
            weights = await self._repository.run(self._repository.weights, self.plan.model)
            shards = {stage: await self._load(stage, weights) for stage in self.stages.values()}
        except OutOfMemory:
            raise
        except Exception as error:
            if not isinstance(error, ModelError | OSError):
                log.exception("Loading %s failed", self.plan.model.name)
            raise NodeFault(str(error) or type(error).__name__) from None
        on_loaded()
        supplies = [
            self._adapter_loader.supply(self.plan, stage.index, shard) for stage, shard in shards.items()
        ]
        await first_of(
            *supplies, *(stage.run(shard, weights.engine.capabilities) for stage, shard in shards.items())
        )

    async def _load(self, stage: Stage, weights: Weights) -> Shard:
        model = self.plan.model
        place = self.plan.stages[stage.index]
        log.info(
            "Loading layers %d-%d of %s:%s on %s",
            place.start,
            place.end - 1,
            model.name,
            model.precision,
            place.device,
        )
        parts = shard_parts(place.layers)
        for done, part in enumerate(parts, 1):  # one at a time, so that the plan's end stops the download
            await self._repository.run(weights.fetch, part)
            stage.loaded = done / (len(parts) + 1)
        try:
            shard = await self._repository.run(
                weights.load, place.layers, self.plan.pages, stage.worker.ops, stage.experts
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory(place.device) from None
            raise
        stage.loaded = 1
        return shard

    async def _add_draft(self) -> None:
        """Once the ring serves, so that neither a recovery nor an answer depends on the draft model."""
        await self._serving.wait()
        assert self.head
        if self.plan.model.drafts:
            self.head.speculator.guesser.draft = await load_draft(
                self._repository, self.plan.model, self.head.worker
            )
        await asyncio.Future()

    def _vocabulary(self) -> LLTokenizer:
        return self._repository.language(self.plan.model).tokenizer.for_grammars

    def _ready(self) -> None:
        model = self.plan.model
        count = len(self.plan.stages)
        log.info("%s:%s is ready on %d stage%s", model.name, model.precision, count, "s" * (count > 1))
        self._serving.set()
        self._roster.announce()
