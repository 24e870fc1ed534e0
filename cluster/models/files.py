"""A model's files, from wherever this node can get them: its own disk, the hub, or a peer."""

import contextlib
import functools
import hashlib
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from cluster.config.storage import replacing
from cluster.models.folder import Folder, read_range
from cluster.models.hub import HubFiles, Transient
from cluster.models.peer_files import PeerFiles
from engines.errors import ModelError
from topology.state import Model

RETRY_SECONDS = (0.5, 2, 8)
CHECKSUM_BYTES = 4  # at the end of a kept file

Read = Callable[[str, int, int, bool], bytearray]


class ModelFiles:
    """Reads ranges of a model's files. Headers and small files that came over the network are stored in `kept`."""

    def __init__(self, model: Model, kept: Path, peers: PeerFiles | None) -> None:
        self.sizes = {file.name: file.size for file in model.files}
        self._model = model
        self._kept = kept
        self._stamp: str | None = None
        self._hub = (
            None if model.folder else HubFiles(model.name.partition(":")[0], model.revision, self.sizes)
        )
        self._own: list[Read] = [self._hub.read if self._hub else self._missing_folder]
        self._remotes = list(self._own)
        if peers:
            self._remotes.append(functools.partial(peers.read, model))

    def local_path(self, name: str) -> Path | None:
        if self._hub:
            return self._hub.cached(name)
        # The folder counts only while it holds the cluster's revision: a trainer may save into it at any time.
        path = Path(self._model.folder)
        with contextlib.suppress(ModelError):
            folder = Folder(path, self.sizes.__contains__)
            if self._stamp is None and self._model.revision.startswith(folder.contents()):
                self._stamp = folder.stamp()
            if self._stamp == folder.stamp():
                return path / name
        return None

    @property
    def is_local(self) -> bool:
        return all(self.local_path(name) for name in self.sizes if name.endswith((".safetensors", ".gguf")))

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        return self._read(name, offset, length, keep, self._remotes, RETRY_SECONDS)

    def read_for_peer(self, name: str, offset: int, length: int, keep: bool) -> bytearray:
        """Reads without asking another peer, and leaves any retries to the caller."""
        return self._read(name, offset, length, keep, self._own, ())

    def _read(
        self, name: str, offset: int, length: int, keep: bool, remotes: list[Read], delays: Sequence[float]
    ) -> bytearray:
        path = self.local_path(name)
        if path:
            return read_range(path, offset, length)
        if not keep:
            return _download(remotes, delays, name, offset, length, keep)
        path = self._kept / hashlib.sha256(f"{offset} {length} {name}".encode()).hexdigest()[:32]
        with contextlib.suppress(OSError):
            data = bytearray(path.read_bytes())
            if len(data) == length + CHECKSUM_BYTES and data[length:] == zlib.crc32(data[:length]).to_bytes(
                CHECKSUM_BYTES
            ):
                return data[:length]
        data = _download(remotes, delays, name, offset, length, keep)
        with contextlib.suppress(OSError), replacing(path) as file:  # on a full disk it is only not kept
            file.write(data + zlib.crc32(data).to_bytes(CHECKSUM_BYTES))
        return data

    def _missing_folder(self, name: str, offset: int, length: int, keep: bool) -> bytearray:
        raise ModelError(
            f"{self._model.folder} is not on this node, or has changed since it was loaded, and no peer has it"
        )


def _download(
    remotes: list[Read], delays: Sequence[float], name: str, offset: int, length: int, keep: bool
) -> bytearray:
    """Tries each source in turn. The one that answers moves to the front, so a dead hub costs its timeout once."""
    for delay in (*delays, None):
        faults = []
        for remote in list(remotes):
            try:
                data = remote(name, offset, length, keep)
            except ModelError as error:
                faults.append(error)
            else:
                remotes[:] = [remote, *(other for other in remotes if other is not remote)]
                return data
        if delay is None or not any(isinstance(fault, Transient) for fault in faults):
            break
        time.sleep(delay)
    reasons = dict.fromkeys(str(fault) for fault in faults if str(fault))
    raise ModelError("; ".join(reasons))
