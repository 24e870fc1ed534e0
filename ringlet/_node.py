"""The public face of a node."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from cluster.cli.background import in_background
from cluster.cli.client import Client
from cluster.config.home import Home
from cluster.config.options import settings_from
from cluster.protocol.errors import SetupError
from engines.errors import DeviceError, ModelError
from ringlet._options import NodeOptions


class Error(Exception):
    """A node can't do what was asked of it. The message names the cause."""


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (SetupError, ModelError, DeviceError, OSError) as error:
        raise Error(str(error)) from error


@dataclass(frozen=True)
class _Running:
    client: Client
    url: str
    peer_addresses: tuple[str, ...]
    key: str
    api_key: str


class Node:
    """A node that serves for the length of a `with` block, on threads of this process.

    It takes the flags of `ringlet serve` as keywords: `Node(model="org/repo:q4", memory="8G")`.
    """

    def __init__(self, **options: Unpack[NodeOptions]) -> None:
        with _explained():
            self._settings = settings_from(options)
        self._running: _Running | None = None

    def __enter__(self) -> Self:
        """Returns once the node serves. Its models go on loading, and requests wait for them."""
        from cluster.peers.trust import Trust

        with _explained(), contextlib.ExitStack() as stack:
            started = stack.enter_context(in_background(self._settings))
            with Home.at(self._settings.home).key(self._settings.key) as (key, _):
                token = next(iter(self._settings.api_keys), None) or Trust(key).api_token
            tls = started.tls
            client = Client(started.url, token, tls.pinned_context() if tls else None)
            url = tls.certified(started.url) if tls else started.url
            self._running = _Running(client, url, started.peer_addresses, key, token)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running = None
        with _explained():
            self._stack.close()

    @property
    def url(self) -> str:
        """The address of the dashboard. OpenAI's clients want `/v1` after it."""
        return self._now.url

    @property
    def api_key(self) -> str:
        """An admin's token for HTTP callers: the first `api_key`, or else the one derived from the cluster key."""
        return self._now.api_key

    @property
    def key(self) -> str:
        """The cluster key, which admits other nodes."""
        return self._now.key

    @property
    def peer_addresses(self) -> tuple[str, ...]:
        """What another node may give as its `peer`."""
        return self._now.peer_addresses

    def status(self) -> dict[str, Any]:
        """Returns the JSON of `/cluster/status`."""
        with _explained():
            return self._now.client.status()

    def load(
        self, model: str | Path, *, context: int | None = None, kv: Literal["f16", "q8"] | None = None
    ) -> str:
        """Loads a model. Returns once it is ready, with the name by which requests know it."""
        with _explained():
            loaded = self._now.client.post(
                "/cluster/load", {"model": str(model), "context": context, "kv": kv}
            )
        return str(loaded["model"])

    def unload(self, model: str) -> None:
        """Frees the model's memory on every node, once its answers end."""
        with _explained():
            self._now.client.post("/cluster/unload", {"model": model})

    @property
    def _now(self) -> _Running:
        if self._running is None:
            raise Error("the node is not running; use it inside `with ringlet.Node(...) as node:`")
        return self._running
