"""Starts and stops a daemon that has no terminal, for `serve --detach`, `stop` and commands that need a node."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

import psutil

from cluster.cli.log_file import log_path, open_log
from cluster.config.home import Home
from cluster.config.running import RunningNode, running_nodes
from cluster.protocol.errors import SetupError

STOP_SECONDS = 15  # it drains for 5 s, and then writes its KV
POLL_SECONDS = 0.05


def daemon_command(flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-P", "-m", "cluster", "serve", "--as-service", *flags]


def start_daemon(home: Home, flags: Sequence[str], environment: Mapping[str, str]) -> RunningNode:
    """Returns once the daemon serves. If it doesn't, or the user gives up, no process is left."""
    with open_log(home) as log:
        logged = log_path(home).stat().st_size
        child = subprocess.Popen(
            daemon_command(flags),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            # Neither Ctrl-C nor the end of this terminal may reach it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    node = None
    try:
        node = _wait_until_serving(home, child)
    finally:
        if node is None and child.poll() is None:
            stop_process(psutil.Process(child.pid))
    if node is None:
        written = log_path(home).read_bytes()
        own = written[logged:] or written  # it may have been rotated
        ending = own.decode(errors="replace")[-2000:].strip()
        raise SetupError(f"the node didn't start. Its log, {log_path(home)}, ends:\n{ending}")
    return node


def stop_process(process: psutil.Process) -> bool:
    """Ends the process, and says whether it went without being killed. psutil signals no successor to its id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
        if not _ends(process):
            process.kill()
            _ends(process)
            return False
    return True


def _ends(process: psutil.Process) -> bool:
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline:
        if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(POLL_SECONDS)
    return False


def _wait_until_serving(home: Home, child: subprocess.Popen[bytes]) -> RunningNode | None:
    """Waits for as long as the child lives, since each trial of a GPU may take minutes."""
    while child.poll() is None:
        for node in running_nodes(home):
            if node.url and _is_run_by(node, child):
                return node
        time.sleep(POLL_SECONDS)
    return None


def _is_run_by(node: RunningNode, child: subprocess.Popen[bytes]) -> bool:
    """In a virtual environment on Windows, the child is a launcher, and the daemon is its child."""
    with contextlib.suppress(psutil.Error):
        return child.pid in (node.pid, psutil.Process(node.pid).ppid())
    return False
