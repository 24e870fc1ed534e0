"""A stage that is a group of nodes. The ring sees only its leader, which has the others take each step with it."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from cluster.machine.worker import Worker
from cluster.peers.exchange import SocketExchange
from cluster.peers.frame_codec import frame_from_bytes, frame_to_bytes
from cluster.peers.group_port import GroupPort
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame, FrameSpan
from cluster.ring.faults import NodeFault, OutOfMemory, forget_locals
from cluster.ring.page_tables import PageTables
from engines.batch import Batch, Span
from engines.buffers import HiddenStates
from engines.interface import MemberShard
from topology.state import Plan

log = logging.getLogger(__name__)


class Membership:
    """This node's connections to the other members of one group."""

    def __init__(self, plan: Plan, index: int, worker: Worker, roster: Roster, port: GroupPort) -> None:
        self.worker = worker
        self._members = plan.stages[index].members
        self.rank = [member.node for member in self._members].index(roster.id)
        self._name = f"{plan.id} {index}"
        self._roster = roster
        self._port = port
        self._sockets: dict[int, ssl.SSLSocket] = {}
        self._called = asyncio.Event()
        self._exchange: SocketExchange | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Takes the later members' calls. At the block's end, no thread waits for this group any more."""
        try:
            with self._port.answering(self._name, self._take):
                yield
        finally:
            exchange = self._exchange or SocketExchange(self.rank, self._sockets)
            exchange.interrupt()
            self.worker.thread.submit(exchange.close)

    async def connect(self) -> SocketExchange:
        """Calls the earlier members, and waits for the later ones. Each calls once it has loaded its share."""
        ports = {peer.id: peer.group_port for peer in self._roster.peers()}
        for rank in reversed(range(self.rank)):  # the leader last, since it may then begin
            node = self._members[rank].node
            address = self._roster.address_of(node)
            if address is None or node not in ports:
                raise Interrupted(f"node {self._roster.name_of(node)} was lost")
            self._sockets[rank] = await self._port.call(address, ports[node], self._name, self.rank)
        while len(self._sockets) < len(self._members) - 1:
            await self._called.wait()
            self._called.clear()
        self._exchange = SocketExchange(self.rank, self._sockets)
        return self._exchange

    def _take(self, rank: int, connection: ssl.SSLSocket) -> None:
        if self.rank < rank < len(self._members) and rank not in self._sockets:
            self._sockets[rank] = connection
            self._called.set()
        else:
            connection.close()


class LeaderShard:
    """A whole group, as a `Shard`. A step is a frame with hidden states: with spans to run, or else for logits.

    After any error the members are out of step, so it ends the plan. `on_broken` is called on the event loop.
    """

    def __init__(
        self, plan: Plan, shard: MemberShard, exchange: SocketExchange, on_broken: Callable[[str], None]
    ) -> None:
        self.vocab_size = shard.vocab_size
        self.adapters = shard.adapters
        self._plan = plan
        self._shard = shard.joined(exchange)
        self._exchange = exchange
        self._on_broken = on_broken
        self._event_loop = asyncio.get_running_loop()

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        batch.check(self._plan.pages)
        hidden = inputs if isinstance(inputs, HiddenStates) else self._shard.embed(inputs, batch)
        spans = tuple(map(_with_whole_tables, batch.spans))
        images = batch.images.after(0) if batch.images else None
        with self._step(Frame(self._plan.id, 0, spans, hidden, images=images)):
            return self._shard.forward(hidden, batch)

    def logits(self, hidden: HiddenStates) -> NDArray[np.float32]:
        with self._step(Frame(self._plan.id, 0, hidden=hidden)):
            return self._shard.logits(hidden)

    @contextlib.contextmanager
    def _step(self, frame: Frame) -> Iterator[None]:
        try:
            self._exchange.broadcast(frame_to_bytes(frame))
            yield
        except Exception as error:
            self._exchange.interrupt()
            if not isinstance(error, MemoryError):  # the stage ends the plan for that, and lowers the budget
                self._event_loop.call_soon_threadsafe(self._on_broken, str(error) or repr(error))
            raise


class Follower:
    """Takes the leader's steps on the device's thread. While none come, it sleeps on a thread of its own."""

    def __init__(self, plan: Plan, worker: Worker, shard: MemberShard, exchange: SocketExchange) -> None:
        self._worker = worker
        self._shard: MemberShard | None = shard.joined(exchange)
        self._exchange = exchange
        self._page_tables = PageTables(plan.model.context)
        self._sleeper = ThreadPoolExecutor(1, "follower")
        self._event_loop = asyncio.get_running_loop()
        self._fault: asyncio.Future[Exception] = self._event_loop.create_future()

    async def run(self) -> None:
        """Raises the fault that ends the group, and never returns."""
        self._worker.thread.submit(self._step)
        try:
            raise await self._fault
        finally:
            self._exchange.interrupt()
            self._shard = None
            self._sleeper.shutdown(wait=False)

    def _step(self) -> None:
        shard = self._shard
        if shard is None:
            return
        try:
            message = self._exchange.poll_message()
            if message is None:
                self._sleeper.submit(self._sleep)
            else:
                self._take_step(shard, frame_from_bytes(message))
                self._worker.thread.submit(self._step)
        except Exception as error:
            self._fail(error)

    def _take_step(self, shard: MemberShard, frame: Frame) -> None:
        if frame.hidden is None:
            raise Interrupted("the leader of a group sent no hidden states")
        if frame.spans:
            shard.forward(frame.hidden, Batch(self._page_tables.update(frame.spans).spans, frame.images))
        else:
            shard.logits(frame.hidden)

    def _sleep(self) -> None:
        try:
            self._exchange.wait_for_leader()
        except Interrupted as error:
            self._fail(error)
        else:
            self._worker.thread.submit(self._step)

    def _fail(self, error: Exception) -> None:
        self._exchange.interrupt()
        if self._shard is None:  # the plan has ended already
            return
        fault = error
        if self._worker.backend.is_out_of_memory(error):
            fault = OutOfMemory(self._worker.device.name)
        elif not isinstance(error, Interrupted):
            log.error("A step of a group failed", exc_info=error)
            fault = NodeFault(f"a step of its group failed: {error}")
        self._event_loop.call_soon_threadsafe(self._report, fault)

    def _report(self, fault: Exception) -> None:
        forget_locals(fault)
        if not self._fault.done():
            self._fault.set_result(fault)


def _with_whole_tables(span: Span) -> FrameSpan:
    return FrameSpan(
        slot=span.slot,
        position=span.position,
        rows=span.count,
        first_page=0,
        pages=tuple(span.pages.tolist()),
        logit_rows=span.logit_rows,
        prompt=span.prompt,
        length=span.length,
        mix=span.mix,
        window_pages=() if span.window_pages is None else tuple(span.window_pages.tolist()),
        source_cell=span.source_cell,
        saves=span.saves,
        places=span.places,
        bidirectional=span.bidirectional,
    )
