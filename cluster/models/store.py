"""The weight cache: one safetensors file a part, converted and ready to map (see docs/storage.md)."""

import contextlib
import errno
import json
import logging
import mmap
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from cluster.config.storage import free_bytes, replacing
from engines.errors import ModelError
from engines.formats.checkpoint import DTYPES, TensorInfo, read_header
from engines.formats.memory import prefer_huge_pages
from engines.formats.pieces import Pieces
from engines.interface import MappedPart, Part
from engines.offload.paging import drop

log = logging.getLogger(__name__)

FORMAT = 1
ALIGNMENT = 64  # a cache line, which the `safetensors` package's own writer doesn't give
CHUNK = 2 << 20  # a huge page. Linux caches a file in those only if it was written in whole ones.


class Damaged(ModelError):
    """A stored part can't be trusted. It has been deleted, so that it is fetched again."""


class PartStore:
    """The parts of one model, at one revision and precision."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verified: set[tuple[str, int, int]] = set()

    def path(self, part: str) -> Path:
        return self._folder / f"{part}.safetensors"

    def has(self, part: str) -> bool:
        return self.path(part).is_file()

    def write(self, part: str, tensors: Mapping[str, Tensor | Pieces]) -> None:
        """It holds one piece at a time. The header goes in last, once the checksum is known."""
        ordered = sorted(tensors.items(), key=lambda item: _order(*item))
        names = {dtype: name for name, dtype in DTYPES.items()}
        entries = {}
        starts = {}
        offset = 0
        checksum = 0
        for name, tensor in ordered:
            starts[name], span = offset, [offset, offset := offset + tensor.nbytes]
            entries[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}

        def header(checksum: int) -> bytes:
            metadata = {"ringlet_format": str(FORMAT), "crc32": str(checksum)}
            return json.dumps({"__metadata__": metadata, **entries}).encode()

        length = len(header(0xFFFFFFFF))
        length += -(8 + length) % ALIGNMENT
        with self._writing(part) as file:
            pending = bytearray(8 + length)
            for name, tensor in ordered:
                checksum = zlib.crc32(_label(name, starts[name], tensor.shape), checksum)
                for data in _chunks(tensor):
                    checksum = zlib.crc32(data, checksum)
                    pending += data
                    if len(pending) >= CHUNK:
                        file.write(memoryview(pending)[:CHUNK])
                        del pending[:CHUNK]
            file.write(pending)
            file.seek(0)
            file.write(length.to_bytes(8, "little") + header(checksum).ljust(length))

    def copy(self, part: str, copies: Iterable[Iterable[bytes | memoryview]]) -> bool:
        """Takes the first of the peers' copies that comes whole and sound, if any does."""
        for pieces in copies:
            with contextlib.suppress(ModelError):  # the peer lacks it or is lost, or its copy is damaged
                with self._writing(part) as file:
                    file.writelines(pieces)
                self.read(part)
                return True
        return False

    @contextlib.contextmanager
    def _writing(self, part: str) -> Iterator[IO[bytes]]:
        try:
            with replacing(self.path(part)) as file:
                yield file
        except OSError as error:
            raise ModelError(f"can't store weights in {self._folder}: {error.strerror}") from None

    def free_bytes(self) -> int:
        return free_bytes(self._folder)

    def read_fetched(self, part: str, fetch: Callable[[], None]) -> Part:
        """`fetch` stores the part if it is missing. A damaged one is fetched once more."""
        fetch()
        try:
            return self.read(part)
        except Damaged as error:
            log.warning("%s; fetching it again", error)
        fetch()
        return self.read(part)

    def read(self, part: str) -> Part:
        """Tensors that are views of the mapped file. The first read of a file checks all of it."""
        path = self.path(part)
        try:
            stat = path.stat()
            version = (part, stat.st_ino, stat.st_mtime_ns)
            tensors = _tensors(path, verify=version not in self._verified)
        except (ModelError, ValueError, KeyError, TypeError) as error:
            fault = str(error)  # the file is deleted below, once nothing maps it: Windows insists
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            raise ModelError(f"can't read {path}: {error.strerror}") from None
        else:
            self._verified.add(version)
            return tensors
        path.unlink(missing_ok=True)
        raise Damaged(f"{path} was damaged ({fault})")


def _chunks(tensor: Tensor | Pieces) -> Iterator[memoryview]:
    for piece in [tensor] if isinstance(tensor, Tensor) else tensor.checked():
        for chunk in piece.contiguous().view(-1).view(torch.uint8).split(CHUNK):
            yield chunk.numpy().data


def _order(name: str, tensor: Tensor | Pieces) -> tuple[bool, int, str]:
    """Tensors of whole cache lines go first, so that each starts on one."""
    return tensor.nbytes % ALIGNMENT > 0, -tensor.itemsize, name


def _label(name: str, offset: int, shape: tuple[int, ...]) -> bytes:
    """Brings the header under the checksum."""
    return f"{name} {offset} {list(shape)}".encode()


def _tensors(path: Path, verify: bool) -> Part:
    with path.open("rb") as file:
        region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    prefer_huge_pages(region)
    entries, metadata = read_header(path.name, len(region), lambda at, length: region[at : at + length])
    if metadata["ringlet_format"] != str(FORMAT):
        raise ValueError(f"its format is {metadata['ringlet_format']}")
    tensors = MappedPart()
    for key, entry in entries.items():
        data = memoryview(region)[entry.offset : entry.offset + entry.length]
        tensors[key] = torch.frombuffer(data, dtype=DTYPES[entry.dtype]).view(entry.shape)
    if verify and str(_checksum(region, entries)) != metadata["crc32"]:
        raise ValueError("its checksum is wrong")
    return tensors


def _checksum(region: mmap.mmap, entries: Mapping[str, TensorInfo]) -> int:
    """It keeps little of the file in memory at once, since all of it may not fit."""
    data = torch.frombuffer(region, dtype=torch.uint8)
    checksum = 0
    first = min(entry.offset for entry in entries.values())
    for key, entry in entries.items():
        checksum = zlib.crc32(_label(key, entry.offset - first, entry.shape), checksum)
        for at in range(entry.offset, end := entry.offset + entry.length, CHUNK):
            checksum = zlib.crc32(memoryview(region)[at : min(at + CHUNK, end)], checksum)
            drop(data[max(0, at - CHUNK) : at + CHUNK])  # a fault may map the pages behind it again
    return checksum
