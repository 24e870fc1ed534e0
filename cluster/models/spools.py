"""Downloads a group of tensors ahead of its reads.

Conversion reads a layer in small slices, and not in the file's order. A spool holds the layer meanwhile, on disk
unless it is small, so that neither the number of requests nor the memory depends on those reads.
"""

import contextlib
import functools
import io
import math
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from cluster.config.storage import free_bytes
from cluster.models.calls import POLL_SECONDS, BlockingCall, current_call
from cluster.models.ranges import CONNECTIONS, TensorGroup, TensorGroups
from engines.errors import ModelError

WRITE_BYTES = 1 << 20  # what a connection holds before it writes
MEMORY_BYTES = 32 << 20  # for the spools of one part, and for all that serve peers
DISK_FACTOR = 4  # free disk over a spool's size: there may be two, each beside the part that is made from it
PEER_SPOOLS = 8
PEER_IDLE_SECONDS = 30
PEER_PATIENCE_SECONDS = 20  # well within the time that a peer waits for its answer

Stream = Callable[[str, int, int], Generator[bytes, None, None]]  # of a file, from a start up to an end


def rechunk(chunks: Iterable[bytes], size: int) -> Iterator[bytearray]:
    """Yields the same bytes in pieces of that size. The last may be shorter."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= size:
            yield held[:size]
            del held[:size]
    if held:
        yield held


@dataclass
class _Download:
    span: range
    position: int  # of its first byte in the spool
    reached: int  # the offset in the file up to which it is there
    running: bool = False
    error: Exception | None = None


class Spool:
    """One group's bytes, as they arrive on several connections."""

    def __init__(self, group: TensorGroup, stream: Stream, file: IO[bytes]) -> None:
        self.memory = group.size if isinstance(file, io.BytesIO) else 0
        self._name = group.file
        self._stream = stream
        self._file = file
        self._call = BlockingCall()
        self._changed = threading.Condition()
        self._downloads = []
        position = 0
        for span in group.ranges:
            self._downloads.append(_Download(span, position, reached=span.start))
            position += len(span)
        self._awaited = self._downloads[0]

    def read(self, offset: int, length: int, patience: float = math.inf) -> bytearray | None:
        """Returns None if they are not all its bytes, or don't come in time. A download that failed goes on."""
        end = offset + length
        needed = [each for each in self._downloads if each.span.start < end and offset < each.span.stop]
        if sum(min(end, each.span.stop) - max(offset, each.span.start) for each in needed) < length:
            return None
        deadline = time.monotonic() + patience
        with self._changed:
            for download in needed:
                if not self._wait_for(download, min(end, download.span.stop), deadline):
                    return None
            if self._file.closed:
                return None
            try:
                self._file.seek(needed[0].position + offset - needed[0].span.start)
                return bytearray(self._file.read(length))
            except OSError as error:
                raise self._disk_fault(error) from None

    def close(self) -> None:
        self._call.cancelled.set()
        with self._changed, contextlib.suppress(OSError):  # its last bytes may not fit on the disk
            self._file.close()

    def _wait_for(self, download: _Download, offset: int, deadline: float) -> bool:
        call = current_call()
        if download.reached < offset:
            for each in self._downloads:
                each.error = None
        while download.reached < offset:
            call.check()
            if download.error:
                raise download.error
            if self._file.closed or time.monotonic() > deadline:
                return False
            self._awaited = download
            self._start_downloads()
            self._changed.wait(POLL_SECONDS)
        return True

    def _start_downloads(self) -> None:
        """Fills the free connections, with the awaited range first. After a failure it starts no other."""
        has_failed = any(each.error for each in self._downloads)
        free = CONNECTIONS - sum(1 for each in self._downloads if each.running)
        for download in [self._awaited] if has_failed else [self._awaited, *self._downloads]:
            is_due = download.reached < download.span.stop and not (download.running or download.error)
            if is_due and free > 0 and not self._file.closed:
                free -= 1
                download.running = True
                work = functools.partial(self._download, download)
                threading.Thread(target=self._call.run, args=[work], name="download", daemon=True).start()

    def _download(self, download: _Download) -> None:
        fault: Exception | None = None
        try:
            with contextlib.closing(self._stream(self._name, download.reached, download.span.stop)) as chunks:
                for data in rechunk(chunks, WRITE_BYTES):
                    with self._changed:
                        self._call.check()
                        self._file.seek(download.position + download.reached - download.span.start)
                        self._file.write(data)
                        download.reached += len(data)
                        self._changed.notify_all()
        except OSError as error:
            fault = self._disk_fault(error)
        except Exception as error:  # the reader raises it
            fault = error
        with self._changed:
            download.running = False
            download.error = None if self._file.closed else fault
            self._start_downloads()
            self._changed.notify_all()

    def _disk_fault(self, error: OSError) -> ModelError:
        return ModelError(f"can't store the download of {self._name}: {error.strerror}")


@dataclass(frozen=True)
class SpoolMaker:
    groups: TensorGroups
    stream: Stream
    folder: Path | None

    def make(self, group: TensorGroup, offset: int, length: int, others: Iterable[Spool]) -> Spool | None:
        """Returns a spool for the group of that read, unless it would not pay or there is no room for it."""
        if not group.is_layer and (offset != group.ranges[0].start or length >= group.size):
            return None  # it is a sample of the tensor, or all of it
        if sum(spool.memory for spool in others) + group.size <= MEMORY_BYTES:
            return Spool(group, self.stream, io.BytesIO())
        with contextlib.suppress(OSError):
            if self.folder and free_bytes(self.folder) >= DISK_FACTOR * group.size:
                return Spool(group, self.stream, tempfile.TemporaryFile(dir=self.folder))
        return None


class PartSpools:
    """The spools of one thread, while it makes one part."""

    def __init__(self, maker: SpoolMaker) -> None:
        self._maker = maker
        self._spools: dict[TensorGroup, Spool | None] = {}

    def read(self, name: str, offset: int, length: int) -> bytearray | None:
        """Returns None if the bytes need a request of their own."""
        group = self._maker.groups.at(name, offset)
        if group is None:
            return None
        if group not in self._spools:  # later on, a spool would download again what has been read
            self._spools[group] = self._maker.make(group, offset, length, filter(None, self._spools.values()))
        spool = self._spools[group]
        return spool.read(offset, length) if spool else None

    def close(self) -> None:
        for spool in filter(None, self._spools.values()):
            spool.close()


@dataclass
class _PeerSpool:
    spool: Spool
    unread: int  # bytes
    read_at: float = field(default_factory=time.monotonic)
    offsets: set[int] = field(default_factory=set)  # of the reads so far


class PeerSpools:
    """The spools for peers that download through this node. A peer doesn't say when it is done, so they expire."""

    def __init__(self, maker: SpoolMaker) -> None:
        self._maker = maker
        self._lock = threading.Lock()
        self._spools: dict[TensorGroup, _PeerSpool] = {}

    def read(self, name: str, offset: int, length: int) -> bytearray | None:
        """Returns None if the bytes need a request of their own."""
        group = self._maker.groups.at(name, offset)
        if group is None:
            return None
        with self._lock:
            held = self._spools.get(group) or self._open(group, offset, length)
        if held is None or offset in held.offsets:  # the peer may have found those bytes damaged
            return None
        held.read_at = time.monotonic()
        data = held.spool.read(offset, length, PEER_PATIENCE_SECONDS)
        with self._lock:
            held.read_at = time.monotonic()
            held.offsets.add(offset)
            held.unread -= length
        return data

    def _open(self, group: TensorGroup, offset: int, length: int) -> _PeerSpool | None:
        for finished in [each for each, held in self._spools.items() if held.unread <= 0]:
            self._spools.pop(finished).spool.close()
        if len(self._spools) >= PEER_SPOOLS:
            return None
        spool = self._maker.make(group, offset, length, (held.spool for held in self._spools.values()))
        if spool is None:
            return None
        held = _PeerSpool(spool, unread=group.size)
        self._spools[group] = held
        threading.Thread(target=self._expire, args=[group, held], name="spool-expiry", daemon=True).start()
        return held

    def _expire(self, group: TensorGroup, held: _PeerSpool) -> None:
        while self._spools.get(group) is held:
            time.sleep(max(0, held.read_at + PEER_IDLE_SECONDS - time.monotonic()))
            with self._lock:
                if self._spools.get(group) is held and time.monotonic() >= held.read_at + PEER_IDLE_SECONDS:
                    self._spools.pop(group).spool.close()
