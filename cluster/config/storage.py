"""Files that are either whole or absent, and small versioned JSON records."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from cluster.protocol.errors import SetupError

PARTIAL = ".partial"
ABANDONED_SECONDS = 600


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes under a temporary name, readable by the owner alone, and renames on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(PARTIAL, f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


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
    """Deletes what a killed daemon left half written. A live one touches its file as it writes."""
    for path in folder.rglob(f"*{PARTIAL}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()
