"""Where a node keeps its identity, the cluster key and its weights."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from cluster.config.paths import typed_path
from cluster.config.storage import read_record, write_record
from cluster.protocol.errors import SetupError
from topology.state import NodeId

KEY_FORMAT = 1
IDENTITY_FORMAT = 1


@dataclass(frozen=True)
class Home:
    data: Path
    cache: Path

    @classmethod
    def at(cls, folder: Path | None) -> "Home":
        if folder is None:
            return cls(
                platformdirs.user_data_path("ringlet", False), platformdirs.user_cache_path("ringlet", False)
            )
        folder = typed_path(folder).absolute()
        return cls(folder, folder / "cache")

    def unusable(self, error: OSError) -> SetupError:
        return SetupError(
            f"can't keep this node's files in {self.data}: {error.strerror}. "
            "Name another folder with --home; the default follows XDG_DATA_HOME and HOME"
        )

    def stored_key(self) -> str | None:
        """Reads the key, and writes nothing."""
        record = read_record(self.data / "key.json", KEY_FORMAT, key=str)
        return record["key"] if record else None

    @contextlib.contextmanager
    def key(self, given: str | None = None) -> Iterator[tuple[str, bool]]:
        """Yields the key to use, and whether it was made just now. The key is stored if the block succeeds."""
        self.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.data / "key.lock"):  # daemons that start together must agree
            stored = self.stored_key()
            key = given or stored or secrets.token_hex(16)
            yield key, not (given or stored)
            if key != stored:
                write_record(self.data / "key.json", KEY_FORMAT, key=key)

    @contextlib.contextmanager
    def identity(self) -> Iterator[tuple[NodeId, int]]:
        """Locks the first identity that no other daemon has, and yields its id and its number."""
        folder = self.data / "identities"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self.unusable(error) from None
        for number in itertools.count():
            lock = FileLock(folder / f"{number}.lock")
            with contextlib.suppress(Timeout):
                lock.acquire(blocking=False)
                break
        try:
            path = folder / f"{number}.json"
            record = read_record(path, IDENTITY_FORMAT, id=str)
            if record is None:
                record = {"id": secrets.token_hex(8)}
                write_record(path, IDENTITY_FORMAT, **record)
            yield NodeId(record["id"]), number
        finally:
            lock.release()

    def store_id(self, number: int, node: NodeId) -> None:
        """Replaces the id of the identity that this daemon has locked."""
        write_record(self.data / "identities" / f"{number}.json", IDENTITY_FORMAT, id=node)
