"""Calls to one peer, at one address."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import STATUSES, decode, encode
from cluster.peers.digests import DIGESTS_PROTOCOL, DigestCodec
from cluster.peers.frame_codec import encode_frame
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.round_trip import RoundTrip
from cluster.peers.transport import Transport
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from cluster.tasks import first_of
from topology.state import NodeId, NodeState, Plan, PlanId

CALL_SECONDS = 4  # a peer that takes longer over a heartbeat is lost
HANDLING = "handling-seconds"  # in a heartbeat's trailer: the part of its time that was not the link's


class RemoteNode:
    """A peer, as a `NodeApi`. `on_state` hears the state that comes back from each change of plan."""

    def __init__(
        self, transport: Transport, address: str, digests: DigestCodec, on_state: Callable[[NodeState], None]
    ) -> None:
        self.address = address
        self.round_trip = RoundTrip()
        self._transport = transport
        self._digests = digests
        self._on_state = on_state
        self._peer: NodeState | None = None  # its answer to the last heartbeat
        self._channel = transport.channel(address)
        self._stub: Any = NodeStub(self._channel)

    async def aclose(self) -> None:
        """Closes the connection, which interrupts the calls in progress."""
        await self._channel.close()

    async def heartbeat(self, own: NodeState) -> NodeState:
        """Sends this node's state, and returns the peer's. Both go whole until the peer's protocol is known."""
        if self._peer and self._peer.protocol >= DIGESTS_PROTOCOL:
            self._peer = await self._brief_heartbeat(own, self._peer.id)
        else:
            answer = await self._timed(self._stub.Heartbeat, encode(own, pb.NodeState))
            self._peer = decode(answer, NodeState)
        return self._peer

    async def reserve(self, plan: Plan, replaces: PlanId | None) -> None:
        reservation = pb.Reservation(plan=encode(plan, pb.Plan), replaces=replaces or "")
        await self._change(self._stub.Reserve, reservation)

    async def start(self, plan: PlanId) -> None:
        await self._change(self._stub.Start, pb.PlanRef(id=plan))

    async def release(self, plan: PlanId, only_if_idle: bool = False) -> None:
        await self._change(self._stub.Release, pb.PlanRef(id=plan, only_if_idle=only_if_idle))

    async def feed(self, plan: PlanId, stage: int, frames: AsyncIterator[Frame]) -> None:
        async def write(call: Any) -> None:
            with contextlib.suppress(asyncio.InvalidStateError, grpc.RpcError):
                await call.write(pb.LinkMessage(opening=pb.LinkMessage.Opening(plan=plan, stage=stage)))
                async for frame in frames:
                    await call.write(pb.LinkMessage(frame=encode_frame(frame)))
            await asyncio.Future()  # the call is over, and the reader says why

        async with self._transport.channel(self.address) as channel:
            stub: Any = NodeStub(channel)
            with self._translated():
                call = stub.Link()
                await first_of(write(call), call.read())

    async def generate(self, plan: PlanId, job: Job) -> AsyncGenerator[Token, None]:
        with self._translated():
            call = self._stub.Generate(pb.Generation(plan=plan, job=encode(job, pb.Job)))
            try:
                while (message := await call.read()) is not grpc.aio.EOF:
                    yield decode(message, Token)
            finally:
                call.cancel()

    async def _brief_heartbeat(self, own: NodeState, peer: NodeId) -> NodeState:
        # The peer may have dropped some records since it said that it held them. Then it gets all of them.
        for peer_holds in (self._digests.held_by(peer), frozenset[str]()):
            message = self._digests.encode(own, peer, peer_holds)
            held = self._digests.held_for(peer)  # the answer relies on these, whatever changes meanwhile
            answer = await self._timed(self._stub.BriefHeartbeat, message)
            if not answer.resend:
                break
        state = self._digests.decode(answer, held)
        if state is None:
            raise Interrupted(f"node {self._name} sent an unknown digest")
        return state

    async def _timed(self, method: Any, message: Any) -> Any:
        """Makes a heartbeat's call, and takes a sample of the round trip from it."""
        with self._translated():
            sent = time.perf_counter()
            call = method(message, timeout=CALL_SECONDS)
            answer = await call
            seconds = time.perf_counter() - sent
            handling = float((await call.trailing_metadata()).get(HANDLING, 0))
        if self._peer and seconds > handling:  # the first call's time has the TLS handshake in it
            self.round_trip.add(seconds - handling, time.monotonic())
        return answer

    @property
    def _name(self) -> str:
        return self._peer.name if self._peer else self.address

    async def _change(self, method: Any, message: Any) -> None:
        with self._translated():
            self._on_state(decode(await method(message, timeout=CALL_SECONDS), NodeState))

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns gRPC's errors into our own."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            for kind, code in STATUSES.items():
                if error.code() is code:
                    raise kind(error.details() or code.name) from None
            raise Interrupted(f"node {self._name} was lost") from error
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # gRPC reports a closed channel as if our own task had been cancelled.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise Interrupted(f"node {self._name} was lost") from None
