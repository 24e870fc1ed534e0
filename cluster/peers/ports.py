"""Binds the daemon's ports."""

import contextlib
import socket
from collections.abc import Callable
from typing import TypeVar

from cluster.protocol.errors import SetupError

T = TypeVar("T")


def bind(flag: str, chosen: int | None, default: int, attempt: Callable[[int], T]) -> T:
    """Binds the chosen port, which must be free, or else the default.

    A default that is taken moves up, two at a time, so that the daemon's HTTP and peer ports stay a pair.
    """
    if chosen is None:
        for port in range(default, default + 40, 2):
            with contextlib.suppress(OSError):
                return attempt(port)
    try:
        return attempt(chosen or 0)
    except OSError as error:
        raise SetupError(f"can't listen on {flag} {chosen or default}: {error.strerror or error}") from None


def http_socket(host: str | None, port: int) -> socket.socket:
    if host is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    host = host or ""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
