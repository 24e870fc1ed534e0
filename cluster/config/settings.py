"""The one definition of a node's options.

Each field of `Settings` carries its flag. `ringlet serve`, its RINGLET_* variables and `ringlet.Node` all take
their options from there. After adding one, run scripts/write_node_options.py, which tells type checkers of it.
"""

import operator
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, get_args

from cluster.config import parsers
from cluster.config.addresses import GROUP_PORT, HTTP_PORT, PEER_PORT, parse_host, parse_peer
from cluster.config.durations import parse_idle_unload
from cluster.config.flags import Flag, Takes
from cluster.config.template_file import read_template
from cluster.protocol.errors import SetupError
from cluster.protocol.limits import Limits

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:(%)|([kmgt])(?:i?b)?|(b?))", re.IGNORECASE | re.ASCII)
_PORTS = Limits(ge=0, le=65535)


def _in_bytes(number: str, prefix: str | None) -> float:
    return float(number) * (1 << 10 * ("kmgt".index(prefix.lower()) + 1) if prefix else 1)


def _parse_kv_disk(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    amount = _in_bytes(match[1], match[3]) if match and not match[2] else -1
    if amount != 0 and not 2**20 <= amount < 2**60:
        raise SetupError(f"--kv-disk {text!r} is not a size; write it like 20G or 512M, or 0 to keep none")
    return int(amount)


@dataclass(frozen=True)
class Budget:
    """One value of `--memory`: a number of bytes, or a share of a device's total."""

    device: str | None  # None for every device
    amount: float
    percent: bool

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Parses a size. Every unit is binary, as on a memory module: 8G, 8GB and 8GiB are the same."""
        device, _, size = text.rpartition("=")
        match = _SIZE.fullmatch(size.strip())
        if not match:
            raise SetupError(f"--memory {text!r} is not a size; write it like 8G, 512M, 60% or cuda:0=10G")
        number, percent, prefix, _ = match.groups()
        amount = _in_bytes(number, prefix)
        if percent and not 0 < amount <= 100:
            raise SetupError(f"--memory {text!r} must be above 0% and at most 100%")
        if not percent and not 2**20 <= amount < 2**60:
            raise SetupError(
                f"--memory {text!r} is {amount:.0f} bytes; is its unit right? Write it like 8G or 512M"
            )
        return cls(device.strip() or None, amount, bool(percent))

    def of(self, total: int) -> int:
        return int(total * self.amount / 100 if self.percent else self.amount)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A node's options, checked and parsed, in the order in which `--help` lists them."""

    models: Annotated[
        tuple[str, ...],
        Flag(
            "model",
            "org/repo, a folder or a .gguf, with :q4, :q8, :bf16 or :f32.",
            takes=Takes.TEXT_OR_PATH,
            metavar="NAME",
            repeatable=True,
            parse=str,
        ),
    ] = ()
    key: Annotated[
        str | None,
        Flag(
            "key",
            "The cluster key. It is stored for next time.",
            metavar="KEY",
            keeps_empty=True,
            parse=parsers.parse_key,
        ),
    ] = None
    api_keys: Annotated[
        tuple[str, ...],
        Flag(
            "api_key",
            "An admin's token. With one, callers on this machine need a token too.",
            metavar="KEY",
            repeatable=True,
            splits_variable=False,
            parse=parsers.parse_api_key,
        ),
    ] = ()
    name: Annotated[
        str | None,
        Flag(
            "name",
            "Shown in status.",
            metavar="NAME",
            shown_default="host name",
            keeps_empty=True,
            parse=parsers.parse_name,
        ),
    ] = None
    host: Annotated[
        str | None,  # None for all interfaces
        Flag(
            "host",
            "The one address for HTTP, gRPC and mDNS.",
            metavar="ADDR",
            shown_default="all",
            parse=parse_host,
        ),
    ] = None
    port: Annotated[
        int | None,  # None for the default, which moves if it is taken
        Flag(
            "port", "For HTTP.", takes=Takes.NUMBER, metavar="N", shown_default=str(HTTP_PORT), limits=_PORTS
        ),
    ] = None
    peer_port: Annotated[
        int | None,
        Flag(
            "peer_port",
            "For gRPC.",
            takes=Takes.NUMBER,
            metavar="N",
            shown_default=str(PEER_PORT),
            limits=_PORTS,
        ),
    ] = None
    group_port: Annotated[
        int | None,
        Flag(
            "group_port",
            "For the exchanges of a model that is split by tensors.",
            takes=Takes.NUMBER,
            metavar="N",
            shown_default=str(GROUP_PORT),
            limits=_PORTS,
        ),
    ] = None
    peers: Annotated[
        tuple[tuple[str, int], ...],
        Flag("peer", "Another node's gRPC address.", metavar="HOST:PORT", repeatable=True, parse=parse_peer),
    ] = ()
    mdns: Annotated[
        bool,
        Flag("no_mdns", "Use no multicast.", takes=Takes.NOTHING, parse=operator.not_),
    ] = True
    memory: Annotated[
        tuple[Budget, ...],
        Flag(
            "memory",
            "Each device's budget: 8G, 60%, or cuda:0=10G.",
            metavar="SIZE",
            repeatable=True,
            parse=Budget.parse,
        ),
    ] = ()
    kv_disk: Annotated[
        int | None,
        Flag(
            "kv_disk",
            "The disk that conversations' KV may take: 20G, or 0 for none.",
            metavar="SIZE",
            shown_default="5% of what is free",
            parse=_parse_kv_disk,
        ),
    ] = None
    idle_unload: Annotated[
        float,  # in seconds; 0 for never
        Flag(
            "idle_unload",
            "Free a model's memory after this long unused: 90s, 15m or 2h.",
            metavar="TIME",
            shown_default="never",
            parse=parse_idle_unload,
        ),
    ] = 0
    devices: Annotated[
        tuple[str, ...],
        Flag(
            "device",
            "cpu, cuda:N, vulkan:N or mps.",
            metavar="DEV",
            shown_default="GPUs first",
            repeatable=True,
        ),
    ] = ()
    backend: Annotated[
        str,
        Flag(
            "backend",
            "How devices compute. auto is the fastest that passes its check.",
            choices=("auto", "core", "ggml", "mlx", "torch"),
        ),
    ] = "auto"
    threads: Annotated[
        int | None,
        Flag(
            "threads",
            "For the CPU.",
            takes=Takes.NUMBER,
            metavar="N",
            shown_default="performance cores",
            limits=Limits(ge=1, le=1024),
        ),
    ] = None
    kernels: Annotated[
        str,
        Flag("kernels", "For the CPU: avx512, avx512bw, avx2, neon, portable or torch.", metavar="KIND"),
    ] = "auto"
    placement: Annotated[
        str,  # empty for what each model has, or else "auto"
        Flag(
            "placement", "How this node's models are split.", shown_default="auto", choices=("auto", "memory")
        ),
    ] = ""
    split: Annotated[
        str,  # empty for what each model has, or else "auto"
        Flag(
            "split",
            "Split by layers, or by tensors among a group of nodes.",
            shown_default="auto",
            choices=("auto", "layers", "tensors"),
        ),
    ] = ""
    context: Annotated[
        int | None,
        Flag(
            "context", "The longest sequence.", takes=Takes.NUMBER, metavar="N", limits=Limits(ge=2, lt=2**31)
        ),
    ] = None
    kv: Annotated[
        str,  # empty for what each model has, or else "f16"
        Flag("kv", "The precision of KV. q8 about halves it.", shown_default="f16", choices=("f16", "q8")),
    ] = ""
    draft: Annotated[
        str,  # empty for what the model was loaded with, or else n-grams
        Flag(
            "draft",
            "Where draft tokens come from: ngram, off, or a small model for the first --model.",
            metavar="NAME",
            shown_default="ngram",
        ),
    ] = ""
    replicas: Annotated[
        str,  # empty for what each model has, or else "auto"
        Flag(
            "replicas",
            "How many times a model runs. auto adds replicas while requests wait.",
            metavar="auto|N",
            shown_default="auto",
            parse=parsers.parse_replicas,
        ),
    ] = ""
    adapters: Annotated[
        tuple[tuple[str, str], ...],  # each one's name and source
        Flag(
            "adapter",
            "A LoRA adapter of the default model.",
            metavar="NAME=SOURCE",
            repeatable=True,
            parse=parsers.parse_adapter,
        ),
    ] = ()
    experts: Annotated[
        Path | None,
        Flag("experts", "Adapters, and how to route to them.", takes=Takes.PATH, metavar="FILE"),
    ] = None
    aliases: Annotated[
        tuple[tuple[str, str], ...],  # each one's name and model
        Flag(
            "alias",
            "A name that clients send for a model.",
            metavar="NAME=MODEL",
            repeatable=True,
            parse=parsers.parse_alias,
        ),
    ] = ()
    chat_template: Annotated[
        str,  # its text
        Flag(
            "chat_template",
            "A Jinja template for the first --model, or a JSON file with one.",
            takes=Takes.PATH,
            metavar="FILE",
            needs="model",
            parse=read_template,
        ),
    ] = ""
    cors_origins: Annotated[
        tuple[str, ...],
        Flag("cors_origin", "A site whose pages may call the API.", metavar="URL", repeatable=True),
    ] = ()
    allowed_networks: Annotated[
        tuple[parsers.Network, ...],
        Flag(
            "allow_network",
            "Callers that may generate with no token.",
            metavar="CIDR",
            repeatable=True,
            parse=parsers.parse_network,
        ),
    ] = ()
    allowed_hosts: Annotated[
        tuple[str, ...],
        Flag(
            "allow_host",
            "A further name by which callers with no token may call this node.",
            metavar="NAME",
            repeatable=True,
            parse=parsers.parse_allowed_host,
        ),
    ] = ()
    tls_cert: Annotated[
        Path | None,
        Flag(
            "tls_cert",
            "Serve HTTPS with this PEM certificate.",
            takes=Takes.PATH,
            metavar="FILE",
            needs="tls_key",
        ),
    ] = None
    tls_key: Annotated[
        Path | None,
        Flag("tls_key", "The certificate's private key.", takes=Takes.PATH, metavar="FILE", needs="tls_cert"),
    ] = None
    home: Annotated[
        Path | None,
        Flag(
            "home",
            "Folder for the identity, key and weights.",
            takes=Takes.PATH,
            metavar="DIR",
            shown_default="the platform's folders",
            keeps_empty=True,
        ),
    ] = None


FLAGS: dict[str, Flag] = {field.name: get_args(field.type)[1] for field in fields(Settings)}  # by setting
