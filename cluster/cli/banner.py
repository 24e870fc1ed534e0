"""What a node prints once it serves. cluster/cli/launch.py reads its addresses from this."""

import shlex
import subprocess
import sys
from urllib.parse import urlsplit

from cluster import __version__
from cluster.cli.client import DEFAULT_URL
from cluster.cli.terminal import plain
from cluster.config.addresses import parse_peer
from cluster.config.home import Home
from cluster.config.settings import Settings
from cluster.config.tls import Tls
from cluster.daemon import Started
from cluster.peers.addresses import is_loopback, join
from topology.sizes import show_bytes


def banner(started: Started, settings: Settings) -> str:
    devices = (
        f"{w.device.name} ({w.device.kernels}, up to {show_bytes(w.device.budget)})" for w in started.workers
    )
    outside = [text for text in started.peer_addresses if not is_loopback(parse_peer(text)[0])]
    url = _certified(started.url, started)
    rows = {
        "Dashboard": f"{url}/",
        "API": f"{url}/v1",
        "Network": outside and _from_elsewhere(outside[0], started, settings),
        "HTTPS": started.tls and _certificate(started.tls),
        "Peers": ", ".join(started.peer_addresses),
        "Devices": ", ".join(devices),
    }
    lines = [f"Ringlet {__version__}, node {plain(started.name)}", ""]
    lines += [f"  {label:<11}{text}" for label, text in rows.items() if text]

    command = f"ringlet serve --key {started.new_key or 'KEY'}"
    if not settings.mdns and started.peer_addresses:
        command += f" --peer {(outside or started.peer_addresses)[0]}"
    if started.new_key:
        lines += ["", "This node made a new cluster key. To add a machine, run this on it:"]
    else:
        show_key = _key_command(settings)
        lines += ["", f"To add a machine, run this on it, with the key that `{show_key}` prints here:"]
    lines += [f"  {command}"]
    if settings.host and is_loopback(settings.host):
        lines += [f"But while this node has --host {settings.host}, only nodes on this machine can reach it."]

    at = "" if url == DEFAULT_URL else f" --url {url}"
    where = "In another terminal"
    if started.tls or settings.api_keys:  # only a command with no --url takes the home's certificate and key
        at = ""
        if settings.home is not None:
            where += f", with RINGLET_HOME set to {plain(Home.at(settings.home).data)}"
    lines += ["", f"{where}:"]
    if not settings.models:
        lines += [f"  ringlet load NAME{at}"]
    lines += [f"  ringlet chat{at}", f"  ringlet status{at}"]
    return "\n".join([*lines, ""])


def _certified(url: str, started: Started) -> str:
    return plain(started.tls.certified(url)) if started.tls else url


def _certificate(tls: Tls) -> str:
    names = plain(", ".join(tls.names)) or "no name"
    return f"a certificate for {names}, valid until {tls.expires:%Y-%m-%d}"


def _from_elsewhere(peer_address: str, started: Started, settings: Settings) -> str:
    own = urlsplit(started.url)
    url = f"{own.scheme}://{join(parse_peer(peer_address)[0], own.port or 0)}"
    certified = _certified(url, started)
    name = urlsplit(certified).hostname or ""
    if name != "localhost" and not is_loopback(name):
        url = certified
    if settings.api_keys:
        return f"{url}, with the --api-key"
    return f"{url}, with the token from `{_key_command(settings, '--api')}`"


def _key_command(settings: Settings, *flags: str) -> str:
    """Returns the command that prints this node's key, from any working folder."""
    words = ["ringlet", "key", *flags]
    if settings.home is not None:
        words += ["--home", str(Home.at(settings.home).data)]
    return plain(subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words))
