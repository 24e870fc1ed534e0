"""Reads rows of tensors from safetensors files, wherever the files are.

The `safetensors` package opens only whole local files; a node reads byte ranges of remote ones.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engines.errors import ModelError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Files(Protocol):
    """A model's files at one revision. Failures are ModelErrors."""

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def read(self, name: str, offset: int, length: int) -> bytearray:
        """Exactly those bytes."""


@dataclass(frozen=True)
class Entry:
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int


def parse_json(name: str, data: bytes | bytearray) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{name} must hold a JSON object")
    return value


def read_json(files: Files, name: str) -> dict[str, Any]:
    """An empty object if there is no such file."""
    return parse_json(name, files.read(name, 0, files.sizes[name])) if name in files.sizes else {}


def read_header(
    name: str, size: int, read: Callable[[int, int], bytes | bytearray]
) -> tuple[dict[str, Entry], Any]:
    """A safetensors file's tensors and metadata."""
    length = int.from_bytes(read(0, 8), "little") if size >= 8 else size
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise ModelError(f"{name} is cut short, or is not a safetensors file")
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
                entries[key] = Entry(name, dtype, tuple(shape), 8 + length + start, end - start)
            case _:
                raise ModelError(f"{name} has a malformed entry for {key}")
        if 8 + length + end > size:
            raise ModelError(
                f"{name} is cut short: it has {size} bytes, and {key} ends at {8 + length + end}"
            )
    return entries, metadata


class Checkpoint:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._headers: dict[str, dict[str, Entry]] = {}
        self._index: Any = None
        if WEIGHTS not in files.sizes:
            if INDEX not in files.sizes:
                raise ModelError(
                    f"there is no {WEIGHTS}. Ringlet reads only safetensors weights: other formats can run code"
                )
            self._index = read_json(files, INDEX).get("weight_map")
            if not isinstance(self._index, dict):
                raise ModelError(f"{INDEX} has no weight_map")

    def entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        """Where a floating-point tensor lies. It must have that shape."""
        file = WEIGHTS if self._index is None else self._index.get(name)
        entry = self._header(file).get(name) if isinstance(file, str) else None
        if entry is None:
            raise ModelError(f"the checkpoint has no tensor {name}")
        if entry.dtype not in DTYPES or not DTYPES[entry.dtype].is_floating_point:
            raise ModelError(f"{name} is {entry.dtype}; use the model's F32, F16 or BF16 checkpoint")
        if entry.shape != shape:
            raise ModelError(f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        return entry

    def rows(self, entry: Entry, start: int, end: int) -> Tensor:
        row_bytes = entry.length // entry.shape[0]
        data = self._files.read(entry.file, entry.offset + start * row_bytes, (end - start) * row_bytes)
        return torch.frombuffer(data, dtype=DTYPES[entry.dtype]).view(end - start, *entry.shape[1:])

    def _header(self, file: str) -> dict[str, Entry]:
        if file not in self._headers:
            if file not in self._files.sizes:
                raise ModelError(f"{file} is missing, though {INDEX} names it")
            self._headers[file], _ = read_header(
                file, self._files.sizes[file], lambda offset, length: self._files.read(file, offset, length)
            )
        return self._headers[file]
