"""A model's files, from wherever this node can get them: its own disk, the hub, or a peer."""

import contextlib
import functools
import hashlib
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

from cluster.config.storage import replacing
from cluster.models.calls import BlockingCall, current_call
from cluster.models.folder import Folder, read_range, served_files
from cluster.models.hub import HubFiles
from cluster.models.integrity import is_blank
from cluster.models.links import WEIGHT_SUFFIXES
from cluster.models.peer_files import PeerFiles
from cluster.models.retries import Transient, retrying
from cluster.models.revisions import FolderRevisions
from engines.errors import ModelError
from topology.state import Model

CHECKSUM_BYTES = 4  # at the end of a kept file

Read = Callable[[str, int, int, bool], bytearray]


class ModelFiles:
    """Reads ranges of a model's files. Headers and small files are stored in `kept`, to outlast their source."""

    def __init__(self, model: Model, kept: Path, peers: PeerFiles | None, revisions: FolderRevisions) -> None:
        self.sizes = {file.name: file.size for file in served_files(model)}
        self.call_for_peers = BlockingCall()  # all their reads share it, and nothing cancels it
        self._model = model
        self._kept = kept
        self._revisions = revisions
        self._paths: tuple[str, ...] = ()
        self._folders: dict[str, tuple[Folder, bool]] = {}  # as last seen, and whether it held the revision
        self._folder_fault = ""
        self._looking = threading.Lock()
        self._hub: HubFiles | None = None
        self._remotes: list[Read] = [self._missing_folder]
        self._remotes_for_peers: list[Read] = [self._missing_folder]
        if not model.folder:
            repo = model.name.partition(":")[0]
            self._hub = HubFiles(repo, model.revision, self.sizes, headers=self, spool_folder=kept)
            self._remotes = [self._hub.read_once]
            self._remotes_for_peers = [self._hub.read_for_peer]
        if peers:
            self._remotes.append(functools.partial(peers.read, model))

    def look_in(self, path: str) -> None:
        """Adds a folder that may hold a copy. Records of one revision may name several."""
        if path and path not in self._paths:
            self._paths = (*self._paths, path)

    @property
    def is_local(self) -> bool:
        if self._hub:
            return all(self._hub.cached(name) for name in self.sizes if name.endswith(WEIGHT_SUFFIXES))
        return self._folder() is not None

    def complete_revision(self) -> None:
        """Has the folder's full hash taken, if this node has a copy."""
        folder = self._folder()
        if folder:
            self._revisions.complete(self._model.name, self._model.revision, folder)

    def refusing_zeros(self, part: str) -> contextlib.AbstractContextManager[None]:
        return self._hub.refusing_zeros(part) if self._hub else contextlib.nullcontext()

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        current_call().give_way()  # the last range has been converted
        return self._read(name, offset, length, keep, self._remotes, retries=None)

    def read_for_peer(self, name: str, offset: int, length: int, keep: bool) -> bytearray:
        """Reads without asking another peer, and leaves any retries to the caller. It does wait out a rate limit."""
        remotes = self._remotes_for_peers
        return self.call_for_peers.run(lambda: self._read(name, offset, length, keep, remotes, retries=0))

    def _read(
        self, name: str, offset: int, length: int, keep: bool, remotes: list[Read], retries: int | None
    ) -> bytearray:
        download = functools.partial(_download, remotes, name, offset, length, keep)
        data = self._read_local(name, offset, length)
        if not keep:
            return retrying(download, retries) if data is None else data
        path = self._kept / hashlib.sha256(f"{offset} {length} {name}".encode()).hexdigest()[:32]
        kept = _read_kept(path, length)
        if data is None:
            if kept is not None and not is_blank(name, offset, kept):
                return kept
            data = retrying(download, retries)
        if data != kept and not is_blank(name, offset, data):
            with contextlib.suppress(OSError), replacing(path) as file:  # on a full disk it is only not kept
                file.write(data + _checksum(data))
        return data

    def _read_local(self, name: str, offset: int, length: int) -> bytearray | None:
        if self._hub:
            path = self._hub.cached(name)
            return read_range(path, offset, length) if path else None
        folder = self._folder()
        return folder.read(name, offset, length) if folder else None

    def _folder(self) -> Folder | None:
        """Returns a folder that holds the cluster's revision just now: a trainer may save into it at any time."""
        with self._looking:
            for path in self._paths:
                try:
                    folder, holds = self._look_at(path)
                except ModelError as error:
                    self._folder_fault = f" ({error})" if os.path.lexists(path) else ""
                    continue
                if holds:
                    return folder
        return None

    def _look_at(self, path: str) -> tuple[Folder, bool]:
        folder, holds = self._folders.get(path, (None, False))
        if folder is None or folder.sizes.keys() != self.sizes.keys() or not folder.is_unchanged():
            folder = Folder(Path(path), self.sizes.__contains__)
            is_whole = folder.sizes == self.sizes
            holds = is_whole and self._revisions.holds(self._model.name, self._model.revision, folder)
            self._folders[path] = (folder, holds)
        return folder, holds

    def _missing_folder(self, name: str, offset: int, length: int, keep: bool) -> bytearray:
        raise ModelError(
            f"{self._model.folder} is not on this node, or has changed since it was loaded, and no peer has it"
            f"{self._folder_fault}"
        )


def _read_kept(path: Path, length: int) -> bytearray | None:
    with contextlib.suppress(OSError):
        stored = bytearray(path.read_bytes())
        if len(stored) == length + CHECKSUM_BYTES and stored[length:] == _checksum(stored[:length]):
            return stored[:length]
    return None


def _checksum(data: bytearray) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES)


def _download(remotes: list[Read], name: str, offset: int, length: int, keep: bool) -> bytearray:
    """Tries each source in turn. The one that answers moves to the front, so a dead hub costs its timeout once."""
    faults = []
    for remote in list(remotes):
        try:
            data = remote(name, offset, length, keep)
        except ModelError as error:
            if isinstance(error, Transient) and error.is_worth_the_wait:
                raise  # a peer most likely has the same address or token, and so the same limit
            faults.append(error)
        else:
            remotes[:] = [remote, *(other for other in remotes if other is not remote)]
            return data
    message = "; ".join(dict.fromkeys(str(fault) for fault in faults if str(fault)))
    retry_times = [fault.until for fault in faults if isinstance(fault, Transient)]
    raise Transient(message, max(retry_times)) if retry_times else ModelError(message)
