"""Files that are either whole or absent, and small versioned JSON records."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from cluster.protocol.errors import SetupError

if sys.platform != "win32":
    import fcntl

PARTIAL = ".partial"
LOCKED = f".locked{PARTIAL}"
ABANDONED_SECONDS = 600  # since the last write to an unlocked temporary file, as release 70dc826 makes


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes under a temporary name, readable by the owner alone, and renames on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = _create_locked(path)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            if sys.platform == "win32":  # it renames no open file. Elsewhere, closing would end the lock.
                file.close()
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _create_locked(path: Path) -> tuple[int, Path]:
    """Opens a temporary file that `sweep` leaves alone for as long as it is open."""
    while True:
        descriptor, name = tempfile.mkstemp(LOCKED, f"{path.name}.", path.parent)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # on a file system with no locks, `sweep` gets none either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        if Path(name).exists():  # another daemon may have swept it before it was locked
            return descriptor, Path(name)
        os.close(descriptor)


def write_record(path: Path, version: int, **fields: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": version, **fields}, indent=1).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_record(path: Path, version: int, **types: type) -> dict[str, Any] | None:
    """Reads a record, or returns None if there is no file. A damaged one raises, so it is never overwritten."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        record = None
    if isinstance(record, dict) and isinstance(record.get("format"), int):
        if record["format"] > version:
            raise SetupError(
                f"{path} was written by a newer Ringlet (format {record['format']}); upgrade this one"
            )
        if all(isinstance(record.get(name), kind) for name, kind in types.items()):
            return record
    raise damaged(path)


def damaged(path: Path) -> SetupError:
    return SetupError(f"{path} is damaged; restore it, or delete it to start afresh")


def free_bytes(path: Path) -> int:
    """Returns the free space on the disk that holds `path`, or will hold it."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def sweep(folder: Path) -> None:
    """Deletes what a killed daemon left half written. A live one locks its files, or keeps writing to them."""
    for path in folder.rglob(f"*{PARTIAL}"):
        with contextlib.suppress(OSError):
            if not path.name.endswith(LOCKED):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()
            elif sys.platform == "win32":  # it deletes no open file
                path.unlink()
            else:
                with path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
