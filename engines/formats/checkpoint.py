"""Reads rows of tensors from a model's files, wherever the files are.

The `safetensors` package opens only whole local files; a node reads byte ranges of remote ones.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engines.errors import ModelError
from engines.formats.files import Files, parse_json, read_json
from engines.formats.signatures import SAFETENSORS, SIGNATURE_BYTES, refuse_other_kinds

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}
NOT_WEIGHTS = {"BOOL", "F64", "F8_E4M3", "F8_E5M2"} | {f"{s}{bits}" for s in "IU" for bits in (8, 16, 32, 64)}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str  # as safetensors or GGUF names it: BF16, U8, Q4_K
    shape: tuple[int, ...]  # outermost first
    offset: int
    length: int


class Checkpoint(Protocol):
    """A model's tensors, read by row. A row is one index of a tensor's outermost dimension."""

    @property
    def entries(self) -> Mapping[str, TensorInfo]: ...

    def rows(self, name: str, start: int, end: int) -> Tensor:
        """Returns the rows in the stored dtype or, from one of GGUF's quantized types, as f32."""

    def raw_rows(self, name: str, start: int, end: int) -> Tensor:
        """Returns the rows as they are stored: uint8 [rows, bytes of a row]."""


def expect(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> TensorInfo:
    """Returns a tensor's entry. It raises ModelError unless that holds weights, in that shape."""
    entry = checkpoint.entries.get(name)
    if entry is None:
        raise ModelError(f"the checkpoint has no tensor {name}")
    if entry.dtype in NOT_WEIGHTS:
        raise ModelError(f"{name} is {entry.dtype}; use the model's F32, F16 or BF16 checkpoint")
    if entry.shape != shape:
        raise ModelError(
            f"{name} has shape {list(entry.shape)}, but the model's settings imply {list(shape)}"
        )
    return entry


def read_header(
    name: str, size: int, read: Callable[[int, int], bytes | bytearray]
) -> tuple[dict[str, TensorInfo], Any]:
    """Returns a safetensors file's tensors and metadata."""
    length = int.from_bytes(read(0, 8), "little") if size >= 8 else size
    if not 0 < length <= min(size - 8, MAX_HEADER_BYTES):
        refuse_other_kinds(name, read(0, min(size, SIGNATURE_BYTES)), SAFETENSORS)
        raise ModelError(f"{name} is cut short, or is not a safetensors file; download or copy it again")
    header = parse_json(f"the header of {name}", read(8, length))
    metadata = header.pop("__metadata__", {})
    entries = {}
    for key, fields in header.items():
        match fields:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
                0 <= start <= end
                and all(isinstance(n, int) and n >= 0 for n in shape)
                and (dtype not in DTYPES or end - start == math.prod(shape) * DTYPES[dtype].itemsize)
            ):
                entries[key] = TensorInfo(name, dtype, tuple(shape), 8 + length + start, end - start)
            case _:
                raise ModelError(f"{name} has a malformed entry for {key}")
        if 8 + length + end > size:
            raise ModelError(
                f"{name} is cut short: it has {size} bytes, and {key} ends at {8 + length + end}"
            )
    return entries, metadata


class Safetensors:
    """A checkpoint in one safetensors file, or in several with an index."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.entries: dict[str, TensorInfo] = {}
        for file in _weight_files(files):
            read = functools.partial(files.read, file, keep=True)
            self.entries |= read_header(file, files.sizes[file], read)[0]

    def rows(self, name: str, start: int, end: int) -> Tensor:
        entry = self.entries[name]
        if entry.dtype not in DTYPES:
            raise ModelError(f"{name} is {entry.dtype}, which can't be read")
        return self.raw_rows(name, start, end).view(DTYPES[entry.dtype]).view(end - start, *entry.shape[1:])

    def raw_rows(self, name: str, start: int, end: int) -> Tensor:
        entry = self.entries[name]
        row_bytes = entry.length // (entry.shape[0] if entry.shape else 1)
        data = self._files.read(entry.file, entry.offset + start * row_bytes, (end - start) * row_bytes)
        return torch.frombuffer(data, dtype=torch.uint8).view(end - start, row_bytes)


def _weight_files(files: Files) -> list[str]:
    if WEIGHTS in files.sizes:
        return [WEIGHTS]
    if INDEX not in files.sizes:
        raise ModelError(
            f"there is no {WEIGHTS}. Ringlet reads only safetensors and GGUF: other formats can run code"
        )
    index = read_json(files, INDEX).get("weight_map")
    if not isinstance(index, dict):
        raise ModelError(f"{INDEX} has no weight_map")
    names = sorted(set(map(str, index.values())))
    missing = [name for name in names if name not in files.sizes]
    if missing:
        raise ModelError(f"{missing[0]} is missing, though {INDEX} names it")
    return names
