"""Answers peers' calls. TLS has already shown that the caller holds the cluster key."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import STATUSES, decode, encode
from cluster.peers.frame_codec import decode_frame
from cluster.peers.mesh import Mesh
from cluster.peers.remote_node import HANDLING
from cluster.peers.ringlet_pb2_grpc import add_NodeServicer_to_server
from cluster.peers.roster import Roster
from cluster.peers.transfer import PeerFileServer
from cluster.protocol.errors import Interrupted, RequestError
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job
from cluster.protocol.node_api import NodeApi
from topology.state import NodeState, Plan, PlanId

Context = grpc.aio.ServicerContext[Any, Any]
MAX_DETAIL_CHARACTERS = 1000  # details travel in a header, and headers are small


@contextlib.asynccontextmanager
async def _reporting(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        code = next(code for kind, code in STATUSES.items() if isinstance(error, kind))
        await context.abort(code, str(error)[:MAX_DETAIL_CHARACTERS])


class Service:
    def __init__(self, host: NodeApi, roster: Roster, mesh: Mesh, file_server: PeerFileServer) -> None:
        self._file_server = file_server
        self._host = host
        self._roster = roster
        self._mesh = mesh

    def add_to(self, server: grpc.aio.Server) -> None:
        add_NodeServicer_to_server(self, server)

    def _state(self) -> pb.NodeState:
        return encode(self._roster.own(), pb.NodeState)

    async def Heartbeat(self, request: pb.NodeState, context: Context) -> pb.NodeState:
        start = time.perf_counter()
        self._mesh.hear(decode(request, NodeState))
        state = self._state()
        context.set_trailing_metadata(((HANDLING, f"{time.perf_counter() - start:.6f}"),))
        return state

    async def Reserve(self, request: pb.Reservation, context: Context) -> pb.NodeState:
        async with _reporting(context):
            await self._host.reserve(decode(request.plan, Plan), PlanId(request.replaces) or None)
        return self._state()

    async def Start(self, request: pb.PlanRef, context: Context) -> pb.NodeState:
        async with _reporting(context):
            await self._host.start(PlanId(request.id))
        return self._state()

    async def Release(self, request: pb.PlanRef, context: Context) -> pb.NodeState:
        async with _reporting(context):
            await self._host.release(PlanId(request.id), request.only_if_idle)
        return self._state()

    async def Link(self, messages: AsyncIterator[pb.LinkMessage], context: Context) -> None:
        async def frames() -> AsyncIterator[Frame]:
            async for message in messages:
                yield decode_frame(message.frame)

        async with _reporting(context):
            first = await anext(aiter(messages), None)
            if first is None or not first.HasField("opening"):
                raise Interrupted("a link must begin by naming its plan")
            await self._host.feed(PlanId(first.opening.plan), first.opening.stage, frames())

    async def Generate(self, request: pb.Generation, context: Context) -> None:
        tokens = self._host.generate(PlanId(request.plan), decode(request.job, Job))
        async with _reporting(context), contextlib.aclosing(tokens):
            async for token in tokens:
                await context.write(encode(token, pb.Token))

    async def Read(self, request: pb.Range, context: Context) -> pb.Bytes:
        async with _reporting(context):
            return await self._file_server.read(request)
