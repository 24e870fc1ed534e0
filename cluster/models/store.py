"""The converted parts of models and adapters on this node's disk, one file each (see docs/storage.md)."""

import asyncio
import contextlib
import errno
import functools
import logging
import re
import shutil
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ParamSpec, TypeVar

from cluster.config.storage import free_bytes, replacing, sweep
from cluster.models.calls import BlockingCall, current_call
from engines.errors import ModelError
from engines.formats.part_file import FORMAT, DamagedPart, PartTensors, map_part, write_part
from engines.interface import MappedPart, Part

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Copies = Iterable[Iterable[bytes]]  # for each peer, the bytes of its file. Failures are ModelErrors.


@dataclass(frozen=True)
class PartOrigin:
    """The two ways to get a part that is not stored, in the order that they are tried."""

    copies: Callable[[str], Copies]
    convert: Callable[[str], None]  # makes it from the original files, and writes it to the store


class PartStore:
    """The parts in one folder: a model's at one revision and precision, or an adapter's at one revision."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verified: set[tuple[str, int, int]] = set()
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def path(self, part: str) -> Path:
        return self.folder / f"{part}.safetensors"

    def has(self, part: str) -> bool:
        return self.path(part).is_file()

    def free_bytes(self) -> int:
        return free_bytes(self.folder)

    def fetch(self, part: str, origin: PartOrigin) -> None:
        """Stores the part unless it is here. Threads that want the same part wait for the first."""
        with self._locks[part]:
            if self.has(part):
                return
            if not self._copy(part, origin.copies(part)):
                origin.convert(part)

    def read_fetched(self, part: str, origin: PartOrigin) -> Part:
        """Fetches the part and reads it. A damaged one is fetched once more."""
        self.fetch(part, origin)
        try:
            return self.read(part)
        except DamagedPart as error:
            log.warning("%s; fetching it again", error)
        self.fetch(part, origin)
        return self.read(part)

    def read(self, part: str) -> Part:
        """Returns views of the mapped file. The first read of a file checks all of it, and deletes a damaged one."""
        path = self.path(part)
        try:
            stat = path.stat()
            version = (part, stat.st_ino, stat.st_mtime_ns)
            tensors = map_part(path, verify=version not in self._verified)
        except DamagedPart as error:
            fault = str(error)  # the file is deleted below, once nothing maps it: Windows insists
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            raise ModelError(f"can't read {path}: {error.strerror or error}") from None
        else:
            self._verified.add(version)
            return MappedPart(tensors)
        path.unlink(missing_ok=True)
        raise DamagedPart(f"{path} was damaged ({fault})")

    def write(self, part: str, tensors: PartTensors) -> None:
        self.write_checked(part, lambda: tensors, contextlib.nullcontext())

    def write_checked(
        self, part: str, make: Callable[[], PartTensors], check: contextlib.AbstractContextManager[None]
    ) -> None:
        """Makes and writes the part inside `check`. If that raises as it ends, nothing is stored."""
        with self._writing(part) as file, check:
            write_part(file, make())

    def _copy(self, part: str, copies: Copies) -> bool:
        """Takes the first of the peers' copies that comes whole and sound, and says whether any did."""
        for pieces in copies:
            with contextlib.suppress(ModelError):  # the peer lacks it or is lost, or its copy is damaged
                with self._writing(part) as file:
                    for piece in pieces:
                        current_call().check()
                        file.write(piece)
                self.read(part)
                return True
        return False

    @contextlib.contextmanager
    def _writing(self, part: str) -> Iterator[IO[bytes]]:
        try:
            with replacing(self.path(part)) as file:
                yield file
        except OSError as error:
            raise ModelError(f"can't store weights in {self.folder}: {error.strerror}") from None


class PartCache:
    """A tree of part stores, and the threads on which they are filled.

    Models have one and adapters another, so that a slow adapter never holds up a model.
    """

    def __init__(self, cache: Path, kind: str, threads: int) -> None:
        self._root = cache / f"{kind}-{FORMAT}"
        self._threads = ThreadPoolExecutor(threads, kind)
        self._lock = threading.Lock()
        self._stores: weakref.WeakValueDictionary[Path, PartStore] = weakref.WeakValueDictionary()
        self.calls: set[BlockingCall] = set()  # those that `run` awaits
        sweep(self._root)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a function that blocks on the disk or the network. Cancelling this stops its downloads."""
        call = BlockingCall()
        bound = functools.partial(function, *args, **kwargs)
        self.calls.add(call)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call.run, bound)
        finally:
            call.cancelled.set()
            self.calls.remove(call)

    def folder(self, *names: str) -> Path:
        """Returns the path of those nested names. Each becomes one folder, which no other name becomes."""
        return self._root.joinpath(*map(_folder_name, names))

    def store(self, *names: str) -> PartStore:
        """Returns the store in that folder. All who use it at one time get the same one, with its locks."""
        folder = self.folder(*names)
        with self._lock:
            return self._stores.setdefault(folder, PartStore(folder))

    def remove(self, *names: str) -> None:
        shutil.rmtree(self.folder(*names), ignore_errors=True)


def _folder_name(name: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))

    return re.sub(r"[^\w./-]|^\.", escape, name).replace("/", "+") or "%"
