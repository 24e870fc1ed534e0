"""A child process that runs one function at a time, and is killed when that goes over its budget."""

import contextlib
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from cluster.budget.child import Invoke, Keep
from cluster.budget.memory import RequestMemory
from cluster.protocol.errors import TooLarge

POLL_SECONDS = 0.02
KEPT_BYTES = 64 << 20  # a sandbox whose heap has grown by more is replaced, since heaps seldom shrink
START = "import sys; sys.path[:] = sys.argv[1:]; from cluster.budget.child import main; main()"


class OverBudget(Exception):
    """Its message completes a sentence about the work, as in "took over 3 s of processor time"."""


@dataclass(frozen=True)
class Resident:
    """A large argument, such as a tokenizer, that a sandbox is sent only once."""

    key: int
    pickled: bytes


@dataclass
class Allowance:
    seconds: (
        float  # of processor time, so that a busy machine refuses nothing. It may be lowered at any moment.
    )


class Sandbox:
    """One thread uses it at a time, but any may close it. Its methods block."""

    def __init__(self, memory: RequestMemory, background: bool) -> None:
        """A `background` sandbox gives way to the model on the cores."""
        self._memory = memory
        # The child gets this process's path in place of `site`, which could run anything.
        path = [*sys.path, str(Path(__file__).parents[2])]
        self._process = subprocess.Popen(
            [interpreter(), "-S", "-c", START, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is the daemon's to handle
        )
        self._meter = psutil.Process(self._process.pid)
        if background and sys.platform != "win32":
            self._meter.nice(min(19, self._meter.nice() + 5))
        self._replies = queue.SimpleQueue[tuple[bool, bytes] | None]()
        threading.Thread(target=self._read, args=[self._process.stdout], name="sandbox", daemon=True).start()
        self._warm_ups: dict[int, set[Callable[[Any], None] | None]] = {}  # by resident
        if not self._replies.get():
            raise OSError(f"a child process of {sys.executable} did not start")
        self._idle_bytes = self._resident_bytes()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def keep(self, resident: Resident, warm_up: Callable[[Any], None] | None, live: Collection[int]) -> None:
        """Makes sure that the sandbox holds the resident, and none that isn't `live`. No request pays for it."""
        dropped = tuple(key for key in self._warm_ups if key not in live)
        done = self._warm_ups.get(resident.key, set())
        if warm_up in done and not dropped:
            return
        before = self._resident_bytes()
        try:
            self._send(Keep(resident.key, None if done else resident.pickled, warm_up, dropped))
            _result(self._replies.get())
        except BaseException:
            self.close()
            raise
        self._idle_bytes += self._resident_bytes() - before
        self._warm_ups = {key: value for key, value in self._warm_ups.items() if key in live}
        self._warm_ups[resident.key] = done | {warm_up}

    def invoke(self, call: Invoke, allowance: Allowance) -> bytes:
        """Returns the pickled result. What the process grows by meanwhile counts as requests' memory."""
        start = self._seconds()
        start_bytes = self._resident_bytes()
        self._send(call)
        try:
            reply = self._watch(start, start_bytes, allowance)
        except BaseException:
            self.close()
            raise
        if not reply or self._resident_bytes() > self._idle_bytes + KEPT_BYTES:
            self.close()
        return _result(reply)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _watch(self, start: float, start_bytes: int, allowance: Allowance) -> tuple[bool, bytes] | None:
        with self._memory.reservation() as reservation:
            while True:
                with contextlib.suppress(queue.Empty):
                    return self._replies.get(timeout=POLL_SECONDS)
                if self._seconds() - start > allowance.seconds:
                    raise OverBudget(f"took over {allowance.seconds:.0f} s of processor time")
                growth = self._resident_bytes() - start_bytes
                try:
                    reservation.grow(max(0, growth - reservation.size))
                except TooLarge:
                    raise OverBudget(f"took over {growth >> 20} MiB of memory") from None

    def _send(self, message: Keep | Invoke) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has died, which the reader reports
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _read(self, replies: IO[bytes]) -> None:
        with replies, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(None)

    def _seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            times = self._meter.cpu_times()
            return times.user + times.system
        return 0

    def _resident_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return self._meter.memory_info().rss
        return 0


def interpreter() -> str:
    """On Windows, a virtual environment's `python` only starts the real one, as a child that we would not meter."""
    return str(vars(sys)["_base_executable"]) if sys.platform == "win32" else sys.executable


def _result(reply: tuple[bool, bytes] | None) -> bytes:
    if reply is None:
        raise OverBudget("crashed the process that ran it")
    succeeded, pickled = reply
    if succeeded:
        return pickled
    error = pickle.loads(pickled)
    if isinstance(error, MemoryError):
        raise OverBudget("ran out of memory")
    raise error
