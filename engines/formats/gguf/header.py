"""Parses the headers of a model's GGUF files, reading them by byte range."""

import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from engines.errors import ModelError
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf.metadata import LENGTH, Metadata, Strings, Value
from engines.formats.signatures import SIGNATURE_BYTES, refuse_other_kinds

READ_AHEAD = 1 << 18
MAX_HEADER_BYTES = 1 << 26  # the largest vocabularies take about 16 MB
MAX_ITEMS = 1 << 16  # of keys, and of tensors
MAX_DIMENSIONS = 4
SCALARS: dict[int, np.dtype[Any]] = {
    GGUFValueType.UINT8: np.dtype("u1"),
    GGUFValueType.INT8: np.dtype("i1"),
    GGUFValueType.UINT16: np.dtype("<u2"),
    GGUFValueType.INT16: np.dtype("<i2"),
    GGUFValueType.UINT32: np.dtype("<u4"),
    GGUFValueType.INT32: np.dtype("<i4"),
    GGUFValueType.UINT64: np.dtype("<u8"),
    GGUFValueType.INT64: np.dtype("<i8"),
    GGUFValueType.FLOAT32: np.dtype("<f4"),
    GGUFValueType.FLOAT64: np.dtype("<f8"),
    GGUFValueType.BOOL: np.dtype("?"),
}


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]  # by GGUF's names


class _Reader:
    """A cursor over the start of a file. Which ranges it reads depends only on the file's content."""

    def __init__(self, files: Files, name: str) -> None:
        self._files = files
        self.name = name
        self.size = files.sizes[name]
        self._data = bytearray()
        self.position = 0

    def malformed(self, why: str) -> NoReturn:
        raise ModelError(f"{self.name} is malformed: {why}")

    def _reach(self, end: int) -> None:
        """Reads at least up to `end`, to which the header is known to go on."""
        held = len(self._data)
        if end <= held:
            return
        if end > self.size:
            raise ModelError(f"{self.name} is cut short or malformed: its header runs past its end")
        if end > MAX_HEADER_BYTES:
            self.malformed(f"its header is over {MAX_HEADER_BYTES} bytes")
        self._data += self._files.read(self.name, held, min(end + READ_AHEAD, self.size) - held, keep=True)

    def take(self, length: int) -> bytes:
        start = self.position
        self.position += length
        self._reach(self.position)
        return bytes(self._data[start : self.position])

    def unsigned(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def string(self) -> str:
        return self.take(self.unsigned(8)).decode("utf-8", "replace")

    def strings(self, count: int) -> Strings:
        data = self._data
        unpack = LENGTH.unpack_from
        at = self.position
        last = -1
        for left in range(count, 0, -1):
            if at > last:
                self._reach(at + 8 * left)  # each has at least its length, which makes for large reads
                last = len(data) - 8
            at += 8 + unpack(data, at)[0]
        return Strings(count, self.take(at - self.position))


def read_header(files: Files) -> Header:
    """Reads the header of one file, or joins those of a split model, whose first file has the metadata."""
    names = sorted(name for name in files.sizes if name.lower().endswith(".gguf"))
    if not names:
        raise ModelError("there is no .gguf file")
    parts = [_read_part(_Reader(files, name)) for name in names]
    tensors: dict[str, TensorInfo] = {}
    for index, (name, part) in enumerate(zip(names, parts, strict=True)):
        count = part.metadata.count("split.count", 1, least=0) or 1
        if count != len(names):
            raise ModelError(f"{name} belongs to a model in {count} file(s), but there are {len(names)}")
        number = part.metadata.count("split.no", 0, least=0)
        if number != index:
            raise ModelError(f"{name} should be part {index + 1} of {count}, but holds part {number + 1}")
        repeated = tensors.keys() & part.tensors.keys()
        if repeated:
            raise ModelError(f"{name} repeats the tensor {min(repeated)} of an earlier part")
        tensors |= part.tensors
    return Header(parts[0].metadata, tensors)


def _read_part(reader: _Reader) -> Header:
    _check_version(reader)
    tensor_count = reader.unsigned(8)
    key_count = reader.unsigned(8)
    if max(tensor_count, key_count) > MAX_ITEMS:
        reader.malformed(f"it claims {tensor_count} tensors and {key_count} keys")
    values: dict[str, Value] = {}
    for _ in range(key_count):
        key = _read_name(reader)
        if key in values:
            reader.malformed(f"it has {key} twice")
        values[key] = _read_value(reader, key)
    tensors: dict[str, TensorInfo] = {}
    for _ in range(tensor_count):
        name = _read_name(reader)
        if name in tensors:
            reader.malformed(f"it has {name} twice")
        tensors[name] = _read_tensor(reader, name)

    metadata = Metadata(values)
    alignment = metadata.count("general.alignment", 32)
    start = reader.position + -reader.position % alignment
    end = start
    for name, entry in sorted(tensors.items(), key=lambda item: item[1].offset):
        if entry.offset % alignment or start + entry.offset < end:
            reader.malformed(f"{name} is not aligned, or overlaps another tensor")
        end = start + entry.offset + entry.length
        if end > reader.size:
            raise ModelError(
                f"{reader.name} is cut short: it has {reader.size} bytes, and {name} ends at {end}"
            )
        tensors[name] = replace(entry, offset=start + entry.offset)
    return Header(metadata, tensors)


def _check_version(reader: _Reader) -> None:
    magic = reader.take(min(4, reader.size))
    if magic in (b"lmgg", b"fmgg", b"tjgg"):
        raise ModelError(f"{reader.name} is in a GGML format older than GGUF; convert the model again")
    if magic != b"GGUF":
        start = magic + reader.take(min(SIGNATURE_BYTES, reader.size) - len(magic))
        refuse_other_kinds(f"{reader.name} is not a GGUF file: it", start)
        raise ModelError(f"{reader.name} is not a GGUF file")
    version = reader.unsigned(4)
    if version and not version & 0xFFFF:
        raise ModelError(f"{reader.name} is big-endian; use a little-endian file")
    if version not in (2, 3):
        raise ModelError(f"{reader.name} is GGUF version {version}; only versions 2 and 3 can be read")


def _read_name(reader: _Reader) -> str:
    length = reader.unsigned(8)
    if length > 1024:
        reader.malformed(f"it has a name of {length} bytes")
    return reader.take(length).decode("utf-8", "replace")


def _read_value(reader: _Reader, key: str) -> Value:
    kind = reader.unsigned(4)
    count = None
    if kind == GGUFValueType.ARRAY:
        kind = reader.unsigned(4)
        count = reader.unsigned(8)
    if kind == GGUFValueType.STRING:
        return reader.string() if count is None else reader.strings(count)
    dtype = SCALARS.get(kind)
    if dtype is None:
        reader.malformed(f"{key} has values of type {kind}")
    if count is not None:
        return np.frombuffer(reader.take(count * dtype.itemsize), dtype)
    value = np.frombuffer(reader.take(dtype.itemsize), dtype)[0]
    # The shortest decimal that rounds to an f32 is the one in config.json: 1e-05, not 9.99999974e-06.
    scalar: float = float(str(value)) if dtype.kind == "f" else value.item()
    return scalar


def _read_tensor(reader: _Reader, name: str) -> TensorInfo:
    """Reads one tensor's entry, whose offset counts from the start of the data."""
    dimensions = reader.unsigned(4)
    if not 0 < dimensions <= MAX_DIMENSIONS:
        reader.malformed(f"{name} has {dimensions} dimensions")
    shape = tuple(reversed([reader.unsigned(8) for _ in range(dimensions)]))
    number = reader.unsigned(4)
    offset = reader.unsigned(8)
    try:
        kind = GGMLQuantizationType(number)
    except ValueError:
        raise ModelError(f"{name} in {reader.name} has the unknown GGML type {number}") from None
    block, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block:
        reader.malformed(f"{name} can't be {kind.name} with shape {list(shape)}")
    return TensorInfo(reader.name, kind.name, shape, offset, math.prod(shape) // block * block_bytes)
