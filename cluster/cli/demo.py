"""`ringlet demo`"""

import contextlib
import secrets
import signal
import sys
from typing import Annotated

import typer
from rich.console import Console

from cluster.cli.client import Client
from cluster.cli.conversation import Conversation
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.options import HomeFlag
from cluster.cli.picture import draw
from cluster.cli.terminal import plain
from cluster.config.home import Home
from cluster.machine.limits import usable_cores
from cluster.protocol.errors import SetupError

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "In two sentences, why is the sky blue?"


def demo(
    model: Annotated[str, typer.Option("--model", metavar="NAME", help="The model to split.")] = MODEL,
    home: HomeFlag = None,
) -> None:
    """Split a small model between two daemons on this machine, and ask it a question."""
    console = Console(highlight=False)
    folder = Home.at(home).cache / "demo"  # kept, so weights are fetched once
    flags = (*LOOPBACK, "--no-mdns", "--placement", "memory", "--threads", str(max(1, usable_cores() // 2)))
    key = {"RINGLET_KEY": secrets.token_hex(16)}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons are stopped too
    with contextlib.ExitStack() as stack:
        print(f"Starting two daemons on loopback, to share {plain(model)}.", flush=True)
        with console.status("Starting") as spinner:
            first = stack.enter_context(Daemon(folder / "a", *flags, "--name", "a", environment=key))
            joining = ("--name", "b", "--peer", first.peer_address, "--model", model)
            second = stack.enter_context(Daemon(folder / "b", *flags, *joining, environment=key))

            def ready() -> bool:
                state = second.status()
                for node in state["nodes"]:
                    for failure in node["failures"]:
                        raise SetupError(f"node {node['name']} can't load the model: {failure['reason']}")
                deployment = state["deployments"][0]
                if deployment["state"] == "waiting" and len(state["nodes"]) == 2:
                    raise SetupError(deployment["reason"])
                shares = ", ".join(f"{stage['node']} {stage['loaded']:.0%}" for stage in deployment["stages"])
                spinner.update(f"Each daemon fetches its own layers: {shares}" if shares else "Planning")
                return deployment["state"] == "ready" and len(deployment["stages"]) == 2

            second.wait(ready, "the model to load on two stages", seconds=3600)
        _ask(Client(second.url))
        console.print(draw(first.wait(lambda: _idle_status(first), "the answer to end")))
    print("\nBoth daemons have stopped. `ringlet serve --model NAME` starts a cluster of your own.")


def _idle_status(daemon: Daemon) -> dict[str, object] | None:
    state = daemon.status()
    return None if any(deployment["active_requests"] for deployment in state["deployments"]) else state


def _ask(client: Client) -> None:
    print(f"\n> {QUESTION}\n", flush=True)
    reply = Conversation(client, {"temperature": 0, "max_tokens": 120}).ask(QUESTION)
    print(f"\n{reply.summary()}.\n")
