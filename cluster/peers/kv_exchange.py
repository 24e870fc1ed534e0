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
from cluster.peers.kv_codec import KeyRecords, decode_records, encode_records
from cluster.peers.roster import Roster
from cluster.peers.transport import Transport
from topology.state import NodeId

T = TypeVar("T")

KV_PROTOCOL = 2  # the first that has lasting KV
FIND_SECONDS = 1  # a new prompt waits for this
PUT_SECONDS = 60
FETCHED_BYTES = (
    1 << 20
)  # in a message, about. A message costs as much CPU time as some 300 KiB of its contents.
KEY_BYTES = 20
THREADS = 2
SERVICE = "ringlet.Kv"


class Wanted(NamedTuple):
    key: bytes
    layers: LayerMask
    holder: NodeId


class _Stub:
    """Its `KvRecords` are bytes, which `kv_codec` writes and reads."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        listing = pb.KvList.SerializeToString
        self.channel = channel
        self.find = channel.unary_unary(f"/{SERVICE}/Find", listing, pb.KvList.FromString)
        self.fetch: Any = channel.unary_stream(f"/{SERVICE}/Fetch", listing)
        self.put: Any = channel.unary_unary(f"/{SERVICE}/Put")
        self.gather: Any = channel.unary_unary(f"/{SERVICE}/Gather", listing)


class KvExchange:
    """Both ends of the `Kv` service. Each method takes this node's own id too."""

    def __init__(self, store: KvStore, roster: Roster, transport: Transport) -> None:
        self.store = store
        self._roster = roster
        self._transport = transport
        self._stubs: dict[str, _Stub] = {}  # by address. Their channels carry nothing else.
        self._threads = ThreadPoolExecutor(THREADS, "kv-store")

    def add_to(self, server: grpc.aio.Server) -> None:
        unary = grpc.unary_unary_rpc_method_handler
        listing = pb.KvList.FromString
        handlers = {
            "Find": unary(self.Find, listing, pb.KvList.SerializeToString),
            "Fetch": grpc.unary_stream_rpc_method_handler(self.Fetch, listing),
            "Put": unary(self.Put, None, pb.Nothing.SerializeToString),
            "Gather": unary(self.Gather, listing, pb.Nothing.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def watch(self) -> None:
        """Opens the store, and then ends the calls that wait on a peer which is gone."""
        await self.on_thread(self.store.open)
        await self.on_thread(self.store.delete_old_format)
        while True:
            await self._roster.changed.next().wait()
            for address in self._stubs.keys() - self._roster.addresses().keys():
                await self._stubs.pop(address).channel.close()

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
            reply = await stub.find(asked, timeout=FIND_SECONDS) if stub else pb.KvList()
            if len(reply.items) == len(keys):
                return [_decode_mask(item.layers) for item in reply.items]
        return [0] * len(keys)

    async def put(self, node: NodeId, model: str, items: Sequence[KeyRecords]) -> bool:
        """Sends one message to a peer, and says whether it arrived."""
        with self._calling(node) as stub:
            if stub:
                await stub.put(encode_records(model, items), timeout=PUT_SECONDS)
                return True
        return False

    async def gather(self, node: NodeId, model: str, wanted: Sequence[Wanted]) -> None:
        """Has that node copy the records into its store, from all of their holders at once."""
        if node != self._roster.id:
            with self._calling(node) as stub:
                if stub:
                    await stub.gather(_listing(model, wanted))
            return
        by_holder = defaultdict(list)
        for each in wanted:
            by_holder[each.holder].append(each)
        await asyncio.gather(*(self._fetch(holder, model, some) for holder, some in by_holder.items()))

    async def _fetch(self, holder: NodeId, model: str, wanted: Sequence[Wanted]) -> None:
        with self._calling(holder) as stub:
            if stub:
                async for message in stub.fetch(_listing(model, wanted)):
                    await self.on_thread(self._keep, message)

    def _keep(self, message: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            model, items = decode_records(message)
            for key, records in items:
                if len(key) == KEY_BYTES:
                    self.store.write(model, key, records)

    def _messages(self, request: pb.KvList) -> Iterator[bytes]:
        """Reads the records that a peer asks for. It blocks."""
        items = []
        size = 0
        for item in request.items:
            records = self.store.read(request.model, item.key, _decode_mask(item.layers))
            for piece in pieces(records, FETCHED_BYTES):
                items.append(KeyRecords(item.key, piece))
                size += sum(map(len, piece.values()))
                if size >= FETCHED_BYTES or not request.takes_more:
                    yield encode_records(request.model, items)
                    items = []
                    size = 0
        if items:
            yield encode_records(request.model, items)

    @contextlib.contextmanager
    def _calling(self, node: NodeId) -> Iterator[_Stub | None]:
        """Yields the peer's stub, or None if it is gone. A call that fails ends the block."""
        address = self._roster.address_of(node)
        if address and address not in self._stubs:
            self._stubs[address] = _Stub(self._transport.channel(address))
        try:
            yield self._stubs[address] if address else None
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

    async def Fetch(self, request: pb.KvList, context: object) -> AsyncIterator[bytes]:
        messages = self._messages(request)
        while message := await self.on_thread(next, messages, b""):
            yield message

    async def Put(self, request: bytes, context: object) -> pb.Nothing:
        await self.on_thread(self._keep, request)
        return pb.Nothing()

    async def Gather(self, request: pb.KvList, context: object) -> pb.Nothing:
        wanted = [Wanted(item.key, _decode_mask(item.layers), NodeId(item.holder)) for item in request.items]
        await self.gather(self._roster.id, request.model, wanted)
        return pb.Nothing()


def pieces(records: Records, most_bytes: int) -> Iterator[Records]:
    """Splits a key's records into pieces of that size at most, unless one record is larger."""
    piece: dict[int, bytes | memoryview] = {}
    size = 0
    for layer, data in records.items():
        if piece and size + len(data) > most_bytes:
            yield piece
            piece = {}
            size = 0
        piece[layer] = data
        size += len(data)
    if piece:
        yield piece


def _listing(model: str, wanted: Sequence[Wanted]) -> pb.KvList:
    items = (pb.KvItem(key=each.key, layers=_encode_mask(each.layers), holder=each.holder) for each in wanted)
    return pb.KvList(model=model, items=items, takes_more=True)


def _encode_mask(layers: LayerMask) -> bytes:
    return layers.to_bytes(-(-layers.bit_length() // 8), "little")


def _decode_mask(data: bytes) -> LayerMask:
    return int.from_bytes(data, "little")
