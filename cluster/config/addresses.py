"""Network addresses as people type them."""

import ipaddress
import socket

from cluster.protocol.errors import SetupError

HTTP_PORT = 7464
PEER_PORT = 7465
GROUP_PORT = 7565


def parse_peer(text: str) -> tuple[str, int]:
    """Parses `host`, `host:port`, `::1` or `[::1]:port`."""
    host = text.strip()
    port = str(PEER_PORT)
    if host.count(":") == 1 or "]:" in host:
        host, _, port = host.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not host or set(host) & set("/ ") or not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise SetupError(f"--peer {text!r} is not an address; write it like 192.168.1.20:{PEER_PORT}")
    return host, int(port)


def parse_host(text: str) -> str | None:
    """Resolves `--host` to one IP address, or to None for all interfaces."""
    try:
        found = socket.getaddrinfo(text.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SetupError(f"--host {text!r} is neither an IP address nor a known name") from None
    address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    return None if ipaddress.ip_address(address).is_unspecified else address
