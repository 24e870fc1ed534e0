"""Calls to one peer, at one address."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import STATUSES, decode, decode_state, encode
from cluster.peers.digests import DIGESTS_PROTOCOL, DigestCodec
from cluster.peers.frame_codec import encode_frame
from cluster.peers.liveness import Unanswered, watch_for_silence
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.round_trip import RoundTrip
from cluster.peers.shared_parts import PartSender
from cluster.peers.transport import Transport
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from cluster.tasks import first_of
from topology.state import NodeId, NodeState, Plan, PlanId

CHANGE_SECONDS = 4  # for a peer to reserve, start or release a plan. Then its coordinator tries again.
HANDLING = "handling-seconds"  # in a heartbeat's trailer: the part of its time that was not the link's


class RemoteNode:
    """A peer, as a `NodeApi`. `on_state` hears the state that comes back from each change of plan.

    Heartbeats and changes of plan have one connection, jobs have another, and each link has its own.
    """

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
        self._job_channel = transport.channel(address)  # it connects with the first job
        self._parts = PartSender(NodeStub(self._job_channel))
        self._generate: Any = self._job_channel.unary_stream(  # unlike the stub's, it takes bytes
            "/ringlet.Node/Generate", response_deserializer=pb.Token.FromString
        )

    async def aclose(self) -> None:
        """Closes the connections, which interrupts the calls in progress."""
        await self._channel.close()
        await self._job_channel.close()

    async def heartbeat(self, own: NodeState) -> NodeState:
        """Sends this node's state, and returns the peer's. If it raises RequestError, the peer is lost."""
        self._peer = await first_of(self._heartbeat(own), watch_for_silence(self._name, self._probe))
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
            async with self._parts.generation(plan, job) as generation:
                call = self._generate(generation)
                try:
                    while (message := await call.read()) is not grpc.aio.EOF:
                        yield decode(message, Token)
                finally:
                    call.cancel()

    async def _probe(self) -> None:
        async with self._transport.channel(self.address) as channel:
            await channel.channel_ready()

    async def _heartbeat(self, own: NodeState) -> NodeState:
        """Connects again if the connection broke, as it may have while this node was frozen."""
        try:
            return await self._exchange_states(own)
        except Unanswered:
            if self._peer is None:
                raise
        await self._channel.close()
        self._channel = self._transport.channel(self.address)
        self._stub = NodeStub(self._channel)
        return await self._exchange_states(own)

    async def _exchange_states(self, own: NodeState) -> NodeState:
        """Both states go whole until the peer's protocol is known."""
        if self._peer and self._peer.protocol >= DIGESTS_PROTOCOL:
            return await self._brief_heartbeat(own, self._peer.id)
        return decode_state(await self._timed(self._stub.Heartbeat, encode(own, pb.NodeState)))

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
            call = method(message)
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
            self._on_state(decode_state(await method(message, timeout=CHANGE_SECONDS)))

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns gRPC's errors into our own."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            for kind, code in STATUSES.items():
                if error.code() is code:
                    raise kind(error.details() or code.name) from None
            broke = error.code() is grpc.StatusCode.UNAVAILABLE
            reason = "its connection broke" if broke else f"a call failed with {error.code().name}"
            raise Unanswered(self._name, reason) from error
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # gRPC reports a closed channel as if our own task had been cancelled.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise Unanswered(self._name, "its connection was closed") from None
