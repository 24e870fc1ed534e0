"""Starts a node for the length of one command, if none runs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from rich.console import Console

from cluster.cli.client import Client, NoAnswer
from cluster.config.home import Home
from cluster.protocol.errors import SetupError

THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
START_SECONDS = 300
STOP_SECONDS = 10
POLL_SECONDS = 0.1


@contextlib.contextmanager
def some_node(client: Client, home: Path | None, api_key: str | None) -> Iterator[bool]:
    """Makes sure that a node answers the client during the block. Yields whether it was started for that."""
    try:
        client.status()
        port = None
    except NoAnswer as error:
        port = _local_port(client.url) if error.is_refusal else None
        if port is None:
            raise
    if port is None:
        yield False
        return
    log = Home.at(home).cache / f"run-{port}.log"
    with _serving(port, home, api_key, log) as process:
        aside = Console(stderr=True, highlight=False)
        aside.out(
            "No node runs, so this command starts one. `ringlet serve` starts one that stays.", style="dim"
        )
        with aside.status("Starting"):
            _wait_for(client, process, log)
        yield True


def _local_port(url: str) -> int | None:
    parts = urlsplit(url)
    return parts.port if parts.scheme == "http" and parts.hostname in THIS_MACHINE else None


@contextlib.contextmanager
def _serving(
    port: int, home: Path | None, api_key: str | None, log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `ringlet serve`, which reads the other RINGLET_* variables itself."""
    environment = {name: value for name, value in os.environ.items() if name != "RINGLET_MODEL"}
    if api_key:
        environment["RINGLET_API_KEY"] = api_key
    command = [sys.executable, "-P", "-m", "cluster", "serve", "--port", str(port)]
    if home:
        command += ["--home", str(home)]
    for name in ("SIGTERM", "SIGHUP"):  # so that the node is stopped too
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: sys.exit(1))
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    log.touch(mode=0o600)  # a new home's key is printed there
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=environment,
            # In a group of its own, since Ctrl-C is meant for an answer.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()
        process.wait()


def _wait_for(client: Client, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(NoAnswer):
            client.status()
            return
        time.sleep(POLL_SECONDS)
    ending = log.read_text(errors="replace")[-2000:].strip()
    raise SetupError(f"the node didn't start at {client.url}. Its log, {log}, ends:\n{ending}")
