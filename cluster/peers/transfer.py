"""Nodes read each other's copies of a model, so one folder or one download serves them all."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

import grpc

from cluster.models.calls import current_call
from cluster.models.folder import read_range
from cluster.models.peer_files import PartSet
from cluster.models.repository import ModelRepository
from cluster.models.retries import Transient
from cluster.models.store import Copies, PartStore
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.transport import Transport
from cluster.protocol.errors import Unavailable
from cluster.tasks import Signal
from engines.errors import ModelError
from topology.state import Model

CHUNK_BYTES = 4 << 20
YIELDING_CHUNK_BYTES = (
    256 << 10
)  # for background work while answers run, so that no frame waits long behind it
CHUNK_SECONDS = 120  # the peer may have to download it first
SERVER_THREADS = 4


class PeerFileClient:
    """Reads from peers. It blocks, on connections that carry nothing else."""

    def __init__(self) -> None:
        self._addresses: Callable[[], dict[str, str]] = dict
        self._channels: dict[str, grpc.Channel] = {}
        self._last_answered = ""

    def open(self, transport: Transport, addresses: Callable[[], dict[str, str]]) -> None:
        """Starts to use peers. Until then there are none: a node reads its own models before it has a key."""
        self._transport = transport
        self._addresses = addresses

    async def watch(self, changed: Signal) -> None:
        """Ends the reads that wait on a peer which is gone."""
        while True:
            await changed.next().wait()
            for address in self._channels.keys() - self._addresses().keys():
                self._channels.pop(address).close()

    def read(self, model: Model, name: str, offset: int, length: int, keep: bool) -> bytearray:
        faults = []
        for address in self._peers():
            data = bytearray()
            try:
                chunk_bytes = _chunk_bytes()
                for at in range(offset, offset + length, chunk_bytes):
                    asked = pb.Range(
                        model=model.name,
                        revision=model.revision,
                        name=name,
                        offset=at,
                        length=min(chunk_bytes, offset + length - at),
                        keep=keep,
                    )
                    data += self._call(address, asked).data
            except ModelError as error:
                faults.append(error)
            else:
                if len(data) == length:
                    return data
        # Why a peer lacks it says less than why this node does.
        raise next((fault for fault in faults if isinstance(fault, Transient)), ModelError())

    def copies(self, parts: PartSet, part: str) -> Copies:
        return (self._part_file(address, parts, part) for address in self._peers())

    def _part_file(self, address: str, parts: PartSet, part: str) -> Iterator[bytes]:
        offset = 0
        while True:
            asked = pb.Range(
                adapter=parts.is_adapter,
                model=parts.model,
                revision=parts.revision,
                precision=parts.precision,
                name=part,
                offset=offset,
                length=_chunk_bytes(),
            )
            reply = self._call(address, asked)
            yield reply.data
            offset += asked.length
            if offset >= reply.size:
                return

    def _peers(self) -> list[str]:
        """Returns their addresses, starting with the one that answered last."""
        return sorted(self._addresses(), key=lambda address: address != self._last_answered)

    def _call(self, address: str, asked: pb.Range) -> pb.Bytes:
        channel = self._channels.get(address)
        if channel is None:
            channel = self._channels.setdefault(address, self._transport.blocking_channel(address))
        try:
            stub: Any = NodeStub(channel)
            reply: pb.Bytes = stub.Read(asked, CHUNK_SECONDS)
        except (grpc.RpcError, ValueError) as error:  # ValueError: the channel has been closed
            if isinstance(error, grpc.Call) and error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                raise ModelError(error.details()) from None
            raise Transient(f"node {self._addresses().get(address, address)} stopped sending") from None
        self._last_answered = address
        current_call().give_way()
        return reply


def _chunk_bytes() -> int:
    pacer = current_call().pacer
    return YIELDING_CHUNK_BYTES if pacer and pacer.is_yielding() else CHUNK_BYTES


class AdapterParts(Protocol):
    def store(self, revision: str) -> PartStore: ...


class PeerFileServer:
    """Serves the files of the cluster's models and adapters, and no others."""

    def __init__(
        self, repository: ModelRepository, adapters: AdapterParts, models: Callable[[], Iterable[Model]]
    ) -> None:
        self._repository = repository
        self._adapters = adapters
        self._models = models
        self._threads = ThreadPoolExecutor(SERVER_THREADS, "peer-files")

    async def read(self, asked: pb.Range) -> pb.Bytes:
        model = None if asked.adapter else self._find_model(asked)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._read, model, asked)
        except (ModelError, OSError) as error:
            raise Unavailable(str(error)) from None

    def _find_model(self, asked: pb.Range) -> Model:
        for known in self._models():
            for model in (known, *known.companions):
                if model.name == asked.model and model.revision == asked.revision:
                    return model
        raise Unavailable(f"it does not know {asked.model}")

    def _read(self, model: Model | None, asked: pb.Range) -> pb.Bytes:
        """Reads from an adapter's part if there is no model, and else from the model's part or original file."""
        if model is None:
            return _read_part(self._adapters.store(asked.revision), "the adapter", asked)
        if asked.precision:
            store = self._repository.store(replace(model, precision=asked.precision))
            return _read_part(store, model.name, asked)
        files = self._repository.files(model)
        size = files.sizes.get(asked.name, 0)
        data = files.read_for_peer(asked.name, asked.offset, _length(asked, size, model.name), asked.keep)
        return pb.Bytes(data=bytes(data), size=size)


def _read_part(store: PartStore, owner: str, asked: pb.Range) -> pb.Bytes:
    path = store.path(asked.name)
    size = path.stat().st_size if re.fullmatch(r"[\w-]+", asked.name) else 0
    data = read_range(path, asked.offset, _length(asked, size, owner))
    return pb.Bytes(data=bytes(data), size=size)


def _length(asked: pb.Range, size: int, owner: str) -> int:
    """Returns how many bytes to send from a file of that size."""
    if asked.offset >= size:
        raise ModelError(f"{owner} has no such bytes of {asked.name}")
    return min(asked.length, CHUNK_BYTES, size - asked.offset)
