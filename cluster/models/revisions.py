"""Names the bytes of a local model with a revision, and says whether a folder holds one.

Equal bytes should be one revision on every machine, and other bytes another. Hashing all of a large folder
takes minutes, so a revision has one of three forms, each beginning with the hash of samples:

    SAMPLES-FULL    with the hash of every byte: a small folder, or a large one that was seen to change
    SAMPLES         a large folder. Its full hash is taken later, for the day that its files' times change.
    SAMPLES-STAMP   from release 70dc826, with a hash of the files' times on the node that named it
"""

import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.config.storage import read_record, write_record
from cluster.models.folder import Folder
from cluster.protocol.errors import SetupError
from engines.errors import ModelError

log = logging.getLogger(__name__)

NOTE_FORMAT = 1
SMALL_BYTES = 512 << 20  # hashed in about a second
FULL_HASH_DIGITS = 16
STAMPS_KEPT = 8


@dataclass(frozen=True)
class _Note:
    """What this node has learned of one revision."""

    stamps: tuple[str, ...] = ()  # of folders that held it
    full_hash: str = ""


class FolderRevisions:
    """Its methods block on the disk. Any thread may call them."""

    def __init__(self, store_of: Callable[[str, str], Path]) -> None:
        """`store_of` takes a model's name and revision, and gives the folder of what is stored for it."""
        self._store_of = store_of
        self._full_hashes: dict[tuple[Path, str], str] = {}  # by folder and stamp
        self._hashing: set[tuple[str, str]] = set()  # in the background, by name and revision

    def revision(self, name: str, folder: Folder, known: str = "") -> str:
        """Returns the folder's revision. That is `known`, the model's last, if the folder still holds it."""
        if known and self.holds(name, known, folder):
            return known
        samples = folder.sample_hash()
        if not (_is_small(folder) or known.startswith(samples)) and self.holds(name, samples, folder):
            return samples
        revision = f"{samples}-{self._full_hash(folder)}"
        self._write(name, revision, _with_stamp(self._read(name, revision), folder))
        return revision

    def holds(self, name: str, revision: str, folder: Folder) -> bool:
        note = self._read(name, revision)
        if folder.stamp() in note.stamps:
            return True
        samples, _, suffix = revision.partition("-")
        if not folder.has_samples(samples):
            return False
        expected = suffix if len(suffix) == FULL_HASH_DIGITS else note.full_hash
        if folder.is_sampled_whole:
            same = True
        elif expected:
            same = self._full_hash(folder) == expected
        elif note.stamps:
            same = False  # it was written before its full hash had been taken
        else:
            same = suffix in ("", folder.weights_stamp()) or self._is_older_than_parts(name, revision, folder)
        if same:
            self._write(name, revision, _with_stamp(note, folder))
        return same

    def complete(self, name: str, revision: str, folder: Folder) -> None:
        """Takes the full hash of a folder that holds the revision, if it is unknown. A large one gets a thread."""
        is_named = len(revision.partition("-")[2]) == FULL_HASH_DIGITS
        if is_named or folder.is_sampled_whole or self._read(name, revision).full_hash:
            return
        if _is_small(folder):
            self._note_full_hash(name, revision, folder)
        elif (name, revision) not in self._hashing:
            self._hashing.add((name, revision))
            arguments = (name, revision, folder)
            threading.Thread(target=self._note_full_hash, args=arguments, name="hash", daemon=True).start()

    def _note_full_hash(self, name: str, revision: str, folder: Folder) -> None:
        with contextlib.suppress(ModelError):  # it has changed or gone meanwhile
            full_hash = folder.full_hash()
            note = self._read(name, revision)
            if note.stamps:  # or else the revision has been deleted
                self._write(name, revision, replace(note, full_hash=full_hash))

    def _full_hash(self, folder: Folder) -> str:
        key = (folder.path, folder.stamp())
        if key not in self._full_hashes:
            if not _is_small(folder):
                log.info("Reading all of %s, to see whether it has changed", folder.path)
            self._full_hashes[key] = folder.full_hash()
        return self._full_hashes[key]

    def _is_older_than_parts(self, name: str, revision: str, folder: Folder) -> bool:
        """Tells a copy of the folder that the release stamped from one that has been saved over since."""
        parts = self._store_of(name, revision).glob("*/*.safetensors")
        return all(folder.weights_written_at() <= part.stat().st_mtime for part in parts)

    def _read(self, name: str, revision: str) -> _Note:
        try:
            record = read_record(self._path(name, revision), NOTE_FORMAT, stamps=list, full_hash=str)
        except (SetupError, OSError):  # like the rest of the cache, it can be made again
            record = None
        return _Note(tuple(record["stamps"]), record["full_hash"]) if record else _Note()

    def _write(self, name: str, revision: str, note: _Note) -> None:
        with contextlib.suppress(OSError):  # on a full disk it is only not kept
            write_record(self._path(name, revision), NOTE_FORMAT, **vars(note))

    def _path(self, name: str, revision: str) -> Path:
        return self._store_of(name, revision) / "folder.json"


def _is_small(folder: Folder) -> bool:
    return sum(folder.sizes.values()) <= SMALL_BYTES


def _with_stamp(note: _Note, folder: Folder) -> _Note:
    stamps = tuple(dict.fromkeys([*note.stamps, folder.stamp()]))
    return replace(note, stamps=stamps[-STAMPS_KEPT:])
