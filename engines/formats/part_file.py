"""The file that holds one converted part: safetensors, aligned and with a checksum (see docs/storage.md)."""

import json
import math
import mmap
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engines.errors import ModelError
from engines.formats.checkpoint import DTYPES, TensorInfo
from engines.formats.memory import map_file, prefer_huge_pages
from engines.formats.paging import drop
from engines.formats.pieces import Pieces

FORMAT = 1
ALIGNMENT = 64  # a cache line, which the `safetensors` package's own writer doesn't give
CHUNK = 2 << 20  # a huge page. Linux caches a file in those only if it was written in whole ones.
LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
LARGEST_CHECKSUM = 0xFFFFFFFF

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

PartTensors = Mapping[str, Tensor | Pieces]


class DamagedPart(ModelError):
    """A part's file can't be trusted."""


def write_part(file: IO[bytes], tensors: PartTensors) -> None:
    """Writes a part, holding one piece at a time. The header goes in last, once the checksum is known."""
    ordered = dict(sorted(tensors.items(), key=lambda item: _order(*item)))
    length = len(_header(ordered, LARGEST_CHECKSUM))
    length += -(LENGTH_BYTES + length) % ALIGNMENT

    pending = bytearray(LENGTH_BYTES + length)
    offset = 0
    checksum = 0
    for name, tensor in ordered.items():
        checksum = zlib.crc32(_label(name, offset, tensor.shape), checksum)
        offset += tensor.nbytes
        for data in _chunks(tensor):
            checksum = zlib.crc32(data, checksum)
            pending += data
            if len(pending) >= CHUNK:
                file.write(memoryview(pending)[:CHUNK])
                del pending[:CHUNK]
    file.write(pending)
    file.seek(0)
    file.write(length.to_bytes(LENGTH_BYTES, "little") + _header(ordered, checksum).ljust(length))


def map_part(path: Path, verify: bool) -> dict[str, Tensor]:
    """Returns tensors that are views of the mapped file. With `verify`, it first reads and checks all of it.

    It raises DamagedPart, or OSError if the file can't be opened or mapped.
    """
    with path.open("rb") as file:
        try:
            region = map_file(file.fileno())
        except ValueError:
            raise DamagedPart("it is empty") from None
    prefer_huge_pages(region)
    entries, metadata = _read_header(path, region)
    if metadata.get("ringlet_format") != str(FORMAT):
        raise DamagedPart(f"its format is {metadata.get('ringlet_format')}")
    if verify and str(_checksum(region, entries)) != metadata.get("crc32"):
        raise DamagedPart("its checksum is wrong")
    tensors = {}
    for name, entry in entries.items():
        data = memoryview(region)[entry.offset : entry.offset + entry.length]
        tensors[name] = torch.frombuffer(data, dtype=DTYPES[entry.dtype]).view(entry.shape)
    return tensors


def _order(name: str, tensor: Tensor | Pieces) -> tuple[bool, int, str]:
    """Sorts the tensors of whole cache lines first, so that each starts on one."""
    return tensor.nbytes % ALIGNMENT > 0, -tensor.itemsize, name


def _header(tensors: PartTensors, checksum: int) -> bytes:
    header: dict[str, object] = {"__metadata__": {"ringlet_format": str(FORMAT), "crc32": str(checksum)}}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.nbytes
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        start = end
    return json.dumps(header).encode()


def _label(name: str, offset: int, shape: Sequence[int]) -> bytes:
    """Returns the text that brings a tensor's entry in the header under the checksum."""
    return f"{name} {offset} {list(shape)}".encode()


def _chunks(tensor: Tensor | Pieces) -> Iterator[memoryview]:
    pieces = [tensor] if isinstance(tensor, Tensor) else tensor.checked()
    for piece in pieces:
        for chunk in piece.contiguous().view(-1).view(torch.uint8).split(CHUNK):
            yield chunk.numpy().data


def _read_header(path: Path, region: mmap.mmap) -> tuple[dict[str, TensorInfo], dict[str, str]]:
    """Returns the tensors, in the file's order, and the metadata.

    The `safetensors` package gives no offsets. It does check that the tensors lie end to end and fill the file.
    """
    # This read must be the file's first. Linux then reads all of it in huge pages, but after the package's own
    # read it goes on in small ones.
    offset = LENGTH_BYTES + int.from_bytes(region[:LENGTH_BYTES], "little")
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            layouts = {name: (each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}
    except SafetensorError as error:
        raise DamagedPart(str(error)) from None
    entries = {}
    for name, (dtype, shape) in layouts.items():
        if dtype not in DTYPES or 0 in shape:
            raise DamagedPart(f"{name} is {dtype} of shape {list(shape)}")
        length = math.prod(shape) * DTYPES[dtype].itemsize
        entries[name] = TensorInfo(path.name, dtype, shape, offset, length)
        offset += length
    if not entries:
        raise DamagedPart("it has no tensors")
    if offset != len(region):
        raise DamagedPart("it was replaced while it was being opened")
    return entries, metadata


def _checksum(region: mmap.mmap, entries: Mapping[str, TensorInfo]) -> int:
    """Computes the checksum with little of the file in memory at once, since all of it may not fit."""
    data = torch.frombuffer(region, dtype=torch.uint8)
    checksum = 0
    first = min(entry.offset for entry in entries.values())
    for name, entry in entries.items():
        checksum = zlib.crc32(_label(name, entry.offset - first, entry.shape), checksum)
        end = entry.offset + entry.length
        for start in range(entry.offset, end, CHUNK):
            checksum = zlib.crc32(memoryview(region)[start : min(start + CHUNK, end)], checksum)
            drop(data[max(0, start - CHUNK) : start + CHUNK])  # a fault may map the pages behind it again
    return checksum
