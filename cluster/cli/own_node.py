"""Starts a node for the length of one command, if none runs."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from rich.console import Console

from cluster.cli.client import Client, NoAnswer, PinnedUrl
from cluster.cli.home_node import token_of
from cluster.config.home import Home

THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
POLL_SECONDS = 0.1


@contextlib.contextmanager
def some_node(client: Client, home: Path | None, api_key: str | None) -> Iterator[bool]:
    """Makes sure that a node answers the client during the block. Yields whether it was started for that."""
    if client.is_expected:
        _wait_for_starting_node(client, home)
    try:
        client.status()
        port = None
    except NoAnswer as error:
        port = _local_port(client) if error.is_refusal else None
        if port is None:
            raise
    if port is None:
        yield False
        return
    from cluster.cli.detached import start_daemon, stop_process

    for name in ("SIGTERM", "SIGHUP"):  # so that the node is stopped too
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: sys.exit(1))
    flags = ["--port", str(port)]
    if home:
        flags += ["--home", str(home)]
    aside = Console(stderr=True, highlight=False)
    aside.out(
        "No node runs, so this command starts one. `ringlet serve --detach` starts one that stays.",
        style="dim",
    )
    with aside.status("Starting"):
        node = start_daemon(Home.at(home), flags, _environment(home, api_key))
    try:
        client.point_at(PinnedUrl(node.url, node.certificate))  # the home's settings choose the scheme
        yield True
    finally:
        process = node.process()
        if process:
            stop_process(process)


def _wait_for_starting_node(client: Client, home: Path | None) -> None:
    """Points the client at the home's node once it serves. Returns at once if the home has none."""
    from cluster.config.running import running_nodes

    if not running_nodes(Home.at(home)):
        return
    with Console(stderr=True).status("Waiting for the node to start"):
        while nodes := running_nodes(Home.at(home)):
            for node in nodes:
                if node.url:
                    client.point_at(PinnedUrl(node.url, node.certificate))
                    return
            time.sleep(POLL_SECONDS)


def _local_port(client: Client) -> int | None:
    """Returns the client's port if it is on this machine, as the `host` of the home's settings always is."""
    parts = urlsplit(client.url)
    return parts.port if client.is_expected or parts.hostname in THIS_MACHINE else None


def _environment(home: Path | None, api_key: str | None) -> dict[str, str]:
    """Returns the variables for `ringlet serve`, which reads the other RINGLET_* ones itself."""
    environment = {name: value for name, value in os.environ.items() if name != "RINGLET_MODEL"}
    if api_key and api_key != token_of(home):  # the variable would hide any others in the file
        environment["RINGLET_API_KEY"] = api_key
    return environment
