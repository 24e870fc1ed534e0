"""The weight cache: one safetensors file a part, converted and ready to map (see docs/storage.md)."""

import errno
import json
import mmap
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch

from cluster.storage import free_bytes, replacing
from engines.checkpoint import DTYPES, read_header
from engines.errors import ModelError
from engines.interface import Part
from engines.kernels.memory import prefer_huge_pages

FORMAT = 1
ALIGNMENT = 64  # a cache line, which the `safetensors` package's own writer doesn't give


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

    def write(self, part: str, tensors: Part) -> None:
        names = {dtype: name for name, dtype in DTYPES.items()}
        entries, pieces, offset, checksum = {}, [], 0, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: _order(*item)):
            pieces.append(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            span = [offset, offset := offset + tensor.nbytes]
            entries[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
            checksum = zlib.crc32(pieces[-1], zlib.crc32(_label(name, span[0], tensor.shape), checksum))
        metadata = {"ringlet_format": str(FORMAT), "crc32": str(checksum)}
        header = json.dumps({"__metadata__": metadata, **entries}).encode()
        header += b" " * (-(8 + len(header)) % ALIGNMENT)
        self.write_file(part, [len(header).to_bytes(8, "little"), header, *pieces])

    def write_file(self, part: str, pieces: Iterable[bytes | memoryview]) -> None:
        try:
            with replacing(self.path(part)) as file:
                file.writelines(pieces)
        except OSError as error:
            raise ModelError(f"can't store weights in {self._folder}: {error.strerror}") from None

    def free_bytes(self) -> int:
        return free_bytes(self._folder)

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


def _order(name: str, tensor: torch.Tensor) -> tuple[bool, int, str]:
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
    tensors, checksum, first = {}, 0, min(entry.offset for entry in entries.values())
    for key, entry in entries.items():
        data = memoryview(region)[entry.offset : entry.offset + entry.length]
        tensors[key] = torch.frombuffer(data, dtype=DTYPES[entry.dtype]).view(entry.shape)
        if verify:
            checksum = zlib.crc32(data, zlib.crc32(_label(key, entry.offset - first, entry.shape), checksum))
    if verify and str(checksum) != metadata["crc32"]:
        raise ValueError("its checksum is wrong")
    return tensors
