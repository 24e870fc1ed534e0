"""Lasting KV between nodes. It is only a cache, so a peer that fails to answer counts as holding nothing."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import grpc

from cluster.kv_store import KvStore, LayerMask, Records
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.ringlet_pb2_grpc import KvStub, add_KvServicer_to_server
from cluster.peers.roster import Roster
from cluster.peers.transport import Transport
from topology.state import NodeId

T = TypeVar("T")

KV_PROTOCOL = 2  # the first that has lasting KV
FIND_SECONDS = 1  # a new prompt waits for this
PUT_SECONDS = 60
MESSAGE_BYTES = 256 << 10  # unless one record is larger
KEY_BYTES = 20
THREADS = 2


class Wanted(NamedTuple):
    key: bytes
    layers: LayerMask
    holder: NodeId


class KvExchange:
    """Both ends of the `Kv` service. Each method takes this node's own id too."""

    def __init__(self, store: KvStore, roster: Roster, transport: Transport) -> None:
        self.store = store
        self._roster = roster
        self._transport = transport
        self._channels: dict[str, grpc.aio.Channel] = {}  # by address. They carry nothing else.
        self._threads = ThreadPoolExecutor(THREADS, "kv-store")

    def add_to(self, server: grpc.aio.Server) -> None:
        add_KvServicer_to_server(self, server)

    async def watch(self) -> None:
        """Opens the store, and then ends the calls that wait on a peer which is gone."""
        await self.on_thread(self.store.open)
        while True:
            await self._roster.changed.next().wait()
            for address in self._channels.keys() - self._roster.addresses().keys():
                await self._channels.pop(address).close()

    async def on_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def nodes(self) -> list[NodeId]:
        """Lists those that may hold some, this one first."""
        return [self._roster.id, *(peer.id for peer in self._roster.peers() if peer.protocol >= KV_PROTOCOL)]

    async def find(self, node: NodeId, model: str, keys: Sequence[bytes]) -> list[LayerMask]:
        if node == self._roster.id:
            return await self.on_thread(self.store.find, model, keys)
        with self._calling(node) as stub:
            asked = pb.KvList(model=model, items=(pb.KvItem(key=key) for key in keys))
            reply = await stub.Find(asked, timeout=FIND_SECONDS) if stub else pb.KvList()
            if len(reply.items) == len(keys):
                return [_decode_mask(item.layers) for item in reply.items]
        return [0] * len(keys)

    async def put(self, node: NodeId, model: str, key: bytes, records: Records) -> None:
        """Sends one piece of `pieces` to a peer."""
        with self._calling(node) as stub:
            if stub:
                await stub.Put(_message(model, key, records), timeout=PUT_SECONDS)

    async def gather(self, node: NodeId, model: str, wanted: Sequence[Wanted]) -> None:
        """Has that node copy the records into its store, from all of their holders at once."""
        if node != self._roster.id:
            with self._calling(node) as stub:
                if stub:
                    await stub.Gather(_listing(model, wanted))
            return
        by_holder = defaultdict(list)
        for each in wanted:
            by_holder[each.holder].append(each)
        await asyncio.gather(*(self._fetch(holder, model, some) for holder, some in by_holder.items()))

    async def _fetch(self, holder: NodeId, model: str, wanted: Sequence[Wanted]) -> None:
        with self._calling(holder) as stub:
            if stub:
                async for message in stub.Fetch(_listing(model, wanted)):
                    await self._keep(message)

    async def _keep(self, message: pb.KvRecords) -> None:
        if len(message.key) == KEY_BYTES:
            with contextlib.suppress(OSError):
                await self.on_thread(self.store.write, message.model, message.key, dict(message.records))

    @contextlib.contextmanager
    def _calling(self, node: NodeId) -> Iterator[Any]:
        """Yields the peer's stub, or None if it is gone. A call that fails ends the block."""
        address = self._roster.address_of(node)
        if address and address not in self._channels:
            self._channels[address] = self._transport.channel(address)
        try:
            yield KvStub(self._channels[address]) if address else None
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            pass
        except asyncio.CancelledError:  # gRPC reports a closed channel as if our own task had been cancelled
            task = asyncio.current_task()
            if task and task.cancelling():
                raise

    # The peers' calls.

    async def Find(self, request: pb.KvList, context: object) -> pb.KvList:
        found = await self.find(self._roster.id, request.model, [item.key for item in request.items])
        return pb.KvList(items=(pb.KvItem(layers=_encode_mask(layers)) for layers in found))

    async def Fetch(self, request: pb.KvList, context: object) -> AsyncIterator[pb.KvRecords]:
        for item in request.items:
            records = await self.on_thread(
                self.store.read, request.model, item.key, _decode_mask(item.layers)
            )
            for piece in pieces(records):
                yield _message(request.model, item.key, piece)

    async def Put(self, request: pb.KvRecords, context: object) -> pb.Nothing:
        await self._keep(request)
        return pb.Nothing()

    async def Gather(self, request: pb.KvList, context: object) -> pb.Nothing:
        wanted = [Wanted(item.key, _decode_mask(item.layers), NodeId(item.holder)) for item in request.items]
        await self.gather(self._roster.id, request.model, wanted)
        return pb.Nothing()


def pieces(records: Records) -> Iterator[Records]:
    """Splits a key's records into messages that hold a link only briefly."""
    piece: dict[int, bytes | memoryview] = {}
    size = 0
    for layer, data in records.items():
        if piece and size + len(data) > MESSAGE_BYTES:
            yield piece
            piece = {}
            size = 0
        piece[layer] = data
        size += len(data)
    if piece:
        yield piece


def _message(model: str, key: bytes, records: Records) -> pb.KvRecords:
    return pb.KvRecords(model=model, key=key, records={layer: bytes(data) for layer, data in records.items()})


def _listing(model: str, wanted: Sequence[Wanted]) -> pb.KvList:
    items = (pb.KvItem(key=each.key, layers=_encode_mask(each.layers), holder=each.holder) for each in wanted)
    return pb.KvList(model=model, items=items)


def _encode_mask(layers: LayerMask) -> bytes:
    return layers.to_bytes(-(-layers.bit_length() // 8), "little")


def _decode_mask(data: bytes) -> LayerMask:
    return int.from_bytes(data, "little")
