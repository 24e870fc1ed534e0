"""Checks the values of single flags. Each function returns the setting, or raises SetupError."""

import ipaddress
import re

from cluster.protocol.errors import SetupError

MIN_KEY_LENGTH = 16
REPLICAS_PATTERN = r"^(auto|[1-9][0-9]{0,2})$"

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def parse_key(text: str) -> str:
    """Drops the white space that pasting adds."""
    key = text.strip()
    if len(key) < MIN_KEY_LENGTH:
        raise SetupError(f"--key needs at least {MIN_KEY_LENGTH} characters; this one has {len(key)}")
    return key


def parse_api_key(text: str) -> str:
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise SetupError("--api-key must be printable ASCII, not empty, and without spaces at its ends")
    return text


def parse_network(text: str) -> Network:
    """Takes one address too, and a machine's address with its network's prefix length, as `ip addr` shows it."""
    try:
        return ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise SetupError(f"--allow-network {text!r} is not a network; write it like 192.168.1.0/24") from None


def parse_allowed_host(text: str) -> str:
    name = text.strip().lower().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", name):
        raise SetupError(f"--allow-host {text!r} must be a name such as desk.local, with no scheme or port")
    return name


def parse_name(text: str) -> str:
    if not 0 < len(text) <= 100:
        raise SetupError("--name must have 1 to 100 characters")
    return text.encode(errors="replace").decode()


def parse_replicas(text: str) -> str:
    if not re.fullmatch(REPLICAS_PATTERN, text):
        raise SetupError(f"--replicas {text!r} must be auto, or a number from 1 to 999")
    return text


def parse_adapter(text: str) -> tuple[str, str]:
    return _parse_pair("--adapter", "NAME=SOURCE", text)


def parse_alias(text: str) -> tuple[str, str]:
    return _parse_pair("--alias", "NAME=MODEL", text)


def _parse_pair(flag: str, form: str, text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value and text.isprintable()):
        raise SetupError(f"{flag} {text!r} must be written {form}")
    return name, value
