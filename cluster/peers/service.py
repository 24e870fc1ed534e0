"""Answers peers' calls. TLS has already shown that the caller holds the cluster key."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import STATUSES, decode, decode_state, encode
from cluster.peers.digests import DigestCodec
from cluster.peers.frame_codec import decode_frame
from cluster.peers.remote_node import HANDLING
from cluster.peers.ringlet_pb2_grpc import add_NodeServicer_to_server
from cluster.peers.shared_parts import PartHolder
from cluster.peers.transfer import PeerFileServer
from cluster.protocol.errors import Interrupted, RequestError
from cluster.protocol.frame import Frame
from cluster.protocol.node_api import NodeApi
from topology.state import NodeId, NodeState, Plan, PlanId

Context = grpc.aio.ServicerContext[Any, Any]
MAX_DETAIL_CHARACTERS = 1000  # details travel in a header, and headers are small


@contextlib.asynccontextmanager
async def _reporting(context: Context) -> AsyncIterator[None]:
    """Turns our own errors into gRPC's."""
    try:
        yield
    except RequestError as error:
        code = next(code for kind, code in STATUSES.items() if isinstance(error, kind))
        await context.abort(code, str(error)[:MAX_DETAIL_CHARACTERS])


@contextlib.contextmanager
def _timing(context: Context) -> Iterator[None]:
    """Tells the caller how much of the call's time was spent here, and so not on the link."""
    start = time.perf_counter()
    yield
    context.set_trailing_metadata(((HANDLING, f"{time.perf_counter() - start:.6f}"),))


class NodeService:
    def __init__(
        self,
        local_node: NodeApi,
        own_state: Callable[[], NodeState],
        on_state: Callable[[NodeState], None],
        digests: DigestCodec,
        file_server: PeerFileServer,
    ) -> None:
        """`on_state` hears each state that a peer's heartbeat brings."""
        self._local_node = local_node
        self._own_state = own_state
        self._on_state = on_state
        self._digests = digests
        self._file_server = file_server
        self._parts = PartHolder()

    def add_to(self, server: grpc.aio.Server) -> None:
        add_NodeServicer_to_server(self, server)

    def _state(self) -> pb.NodeState:
        return encode(self._own_state(), pb.NodeState)

    async def Heartbeat(self, request: pb.NodeState, context: Context) -> pb.NodeState:
        with _timing(context):
            async with _reporting(context):
                self._on_state(decode_state(request))
            return self._state()

    async def BriefHeartbeat(self, request: pb.BriefState, context: Context) -> pb.BriefState:
        with _timing(context):
            peer = NodeId(request.state.id)
            async with _reporting(context):
                state = self._digests.decode(request, self._digests.held_for(peer))
            if state:
                self._on_state(state)
            answer = self._digests.encode(self._own_state(), peer, request.holds)
            answer.resend = state is None
            return answer

    async def Reserve(self, request: pb.Reservation, context: Context) -> pb.NodeState:
        async with _reporting(context):
            await self._local_node.reserve(decode(request.plan, Plan), PlanId(request.replaces) or None)
        return self._state()

    async def Start(self, request: pb.PlanRef, context: Context) -> pb.NodeState:
        async with _reporting(context):
            await self._local_node.start(PlanId(request.id))
        return self._state()

    async def Release(self, request: pb.PlanRef, context: Context) -> pb.NodeState:
        async with _reporting(context):
            await self._local_node.release(PlanId(request.id), request.only_if_idle)
        return self._state()

    async def Link(self, messages: AsyncIterator[pb.LinkMessage], context: Context) -> None:
        async def frames() -> AsyncIterator[Frame]:
            async for message in messages:
                yield decode_frame(message.frame)

        async with _reporting(context):
            first = await anext(aiter(messages), None)
            if first is None or not first.HasField("opening"):
                raise Interrupted("a link must begin by naming its plan")
            await self._local_node.feed(PlanId(first.opening.plan), first.opening.stage, frames())

    async def Generate(self, request: pb.Generation, context: Context) -> None:
        async with _reporting(context):
            tokens = self._local_node.generate(PlanId(request.plan), await self._parts.job(request))
            async with contextlib.aclosing(tokens):
                async for token in tokens:
                    await context.write(encode(token, pb.Token))

    async def Share(self, request: pb.Job, context: Context) -> None:
        async with self._parts.holding(request) as handle:
            await context.write(pb.Shared(handle=handle))
            await asyncio.Future()  # until the caller cancels, or its connection breaks

    async def Read(self, request: pb.Range, context: Context) -> pb.Bytes:
        async with _reporting(context):
            return await self._file_server.read(request)
