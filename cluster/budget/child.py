"""The program inside a sandbox. It imports only what the functions that it is sent need."""

import faulthandler
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cluster.protocol.errors import RequestError

ORPHAN_SECONDS = 300  # the daemon ends a call far sooner, unless it has been killed itself


@dataclass(frozen=True)
class Keep:
    """Changes which residents the sandbox holds."""

    key: int
    pickled: bytes | None  # None if the sandbox has it already
    warm_up: Callable[[Any], None] | None
    dropped: tuple[int, ...]


@dataclass(frozen=True)
class Invoke:
    """Calls a function, with the resident as its first argument if there is one."""

    key: int | None
    pickled: bytes  # the function, and its other arguments


def main() -> None:
    """Answers each message on standard input with whether it succeeded, and its pickled result or error."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    residents: dict[int, object] = {}
    reply = (True, b"")  # this first one says that the sandbox has started
    while True:
        try:
            pickle.dump(reply, replies)
            replies.flush()
            del reply
            message = pickle.load(sys.stdin.buffer)
        except (EOFError, OSError, pickle.UnpicklingError):
            os._exit(0)
        # Its timer is the only one in the standard library that needs neither the GIL nor a signal.
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True, file=nowhere)
        reply = _reply(message, residents)
        faulthandler.cancel_dump_traceback_later()
        del message


def _reply(message: Keep | Invoke, residents: dict[int, object]) -> tuple[bool, bytes]:
    try:
        if isinstance(message, Keep):
            _keep(message, residents)
            return True, b""
        function, arguments = pickle.loads(message.pickled)
        if message.key is not None:
            arguments = (residents[message.key], *arguments)
        return True, pickle.dumps(function(*arguments))
    except (RequestError, MemoryError) as error:
        return False, pickle.dumps(error)
    except BaseException:  # a panic in a Rust library is no Exception
        return False, pickle.dumps(RuntimeError(f"in a sandbox: {traceback.format_exc()}"))


def _keep(message: Keep, residents: dict[int, object]) -> None:
    for key in message.dropped:
        del residents[key]
    if message.pickled:
        residents[message.key] = pickle.loads(message.pickled)
    if message.warm_up:
        message.warm_up(residents[message.key])
