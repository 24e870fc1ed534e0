"""`ringlet doctor`"""

from pathlib import Path

import typer

from cluster.cli.client import DEFAULT_URL, Client, Json, NoAnswer
from cluster.cli.environment import importing_libraries
from cluster.cli.options import HomeFlag, TokenFlag, UrlFlag
from cluster.cli.terminal import plain
from cluster.config.home import Home
from cluster.config.settings import Settings
from cluster.config.storage import free_bytes
from topology.sizes import show_bytes

LOW_DISK_BYTES = 5 << 30
NETWORK_HINTS = """\
If a machine is missing:
  - Check that it runs `ringlet serve` with the key that `ringlet key` prints here.
  - Windows: allow Python through Windows Defender Firewall, and mark the network as Private.
  - macOS: allow your terminal under System Settings > Privacy & Security > Local Network.
  - Linux: open TCP 7465 and UDP 5353, and TCP 7565 for groups.
  - Guest and office Wi-Fi often drop multicast. Start the node with --peer HOST:7465."""


def doctor(url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None, home: HomeFlag = None) -> None:
    """Say why the cluster doesn't form or is slow, and what to do. Exits with 1 if something is wrong."""
    try:
        state = Client(url, api_key).status()
    except NoAnswer as error:
        findings = [str(error), *_hardware(home), *_disk("This machine", free_bytes(Home.at(home).cache))]
        network = False
    else:
        alive = [node["name"] for node in state["nodes"] if node["state"] == "alive"]
        noun = "nodes" if len(alive) > 1 else "node"
        print(plain(f"{len(alive)} {noun}: {', '.join(alive)}"))
        findings = diagnose(state)
        network = len(alive) == 1 or any(problem["kind"] != "version" for problem in state["problems"])
    for finding in findings:
        print(f"Problem: {plain(finding)}")
    if not findings:
        print("No problem found.")
    advice = _install_advice()
    if advice:
        print("", *advice, sep="\n")
    if network:
        print(f"\n{NETWORK_HINTS}")
    raise typer.Exit(1 if findings else 0)


def _hardware(home: Path | None) -> list[str]:
    """Tries this machine's devices as a node that starts would."""
    import asyncio

    with importing_libraries():
        from cluster.machine.choice.chooser import choose
        from cluster.machine.health import hardware_warnings
        from cluster.machine.limits import usable_cores

    choice = asyncio.run(choose(Settings(home=home), usable_cores()))
    for gpu in choice.gpus:
        print(f"{gpu.name} passes its check, and is fastest on {gpu.backend}.")
    return hardware_warnings(choice.failed, choice.missed_gpus)


def _install_advice() -> list[str]:
    from cluster.machine.gpus import system_gpus

    if not system_gpus():  # the rest imports torch, which takes seconds
        return []
    with importing_libraries():
        from cluster.machine.install import install_advice
    return install_advice()


def diagnose(state: Json) -> list[str]:
    findings = [f"{problem['text']} {problem['remedy']}" for problem in state["problems"]]
    for node in state["nodes"]:
        name = f"Node {node['name']}"
        if node["state"] != "alive":
            findings.append(f"{name} was lost. It rejoins by itself once it is awake and on the network.")
            continue
        findings += [f"{name}: {warning}" for warning in node["warnings"]]
        findings += [
            f"{name} can't load {failure['model']}: {failure['reason']}" for failure in node["failures"]
        ]
        findings += _disk(name, node["disk_free"])
        for device in node["devices"]:
            if (
                device["name"] == "cpu"
                and device["kernels"] in ("torch", "portable")
                and not node["warnings"]
            ):
                findings.append(
                    f"{name} is on the slow {device['kernels']} kernels. Start it without --kernels or --backend."
                )
    versions = {node["version"] for node in state["nodes"]}
    if len(versions) > 1:
        findings.append(
            f"The nodes run versions {', '.join(sorted(versions))}. They work together, but upgrade them all."
        )
    return findings + [d["reason"] for d in state["deployments"] if d["state"] == "waiting"]


def _disk(who: str, free: int) -> list[str]:
    if free >= LOW_DISK_BYTES:
        return []
    advice = "Free some with `ringlet rm`, or move the weights with --home."
    return [f"{who} has only {show_bytes(free)} of disk free. {advice}"]
