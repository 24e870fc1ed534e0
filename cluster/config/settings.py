"""The flags of `serve`, checked."""

import re
from dataclasses import dataclass
from pathlib import Path

from cluster.protocol.errors import SetupError

HTTP_PORT = 7464
PEER_PORT = 7465
MAX_TEMPLATE_CHARACTERS = 100_000  # it travels in heartbeats

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:(%)|([kmgt])(?:i?b)?|(b?))", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Budget:
    """One `--memory`."""

    device: str | None  # None for every device
    amount: float
    percent: bool

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Every unit is binary, as it is on a memory module: 8G, 8GB and 8GiB are the same."""
        device, _, size = text.rpartition("=")
        match = _SIZE.fullmatch(size.strip())
        if not match:
            raise SetupError(f"--memory {text!r} is not a size; write it like 8G, 512M, 60% or cuda:0=10G")
        number, percent, prefix, _ = match.groups()
        amount = float(number) * (1024 ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1)
        if percent and not 0 < amount <= 100:
            raise SetupError(f"--memory {text!r} must be above 0% and at most 100%")
        if not percent and not 2**20 <= amount < 2**60:
            raise SetupError(
                f"--memory {text!r} is {amount:.0f} bytes; is its unit right? Write it like 8G or 512M"
            )
        return cls(device.strip() or None, amount, bool(percent))

    def of(self, total: int) -> int:
        return int(total * self.amount / 100 if self.percent else self.amount)


@dataclass(frozen=True)
class Settings:
    models: tuple[str, ...] = ()
    key: str | None = None
    api_key: str | None = None
    name: str | None = None
    host: str | None = None  # None for all interfaces
    port: int | None = None  # None for the default, which may move
    peer_port: int | None = None
    peers: tuple[tuple[str, int], ...] = ()
    mdns: bool = True
    memory: tuple[Budget, ...] = ()
    devices: tuple[str, ...] = ()
    threads: int | None = None
    kernels: str = "auto"
    placement: str = "auto"
    context: int | None = None
    home: Path | None = None
    draft: str = ""  # empty for what the model was loaded with, or else n-grams
    adapters: tuple[tuple[str, str], ...] = ()  # each one's name and source
    experts: Path | None = None
    aliases: tuple[tuple[str, str], ...] = ()  # each one's name and model
    chat_template: str = ""  # its text, for the first model
    cors_origins: tuple[str, ...] = ()


def parse_pair(flag: str, form: str, text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value and text.isprintable()):
        raise SetupError(f"{flag} {text!r} must be written {form}")
    return name, value


def read_template(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise SetupError(f"can't read --chat-template {path}: {reason}") from None
    if not 0 < len(text.strip()) <= MAX_TEMPLATE_CHARACTERS:
        raise SetupError(f"--chat-template {path} must hold 1 to {MAX_TEMPLATE_CHARACTERS} characters")
    return text
