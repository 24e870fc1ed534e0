"""Nodes read each other's copies of a model, so one folder or one download serves them all."""

import asyncio
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import grpc

from cluster.adapters.store import AdapterStore
from cluster.control.catalog import Catalog
from cluster.models.folder import read_range
from cluster.models.hub import Transient
from cluster.models.repository import ModelRepository
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.transport import Transport
from cluster.protocol.errors import Unavailable
from cluster.tasks import Signal
from engines.errors import ModelError
from topology.state import Model

CHUNK_BYTES = 4 << 20
CHUNK_SECONDS = 120  # the peer may have to download it first
LENDING_THREADS = 4


class PeerFileClient:
    """Reads from peers. It blocks, on connections that carry nothing else."""

    def __init__(self) -> None:
        self._addresses: Callable[[], dict[str, str]] = dict
        self._channels: dict[str, grpc.Channel] = {}
        self._helpful = ""

    def open(self, transport: Transport, addresses: Callable[[], dict[str, str]]) -> None:
        """Until now there are no peers: a node reads its own models before it has a key."""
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
        which = {"model": model.name, "revision": model.revision, "name": name, "keep": keep}
        for address in self._peers():
            data = bytearray()
            try:
                for at in range(offset, offset + length, CHUNK_BYTES):
                    size = min(CHUNK_BYTES, offset + length - at)
                    data += self._call(address, **which, offset=at, length=size).data
            except ModelError as error:
                faults.append(error)
            else:
                if len(data) == length:
                    return data
        # Why a peer lacks it says less than why this node does.
        raise next((fault for fault in faults if isinstance(fault, Transient)), ModelError())

    def copies(self, model: Model, part: str) -> Iterator[Iterator[bytes]]:
        return self._copies(model=model.name, revision=model.revision, precision=model.precision, name=part)

    def adapter_copies(self, revision: str, part: str) -> Iterator[Iterator[bytes]]:
        return self._copies(adapter=True, revision=revision, name=part)

    def _copies(self, **which: Any) -> Iterator[Iterator[bytes]]:
        def pieces(address: str) -> Iterator[bytes]:
            offset = 0
            size = 1
            while offset < size:
                reply = self._call(address, **which, offset=offset, length=CHUNK_BYTES)
                offset = offset + CHUNK_BYTES
                size = reply.size
                yield reply.data

        return map(pieces, self._peers())

    def _peers(self) -> list[str]:
        return sorted(self._addresses(), key=lambda address: address != self._helpful)

    def _call(self, address: str, **fields: Any) -> pb.Bytes:
        channel = self._channels.get(address) or self._channels.setdefault(
            address, self._transport.blocking_channel(address)
        )
        try:
            stub: Any = NodeStub(channel)
            reply: pb.Bytes = stub.Read(pb.Range(**fields), CHUNK_SECONDS)
        except (grpc.RpcError, ValueError) as error:  # ValueError: the channel has been closed
            if isinstance(error, grpc.Call) and error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                raise ModelError(error.details()) from None
            raise Transient(f"node {self._addresses().get(address, address)} stopped sending") from None
        self._helpful = address
        return reply


class PeerFileServer:
    """Serves the files of the cluster's models and adapters, and no others."""

    def __init__(self, repository: ModelRepository, adapter_store: AdapterStore, catalog: Catalog) -> None:
        self._repository = repository
        self._adapter_store = adapter_store
        self._catalog = catalog
        self._threads = ThreadPoolExecutor(LENDING_THREADS, "lender")

    async def read(self, asked: pb.Range) -> pb.Bytes:
        if asked.adapter:
            return await self._run(self._read_adapter, asked)
        for model in (each for known in self._catalog.models() for each in (known, *known.drafts)):
            if (model.name, model.revision) == (asked.model, asked.revision):
                return await self._run(self._read, model, asked)
        raise Unavailable(f"it does not know {asked.model}")

    async def _run(self, read: Callable[..., pb.Bytes], *arguments: Any) -> pb.Bytes:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, read, *arguments)
        except (ModelError, OSError) as error:
            raise Unavailable(str(error)) from None

    def _read_adapter(self, asked: pb.Range) -> pb.Bytes:
        path = self._adapter_store.store(asked.revision).path(asked.name)
        if not re.fullmatch(r"[\w-]+", asked.name) or asked.offset >= (size := path.stat().st_size):
            raise ModelError(f"the adapter has no such bytes of {asked.name}")
        length = min(asked.length, CHUNK_BYTES, size - asked.offset)
        return pb.Bytes(data=bytes(read_range(path, asked.offset, length)), size=size)

    def _read(self, model: Model, asked: pb.Range) -> pb.Bytes:
        files = self._repository.files(model)
        size = None
        path = None
        if not asked.precision:
            size = files.sizes.get(asked.name)
        elif re.fullmatch(r"[\w-]+", asked.name):
            path = self._repository.store(replace(model, precision=asked.precision)).path(asked.name)
            size = path.stat().st_size
        if size is None or asked.offset >= size:
            raise ModelError(f"{model.name} has no such bytes of {asked.name}")
        length = min(asked.length, CHUNK_BYTES, size - asked.offset)
        if path:
            return pb.Bytes(data=bytes(read_range(path, asked.offset, length)), size=size)
        return pb.Bytes(
            data=bytes(files.read_for_peer(asked.name, asked.offset, length, asked.keep)), size=size
        )
