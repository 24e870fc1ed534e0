"""The log that a home's daemons write."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import TextIO

from cluster.config.home import Home
from cluster.config.storage import replacing

MAX_BYTES = 4 << 20  # of the log, and of the one older file
STDOUT = 1
STDERR = 2


def log_path(home: Home) -> Path:
    return home.data / "logs" / "node.log"


def older_path(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


def open_log(home: Home) -> TextIO:
    """Opens the log for appending. Only its owner can read it."""
    path = log_path(home)
    home.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.touch(mode=0o600)
    return path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")


def send_output_to(log: TextIO) -> None:
    """Makes the log this process's stdout and stderr, for native code and child processes too."""
    os.dup2(log.fileno(), STDOUT)
    os.dup2(log.fileno(), STDERR)
    sys.stdout = log
    sys.stderr = log


class LogFileHandler(logging.Handler):
    """Keeps the log bounded by copying and truncating it, since other descriptors also write to it."""

    def __init__(self, log: TextIO, max_bytes: int = MAX_BYTES) -> None:
        super().__init__()
        self._log = log
        self._max_bytes = max_bytes

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.fstat(self._log.fileno()).st_size >= self._max_bytes:
                self._rotate()
            self._log.write(f"{self.format(record)}\n")
        except OSError:  # a full disk costs the line, and there is nowhere to say so
            pass
        except Exception:
            self.handleError(record)

    def _rotate(self) -> None:
        path = Path(self._log.name)
        with contextlib.suppress(OSError), path.open("rb") as full, replacing(older_path(path)) as older:
            size = full.seek(0, os.SEEK_END)
            full.seek(max(0, size - 2 * self._max_bytes))  # a library may have written much more
            older.write(full.read())
        self._log.truncate(0)
