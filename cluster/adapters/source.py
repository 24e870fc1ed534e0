"""An adapter's own files: a folder on this node, or a repository on the hub."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from cluster.config.paths import typed_path
from cluster.models.folder import HASH_BYTES, Folder, read_range
from cluster.models.hub import HubFiles, look_up
from engines.adapters.peft import FILES, PICKLED
from engines.errors import ModelError
from topology.state import Adapter


class LocalSource:
    """An adapter's folder. Its revision is a hash of all its bytes, so a copy elsewhere is the same adapter."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.folder = str(path)
        if not self.name.isprintable():
            raise ModelError("its path is not printable UTF-8, so other nodes can't be told of it; rename it")
        self._files = Folder(path, FILES.__contains__)
        self.sizes = self._files.sizes
        digest = hashlib.sha256()
        for name in sorted(self.sizes.keys() - {PICKLED}):
            size = self.sizes[name]
            for offset in range(0, size, HASH_BYTES):
                digest.update(self.read(name, offset, min(HASH_BYTES, size - offset)))
        self.revision = digest.hexdigest()[:32]

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        return self._files.read(name, offset, length)

    def refusing_zeros(self, part: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class HubSource:
    """An adapter's repository on the hub, at one revision."""

    folder = ""

    def __init__(self, repo: str, revision: str, sizes: Mapping[str, int]) -> None:
        self.name = repo
        self.revision = revision
        self.sizes = sizes
        self._files = HubFiles(repo, revision, sizes)

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        path = self._files.cached(name)
        return read_range(path, offset, length) if path else self._files.read(name, offset, length, keep)

    def refusing_zeros(self, part: str) -> contextlib.AbstractContextManager[None]:
        return self._files.refusing_zeros(part)


AdapterSource = LocalSource | HubSource


def find_source(text: str) -> AdapterSource:
    """Finds the adapter that a user named, at its current revision."""
    path = typed_path(text)
    if path.is_dir():
        return LocalSource(path.resolve())
    if path.exists():
        raise ModelError("that is a file; name the folder that holds adapter_config.json")
    if path.is_absolute() or text.startswith((".", "~")):
        raise ModelError("there is no such folder on this node")
    return HubSource(text, *look_up(text, _choose))


def recorded_source(adapter: Adapter) -> AdapterSource:
    """Finds the adapter's files at the revision that the cluster serves."""
    if not adapter.folder:
        return HubSource(adapter.source, adapter.revision, {file.name: file.size for file in adapter.files})
    folder = Path(adapter.folder)
    if folder.is_dir():
        source = LocalSource(folder)
        if source.revision == adapter.revision:
            return source
    raise ModelError(f"{folder} is not on this node, or has changed since it was loaded, and no peer has it")


def _choose(names: list[str]) -> list[str]:
    return [name for name in names if name in FILES]
