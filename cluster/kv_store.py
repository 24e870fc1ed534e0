"""Lasting KV on this node's disk: a bounded store of pages and snapshots, by their content keys.

A file has some layers' records for one key. docs/storage.md has the format. All methods block, on any thread.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import re
import shutil
import struct
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from cluster.config.storage import free_bytes, replacing, sweep

FOLDER = "kv-2"
OLD_FOLDER = "kv-1"
DEFAULT_SHARE = 0.05  # of the disk's free space
BLOCK_BYTES = 4096  # a file takes whole blocks

LayerMask = int  # bit i stands for layer i
Records = Mapping[int, bytes | memoryview]  # by layer

_RECORD = struct.Struct("<IQ")  # a record's length and checksum
_NAME = re.compile(r"([0-9a-f]{40})\.([0-9a-f]+)")


def mask_of(layers: Iterable[int]) -> LayerMask:
    return sum(1 << layer for layer in layers)


def layers_in(mask: LayerMask) -> list[int]:
    return [layer for layer in range(mask.bit_length()) if mask >> layer & 1]


class _File(NamedTuple):
    folder: str  # the model's
    key: bytes
    layers: LayerMask


class KvStore:
    def __init__(self, cache: Path, limit: int | None) -> None:
        """Without a limit, it takes a share of the free space that it finds when it is first used."""
        self._root = cache / FOLDER
        self._limit = limit
        self._lock = threading.Lock()  # over the index, which the first use reads from the disk
        self._is_open = False
        self._sizes = OrderedDict[_File, int]()  # least recently used first
        self._by_key = defaultdict[tuple[str, bytes], list[_File]](list)
        self._bytes = 0

    @property
    def keeps_nothing(self) -> bool:
        return self._limit == 0

    def open(self) -> None:
        """Reads the index, and deletes what is over the limit."""
        with self._lock:
            if self._is_open:
                return
            sweep(self._root)
            for _, file, size in sorted(self._scan()):
                self._add(file, size)
            if self._limit is None:
                self._limit = int(DEFAULT_SHARE * (free_bytes(self._root) + self._bytes))
            self._is_open = True
            self._trim()

    def delete_old_format(self) -> None:
        shutil.rmtree(self._root.with_name(OLD_FOLDER), ignore_errors=True)

    def find(self, model: str, keys: Sequence[bytes]) -> list[LayerMask]:
        """Returns the layers that it holds for each key. That counts as a use, and the first key as the latest."""
        folder = _folder_of(model)
        found = []
        for key in reversed(keys):  # so a conversation's end is evicted before its start
            found.append(sum(file.layers for file in self._files(folder, key) if self._touch(file)))
        return found[::-1]

    def lists(self, model: str, key: bytes, layers: LayerMask) -> bool:
        """Says whether its index has all those layers. Unlike the other methods, it never waits."""
        return not layers & ~sum(
            file.layers for file in tuple(self._by_key.get((_folder_of(model), key), ()))
        )

    def keys_of(self, model: str) -> list[bytes]:
        """Lists the model's keys, the least recently used first."""
        self.open()
        folder = _folder_of(model)
        with self._lock:
            return list(dict.fromkeys(file.key for file in self._sizes if file.folder == folder))

    def read(self, model: str, key: bytes, layers: LayerMask) -> dict[int, memoryview]:
        """Returns those of the layers' records that it has intact. A damaged file is deleted."""
        records: dict[int, memoryview] = {}
        for file in self._files(_folder_of(model), key):
            if file.layers & layers:
                try:
                    with io.FileIO(self._path(file)) as source:
                        records |= _read_records(source, file, layers)
                except (OSError, ValueError, struct.error):
                    self._discard([file])
        return records

    def write(self, model: str, key: bytes, records: Records) -> None:
        """Stores the records that it lacks. It raises OSError if the disk refuses."""
        folder = _folder_of(model)
        (held,) = self.find(model, [key])
        layers = layers_in(mask_of(records) & ~held)
        if not layers or self.keeps_nothing:
            return
        file = _File(folder, key, mask_of(layers))
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        header = [
            _RECORD.pack(len(records[layer]), _checksum(key, layer, records[layer])) for layer in layers
        ]
        with replacing(Path(self._path(file))) as output:
            output.write(b"".join(header))
            output.writelines(records[layer] for layer in layers)
            size = output.tell()
        with self._lock:
            self._add(file, size)
            self._trim()

    def discard(self, model: str, key: bytes) -> None:
        self._discard(self._files(_folder_of(model), key))

    def remove(self, model: str) -> None:
        folder = _folder_of(model)
        with self._lock:
            for file in [file for file in self._sizes if file.folder == folder]:
                self._forget(file)
        shutil.rmtree(self._root / folder, ignore_errors=True)

    def _files(self, folder: str, key: bytes) -> list[_File]:
        self.open()
        with self._lock:
            return list(self._by_key.get((folder, key), ()))

    def _path(self, file: _File) -> str:
        """It is a string, since making a `Path` takes longer than marking a file as used."""
        return f"{self._root}/{file.folder}/{file.key.hex()}.{file.layers:x}"

    def _scan(self) -> Iterable[tuple[int, _File, int]]:
        """Yields each file with the time of its last use, and its size."""
        for path in self._root.glob("*/*"):
            name = _NAME.fullmatch(path.name)
            if name:
                with contextlib.suppress(OSError):
                    status = path.stat()
                    file = _File(path.parent.name, bytes.fromhex(name[1]), int(name[2], 16))
                    yield status.st_mtime_ns, file, status.st_size

    def _touch(self, file: _File) -> bool:
        """Marks the file as used, on the disk too, and returns whether it is still there."""
        try:
            os.utime(self._path(file))
        except OSError:
            self._discard([file])
            return False
        with self._lock:
            if file in self._sizes:
                self._sizes.move_to_end(file)
        return True

    def _discard(self, files: Iterable[_File]) -> None:
        with self._lock:
            for file in files:
                self._delete(file)

    # These need the lock.

    def _add(self, file: _File, size: int) -> None:
        """A key's files never overlap. Of two that were written at once, the first stays."""
        siblings = self._by_key[file.folder, file.key]
        if file in siblings:
            return
        if any(other.layers & file.layers for other in siblings):
            self._delete(file)
            return
        siblings.append(file)
        self._sizes[file] = size + -size % BLOCK_BYTES
        self._bytes += self._sizes[file]

    def _trim(self) -> None:
        while self._bytes > (self._limit or 0):
            self._delete(next(iter(self._sizes)))

    def _delete(self, file: _File) -> None:
        self._forget(file)
        with contextlib.suppress(OSError):
            Path(self._path(file)).unlink()

    def _forget(self, file: _File) -> None:
        if file in self._sizes:
            self._bytes -= self._sizes.pop(file)
            siblings = self._by_key[file.folder, file.key]
            siblings.remove(file)
            if not siblings:
                del self._by_key[file.folder, file.key]


@functools.lru_cache(maxsize=64)
def _folder_of(model: str) -> str:
    return hashlib.sha256(model.encode(errors="replace")).hexdigest()[:16]


def _checksum(key: bytes, layer: int, data: bytes | memoryview) -> int:
    """It covers the key and the layer too, so that a record under another's name is damage."""
    return xxh3_64_intdigest(data, xxh3_64_intdigest(key, layer))


def _read_records(source: io.FileIO, file: _File, wanted: LayerMask) -> dict[int, memoryview]:
    """Reads from the first wanted record to the last, and raises ValueError or struct.error on damage."""
    layers = layers_in(file.layers)
    header_bytes = _RECORD.size * len(layers)
    header = list(_RECORD.iter_unpack(source.read(header_bytes)))
    offsets = list(itertools.accumulate((length for length, _ in header), initial=header_bytes))
    if len(header) != len(layers) or offsets[-1] != source.seek(0, os.SEEK_END):
        raise ValueError("the file has another size than its header says")
    places = [place for place, layer in enumerate(layers) if wanted >> layer & 1]
    start = source.seek(offsets[places[0]])
    contents = memoryview(source.read(offsets[places[-1] + 1] - start))
    records = {}
    for place in places:
        data = contents[offsets[place] - start : offsets[place + 1] - start]
        if (len(data), _checksum(file.key, layers[place], data)) != header[place]:
            raise ValueError("the record is damaged")
        records[layers[place]] = data
    return records
