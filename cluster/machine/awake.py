"""Keeps the machine from dozing off while it answers. Closing its lid still puts it to sleep."""

import asyncio
import contextlib
import ctypes
import logging
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from topology.reconcile import deployments
from topology.state import NodeState

log = logging.getLogger(__name__)

POLL_SECONDS = 5
LINGER_SECONDS = 60  # after an answer, so that a conversation's short answers count too
SYSTEMD = Path("/run/systemd/system")
_ES_CONTINUOUS = 0x80000000
_ES_SYSTEM_REQUIRED = 1


async def keep_awake(nodes: Callable[[], Sequence[NodeState]]) -> None:
    """`nodes` gives the live nodes, this one first."""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if is_answering(nodes()):
            with staying_awake():
                while is_answering(nodes()):  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)


def is_answering(nodes: Sequence[NodeState]) -> bool:
    """Says whether this node has a caller, or a stage in a ring that is at work."""
    own = nodes[0]
    heads = [deployment for deployment in deployments(nodes) if own.id in deployment.plan.nodes]
    return bool(own.awaited) or any(head.idle_seconds < LINGER_SECONDS for head in heads)


@contextlib.contextmanager
def staying_awake() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if platform.system() == "Windows":
            _set_execution_state(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED)
            stack.callback(_set_execution_state, _ES_CONTINUOUS)
        elif platform.system() == "Darwin":
            _hold(stack, "caffeinate", "-i")
        elif SYSTEMD.exists():
            _hold(stack, "systemd-inhibit", "--what=idle", "--who=Ringlet", "--why=It is answering")
        yield


def _hold(stack: contextlib.ExitStack, *inhibitor: str) -> None:
    """Runs `cat` under the inhibitor. It ends with its input, and so also if this process is killed."""
    quiet = subprocess.DEVNULL
    try:
        process = subprocess.Popen([*inhibitor, "cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    except OSError as error:
        log.debug("Can't keep this machine awake: %s", error)
        return
    stack.enter_context(process)
    stack.callback(process.kill)


def _set_execution_state(flags: int) -> None:
    """The state belongs to the calling thread, which is the event loop's."""
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").SetThreadExecutionState(ctypes.c_uint(flags))
