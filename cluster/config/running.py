"""The records by which commands find the daemons that run in a home."""

import contextlib
import os
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from cluster.config.home import Home
from cluster.config.storage import read_record, write_record
from cluster.protocol.errors import SetupError

RUNNING_FORMAT = 1
SAME_START_SECONDS = 1.0  # Linux gives the time of its boot in whole seconds
WRITE_RETRIES = 40
RETRY_SECONDS = 0.03


@dataclass(frozen=True)
class RunningNode:
    pid: int
    # When its process began. Setting the clock changes the first on Linux, and the second elsewhere.
    started: float
    started_after_boot: float
    url: str = ""  # empty until it serves
    banner: str = ""
    certificate: str = ""  # in PEM, if it serves HTTPS

    def process(self) -> psutil.Process | None:
        """Returns its process, and never a later one that has the same id."""
        try:
            process = psutil.Process(self.pid)
            started = process.create_time()
        except (psutil.Error, ValueError):
            return None
        by_clock = abs(started - self.started)
        by_boot = abs(started - psutil.boot_time() - self.started_after_boot)
        return process if min(by_clock, by_boot) <= SAME_START_SECONDS else None


class Registration:
    """This process's record. It counts only while the process holds its lock, so a crash leaves none in force."""

    def __init__(self, home: Home) -> None:
        started = psutil.Process().create_time()
        self._node = RunningNode(os.getpid(), started, started - psutil.boot_time())
        self._path = _folder(home) / f"{self._node.pid}.json"
        self._lock = _lock_of(self._path)
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        for path in self._path.parent.glob("*.json"):
            if not _is_held(path):
                _delete(path)
        with contextlib.suppress(Timeout):  # a daemon in another container has this id, and this home
            self._lock.acquire(timeout=1)
        self._write()

    def serves(self, url: str, banner: str, certificate: str) -> None:
        self._node = replace(self._node, url=url, banner=banner, certificate=certificate)
        self._write()

    def close(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            _delete(self._path)

    def _write(self) -> None:
        if not self._lock.is_locked:
            return
        fields = asdict(self._node)
        for _ in range(WRITE_RETRIES):
            with contextlib.suppress(PermissionError):  # Windows replaces no file that a command is reading
                write_record(self._path, RUNNING_FORMAT, **fields)
                return
            time.sleep(RETRY_SECONDS)
        write_record(self._path, RUNNING_FORMAT, **fields)


def running_nodes(home: Home) -> list[RunningNode]:
    """Lists the home's live daemons, the oldest first."""
    nodes = []
    fields: dict[str, type] = {
        "pid": int,
        "started": float,
        "started_after_boot": float,
        "url": str,
        "banner": str,
        "certificate": str,
    }
    for path in _folder(home).glob("*.json"):
        with contextlib.suppress(SetupError, OSError):
            record = read_record(path, RUNNING_FORMAT, **fields) if _is_held(path) else None
            if record:
                nodes.append(RunningNode(**{name: record[name] for name in fields}))
    return sorted((node for node in nodes if node.process()), key=lambda node: node.started)


def _folder(home: Home) -> Path:
    return home.data / "running"


def _lock_of(record: Path) -> FileLock:
    return FileLock(record.with_suffix(".lock"))


def _is_held(record: Path) -> bool:
    try:
        with _lock_of(record).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _delete(record: Path) -> None:
    with contextlib.suppress(OSError):
        record.unlink(missing_ok=True)
        record.with_suffix(".lock").unlink(missing_ok=True)
