"""The program that touches a driver first, so that an abort or a hang costs only this process."""

import os
import pickle
import queue
import threading
from dataclasses import dataclass

from engines.backends.check import find_faults, first_line
from engines.backends.devices import open_library
from engines.backends.interface import Accelerator, Measurement
from engines.backends.libraries import Library


@dataclass(frozen=True)
class Outcome:
    """What a trial found: a speed, or else a fault."""

    speed: Measurement | None = None
    fault: str = ""
    wrong: bool = False  # a result was wrong, which trying again won't change


def list_devices(library: Library) -> list[str]:
    return list(library.load().devices())


def describe(library: Library, device: str) -> Accelerator:
    """Opens the device too, since that is where one that has become busy since its trial fails."""
    accelerator: Accelerator = library.load().describe(device)
    open_library(library, device, 1)
    return accelerator


def try_device(library: Library, device: str, threads: int) -> Outcome:
    backend = open_library(library, device, threads)
    for fault in find_faults(backend):
        return Outcome(fault=fault.text, wrong=fault.wrong)
    return Outcome(backend.measure())


def main() -> None:
    """Answers each call on standard input with its result and its error. A line is a pickle, in hex."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    calls = queue.SimpleQueue[str]()
    threading.Thread(target=_read_calls, args=[calls], daemon=True).start()
    while True:
        line = calls.get()
        try:
            function, arguments = pickle.loads(bytes.fromhex(line))
            reply = (function(*arguments), "")
        except Exception as error:  # each library has errors of its own
            reply = (None, first_line(error))
        print(pickle.dumps(reply).hex(), file=replies, flush=True)


def _read_calls(calls: queue.SimpleQueue[str]) -> None:
    """Ends the process when the node has gone, even while a driver hangs."""
    # On Windows, a pending read of the standard input itself would block the loading of libraries.
    with os.fdopen(os.dup(0)) as lines:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for line in lines:
            calls.put(line)
    os._exit(0)
