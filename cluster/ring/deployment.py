"""This node's part in one plan, from its reservation to its end."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import replace

from cluster.adapters.loader import AdapterLoader
from cluster.machine.worker import Worker
from cluster.models.background import BackgroundWork
from cluster.models.repository import ModelRepository
from cluster.models.weights import Weights
from cluster.peers.group_port import GroupPort
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from cluster.protocol.node_api import NodeApi
from cluster.ring.encoders import EncoderLoader, HeadEncoder
from cluster.ring.faults import NodeFault, OutOfMemory
from cluster.ring.group import Follower, LeaderShard, Membership
from cluster.ring.head.head import Head
from cluster.ring.lasting.finder import KvFinder
from cluster.ring.lasting.stage_store import StageStore
from cluster.ring.lasting.writer import KvWriter
from cluster.ring.loaded_layers import LoadedLayers, LoadedShard, LoadedStage
from cluster.ring.stage import Stage
from cluster.tasks import drain, first_of
from cluster.text.language import Language
from engines.adapters.lora_set import LoraSet
from engines.capabilities import Capabilities
from engines.errors import ModelError
from engines.interface import MemberShard, Shard, shard_parts
from topology.state import DeploymentStatus, Model, NodeId, Plan, StageReport

log = logging.getLogger(__name__)

RESERVATION_SECONDS = 10
OLD_PEER_SECONDS = 20
FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 600


class Deployment:
    def __init__(
        self,
        plan: Plan,
        *,
        workers: Mapping[str, Worker],
        repository: ModelRepository,
        language_of: Callable[[Model], Language],
        adapters: AdapterLoader,
        encoders: EncoderLoader,
        roster: Roster,
        api_of: Callable[[NodeId], NodeApi],
        kv_writer: KvWriter,
        group_port: GroupPort,
        background: BackgroundWork,
    ) -> None:
        self.plan = plan
        self.started = asyncio.Event()
        self.end_reason = ""
        self._repository = repository
        self._adapters = adapters
        self._roster = roster
        self._api_of = api_of
        self._kv_writer = kv_writer
        self._background = background
        self._event_loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._fault: Exception | None = None
        self._loaded: dict[int, LoadedStage] = {}

        own = {index: workers[s.device] for index, s in enumerate(plan.stages) if s.node == roster.id}
        # The frames that are on their way to each stage on another node.
        self._outboxes = {
            self._after(index): asyncio.Queue[Frame]() for index in own if self._after(index) not in own
        }
        self._memberships = {
            index: Membership(plan, index, workers[member.device], roster, group_port)
            for index, stage in enumerate(plan.stages)
            for member in stage.members
            if member.node == roster.id
        }
        # Each follower has a link to its leader. It carries no frames, but either learns by it of the other's end.
        self._followed = [index for index in self._memberships if index not in own]
        self._outboxes |= {index: asyncio.Queue[Frame]() for index in self._followed}
        self.head: Head | None = None
        self._stages: dict[int, Stage] = {}
        for index, worker in own.items():
            send = functools.partial(self._send, self._after(index))
            if index == 0:
                self.head = Head(
                    plan,
                    worker,
                    send,
                    vocabulary=lambda: language_of(plan.model).tokenizer.for_grammars,
                    whole_page_tables=any(
                        peer.protocol < 2 for peer in roster.peers() if peer.id in plan.nodes
                    ),
                )
                self._encoder = HeadEncoder(encoders, plan.model, worker)
                self._stages[index] = self.head.loop
            else:
                self._stages[index] = Stage(plan, index, worker, send)

    def status(self) -> DeploymentStatus:
        followed = (StageReport(index, self._loaded[index].shard.progress) for index in self._followed)
        status = DeploymentStatus(self.plan, (*map(self._report, self._stages.values()), *followed))
        return self.head.describe(status) if self.head else status

    def start(self, layers: LoadedLayers) -> None:
        """The model's last plan must have ended, since this one takes over its layers."""
        if not self.started.is_set():
            self._loaded = {index: layers.arrange(self.plan, index) for index in self._stages}
            for index in self._followed:
                self._loaded[index] = layers.arrange(self.plan, index, self._memberships[index].rank)
            self.started.set()

    def end(self, reason: str) -> None:
        """Ends the plan here. Its links close, which ends it on the next node, and so on round the ring."""
        if self.end_reason:
            return
        self.end_reason = reason
        self._ended.set()
        for stage in self._stages.values():
            stage.stop()
        if self.head:
            self.head.close(reason)

    async def run(self, on_loaded: Callable[[], None]) -> None:
        """Loads and serves. It raises Interrupted, NodeFault or OutOfMemory, and never returns."""
        try:
            with contextlib.ExitStack() as stack:
                for membership in self._memberships.values():
                    stack.enter_context(membership.open())
                await first_of(self._until_ended(), self._watch_nodes(), self._work(on_loaded))
        except Interrupted as error:
            raise self._fault or error from None  # a fault closes the links, which may be noticed first

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        if self.head is None:
            raise Interrupted("this node is not the plan's head")
        if job.images and not self.head.ready:
            raise Interrupted("the deployment is not ready")
        encoder = self._encoder.in_use() if job.images else contextlib.nullcontext()
        async with encoder, contextlib.aclosing(self.head.generate(job)) as tokens:
            async for token in tokens:
                yield token

    async def feed(self, index: int, frames: AsyncIterator[Frame]) -> None:
        """Takes a stage's frames from the node before it, until the link or the plan ends."""
        if index not in self._stages:
            raise Interrupted(f"stage {index} is not on this node")

        async def receive() -> None:
            async for frame in frames:
                self._stages[index].receive(frame)

        try:
            await first_of(self._until_ended(), receive())
        except Interrupted as error:
            self.end(str(error))
            raise
        finally:
            if index in self._memberships:
                self.end(f"a link to the group of stage {index} closed")
            self.end(f"the link from node {self._roster.name_of(self.plan.stages[index - 1].node)} closed")

    def _after(self, index: int) -> int:
        return (index + 1) % len(self.plan.stages)

    def _send(self, index: int, frame: Frame) -> None:
        """Runs on a device's thread. Between two stages of this node, a frame never meets the event loop."""
        if index in self._stages:
            self._stages[index].receive(frame)
        else:
            self._event_loop.call_soon_threadsafe(self._outboxes[index].put_nowait, frame)

    def _report(self, stage: Stage) -> StageReport:
        shard = self._loaded[stage.index].shard
        report = replace(stage.report(), loaded=shard.progress)
        experts = shard.experts
        return replace(report, expert_hits=experts.hits, expert_misses=experts.misses) if experts else report

    async def _until_ended(self) -> None:
        await self._ended.wait()
        raise Interrupted(self.end_reason)

    async def _watch_nodes(self) -> None:
        """Ends the plan as soon as the roster loses one of its nodes."""
        while True:
            changed = self._roster.changed.next()
            for stage in self.plan.holders:
                if not self._roster.is_alive(stage.node, stage.incarnation):
                    raise Interrupted(f"node {self._roster.name_of(stage.node)} was lost")
            await changed.wait()

    async def _work(self, on_loaded: Callable[[], None]) -> None:
        try:
            await asyncio.wait_for(self.started.wait(), RESERVATION_SECONDS)
        except TimeoutError:
            raise Interrupted("its coordinator never started it") from None
        # Links open before the load, so that a node which fails in it stops the others' too.
        await first_of(*map(self._link, self._outboxes), self._serve(on_loaded))

    async def _link(self, index: int) -> None:
        node = self.plan.stages[index].node
        await self._api_of(node).feed(self.plan.id, index, drain(self._outboxes[index]))
        raise Interrupted(f"the link to node {self._roster.name_of(node)} closed")

    async def _serve(self, on_loaded: Callable[[], None]) -> None:
        try:
            loras = {index: await self._load(stage) for index, stage in self._stages.items()}
            followers = {index: await self._load_follower(index) for index in self._followed}
            on_loaded()
            chores = [stage.watch() for stage in self._stages.values()]
            for index, (follower, lora_set) in followers.items():
                thread = self._memberships[index].worker.thread
                chores += [follower.run(), self._adapters.supply(self.plan, index, lora_set, thread)]
            for index, stage in self._stages.items():
                chores.append(self._adapters.supply(self.plan, index, loras[index], stage.worker.thread))
            if self.head:
                chores += [
                    self.head.watch_for_stalls(),
                    self.head.review_stores(),
                    self._encoder.run(self.head.loop.images.use),
                    self._once_ready(self.head),
                ]
            await first_of(*chores)
        except Exception as error:
            self._fault = error
            self.end(f"on node {self._roster.name}, {error}")
            raise

    async def _load(self, stage: Stage) -> LoraSet | None:
        """Loads what the stage's device lacks, and starts the stage. Returns the place for its adapters."""
        model = self.plan.model
        for peer in self._roster.peers():  # an older coordinator knows no better than to plan such a ring
            # If the peer fails by itself, this node must not, or the next plan would leave out both.
            if peer.id in self.plan.nodes and not model.runs_on(peer) and not model.fails_on_protocol_1:
                if model.embeds:  # it refuses most of these by itself, which ends the plan
                    await asyncio.sleep(OLD_PEER_SECONDS)
                raise NodeFault(f"it can't share {model.name} with {peer.name}, which needs a newer Ringlet")
        loaded = self._loaded[stage.index].shard
        weights, shard = await self._load_shard(loaded)
        if stage.index in self._memberships:
            assert isinstance(shard, MemberShard)
            shard = LeaderShard(self.plan, shard, await self._memberships[stage.index].connect(), self.end)
        capabilities = weights.engine.capabilities
        stage.falls_back = bool(loaded.fallbacks)
        stage.start(shard, loaded.kv, capabilities, self._open_store(stage, loaded, capabilities))
        return shard.adapters

    async def _load_follower(self, index: int) -> tuple[Follower, LoraSet | None]:
        membership = self._memberships[index]
        _, shard = await self._load_shard(self._loaded[index].shard)
        assert isinstance(shard, MemberShard)
        return Follower(self.plan, membership.worker, shard, await membership.connect()), shard.adapters

    async def _load_shard(self, loaded: LoadedShard) -> tuple[Weights, Shard]:
        model = self.plan.model
        log.info(
            "Loading layers %d-%d of %s:%s on %s (%d already there)",
            loaded.layers.start,
            loaded.layers.stop - 1,
            model.name,
            model.precision,
            loaded.worker.device.name,
            loaded.layers_present(),
        )
        try:
            if loaded.share:
                weights = await self._repository.run(self._repository.share, model, loaded.share)
            else:
                weights = await self._repository.run(self._repository.weights, model)
            return weights, await loaded.load(self._repository, weights)
        except OutOfMemory:
            raise
        except Exception as error:
            if self.end_reason:  # the next plan has taken the layers from under this load
                raise Interrupted(self.end_reason) from None
            if not isinstance(error, ModelError | OSError):
                log.exception("Loading %s failed", model.name)
            raise NodeFault(str(error) or type(error).__name__) from None

    def _open_store(self, stage: Stage, loaded: LoadedShard, capabilities: Capabilities) -> StageStore | None:
        """KV lasts if the engine has pages, and no stage is a group or on a node of protocol 1."""
        exchange = self._kv_writer.exchange
        kv = loaded.kv
        if (
            self.plan.has_groups
            or not capabilities.states
            or not set(self.plan.nodes) <= set(exchange.nodes())
        ):
            return None
        if self.head and stage is self.head.loop:
            devices = {peer.id: peer.devices for peer in self._roster.peers()}
            devices[self._roster.id] = tuple(each.worker.device for each in self._stages.values())
            backend_of = {(node, each.name): each.backend for node in devices for each in devices[node]}
            backends = [backend_of[placed.key] for placed in self.plan.stages]
            self.head.restore_from(KvFinder(self.plan, backends, kv.pools, capabilities, exchange))
        return StageStore(
            self.plan, kv, capabilities, stage.worker.backend, self._kv_writer, loaded.fallbacks
        )

    async def _once_ready(self, head: Head) -> None:
        """Announces the deployment, and only then loads the draft model, so that no recovery waits for it."""
        await head.wait_until_ready()
        model = self.plan.model
        stages = "1 stage" if len(self.plan.stages) == 1 else f"{len(self.plan.stages)} stages"
        cause = f". It was placed again because {self.plan.cause}." if self.plan.cause else ""
        log.info("%s:%s is ready on %s%s", model.name, model.precision, stages, cause)
        self._roster.announce()
        draft = self._loaded[0].draft
        if draft:
            await self._load_draft(head, draft)
        await asyncio.Future()

    async def _load_draft(self, head: Head, draft: LoadedShard) -> None:
        """Tries until it works, since the node that has its files may be away."""
        delay = FIRST_RETRY_SECONDS
        while True:
            try:
                weights = await self._repository.run(self._repository.weights, draft.model)
                for part in shard_parts(draft.layers):
                    await self._background.run(functools.partial(weights.fetch, part))
                shard = await draft.load(self._repository, weights)
                head.loop.use_draft(shard, draft.model.context, weights.engine.capabilities.recurrent)
            except Exception as error:  # whatever it is, the deployment itself is well
                log.warning(
                    "Can't load the draft %s: %s. Trying again in %d s.", draft.model.name, error, delay
                )
                await asyncio.sleep(delay)
                delay = min(2 * delay, LAST_RETRY_SECONDS)
            else:
                log.info("%s:%s drafts for %s", draft.model.name, draft.model.precision, self.plan.model.name)
                return
