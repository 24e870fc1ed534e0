"""A program with a node in it. Its arguments are a model and a folder."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch

import ringlet
from cluster.cli.client import Client
from cluster.cli.launch import LOOPBACK, Daemon
from tests.support.certificates import self_signed

MODEL, FOLDER = map(Path, sys.argv[1:])
LOCAL = {"host": "127.0.0.1", "peer_port": 0, "no_mdns": True, "threads": 1, "home": FOLDER / "inner"}


def surroundings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    loggers = [
        (log.level, list(log.handlers)) for log in map(logging.getLogger, (None, "cluster", "engines"))
    ]
    return (
        handlers,
        loggers,
        {name: os.environ.get(name) for name in ("GRPC_VERBOSITY", "TOKENIZERS_PARALLELISM")},
    )


torch.set_num_threads(2)
before = surroundings()

with (
    pytest.raises(ringlet.Error, match="no such folder"),
    ringlet.Node(model="/no/such/folder", port=0, **LOCAL),
):
    pass

with ringlet.Node(port=0, api_key="secret", placement="memory", **LOCAL) as node:
    flags = (*LOOPBACK, "--no-mdns", "--threads", "1", "--key", node.key, "--peer", node.peer_addresses[0])
    with Daemon(FOLDER / "outer", *flags) as peer:
        assert node.load(MODEL) == "tiny"
        peer.wait_ready(2)
        body = {"prompt": "Once", "max_tokens": 5, "ignore_eos": True}
        assert Client(node.url, node.api_key).post("/v1/completions", body)["usage"]["completion_tokens"] == 5
        with pytest.raises(ringlet.Error, match="no model 'other'"):
            node.unload("other")
        node.unload("tiny")
        peer.wait(lambda: not node.status()["deployments"], "the model to go")
    with pytest.raises(ringlet.Error, match="already runs a node"), ringlet.Node(port=0, **LOCAL):
        pass
    assert surroundings() == before
    address = ("127.0.0.1", int(node.url.rpartition(":")[2]))

with pytest.raises(ringlet.Error, match="not running"):
    node.status()
with pytest.raises(ConnectionRefusedError):
    socket.create_connection(address)
assert torch.get_num_threads() == 2 and "ringlet" not in [thread.name for thread in threading.enumerate()]


async def again():
    """In a program that has an event loop of its own, and whose own error ends the block."""
    with node:
        assert node.status()["nodes"][0]["state"] == "alive"
        raise KeyError("the program's own")


with pytest.raises(KeyError, match="program's own"):
    asyncio.run(again())

with ringlet.Node(port=0, api_key=["first", "second"], **self_signed(FOLDER / "tls"), **LOCAL) as node:
    assert node.url.startswith("https://127.0.0.1:") and node.api_key == "first"
    assert node.status()["nodes"][0]["state"] == "alive"
print("done")
