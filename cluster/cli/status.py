"""`ringlet status`"""

import json
import time
from typing import Annotated

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag, flag
from cluster.cli.terminal import plain
from cluster.client import DEFAULT_URL, Client, Json
from cluster.errors import SetupError
from topology.sizes import show_bytes

BAR_WIDTH = 24
STATE_STYLES = {"alive": "green", "ready": "green", "lost": "red", "waiting": "red"}


def status(
    as_json: JsonFlag = False,
    watch: Annotated[bool, flag("watch", "Keep it up to date until Ctrl-C.")] = False,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Show the nodes, their memory and links, and who holds which layers."""
    client, console = Client(url, api_key), Console()
    state = client.status()
    if as_json:
        print(json.dumps(state, indent=None if watch else 2), flush=True)
        while watch:
            time.sleep(1)
            print(json.dumps(client.status()), flush=True)
    elif not watch:
        console.print(draw(state))
    else:
        with Live(draw(state), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(1)
                try:
                    live.update(draw(client.status()), refresh=True)
                except SetupError as error:
                    live.update(_text(error, "red"), refresh=True)


def draw(state: Json) -> RenderableType:
    parts: list[RenderableType] = [_nodes(state)]
    for node in state["nodes"]:
        for failure in node["failures"]:
            parts.append(_text(f"{node['name']} can't load {failure['model']}: {failure['reason']}", "red"))
    parts += [_text(f"{problem['text']} {problem['remedy']}", "yellow") for problem in state["problems"]]
    for deployment in state["deployments"]:
        parts += ["", *_deployment(deployment)]
    if not state["deployments"]:
        parts += ["", _text("No model is loaded. Add one with `ringlet load NAME`.")]
    return Group(*parts)


def _text(value: object, style: str = "") -> Text:
    return Text(plain(value), style, overflow="fold")


def _state(name: str) -> Text:
    return _text(name, STATE_STYLES.get(name, "yellow"))


def _nodes(state: Json) -> Table:
    table = Table("Node", "State", "Address", "Device", "Memory", "Reaches", box=None, pad_edge=False)
    names = {node["id"]: node["name"] for node in state["nodes"]}
    for node in state["nodes"]:
        reached = [names.get(peer, peer) for peer in node["reaches"]]
        everyone = len(reached) > 3 and len(reached) == len(names) - 1
        memory = (
            f"{show_bytes(d['memory_used'])} of {show_bytes(d['memory_budget'])}" for d in node["devices"]
        )
        table.add_row(
            _text(node["name"], "bold") + _text(" (this)" * (node["id"] == state["self"]), "not bold"),
            _state(node["state"]),
            _text(next(iter(node["addresses"]), "")),
            Text("\n").join(_text(device["name"]) for device in node["devices"]),
            Text("\n").join(map(_text, memory)),
            _text("all" if everyone else ", ".join(sorted(reached)) or "-"),
        )
    return table


def _deployment(deployment: Json) -> list[RenderableType]:
    name = ":".join(filter(None, [deployment["model"], deployment["precision"]]))
    title = Text("  ").join([_text(name, "bold"), _state(deployment["state"])])
    if not (stages := deployment["stages"]):
        return [title, Padding(_text(deployment["reason"]), (0, 2), expand=False)]
    facts = f"{deployment['reason']}, context {deployment['context']}, {deployment['active_requests']} active"
    facts += ", covered" * deployment["covered"]
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for index, stage in enumerate(stages):
        start, end = (BAR_WIDTH * stage[edge] // deployment["layers"] for edge in ("start", "end"))
        bar = Text.assemble(
            ("·" * start, "dim"), ("█" * max(1, end - start), "cyan"), ("·" * BAR_WIDTH, "dim")
        )
        ring = (
            " ·" if len(stages) == 1 else "╭▶" if index == 0 else "╰─" if index == len(stages) - 1 else "│ "
        )
        table.add_row(
            _text(f"{ring} {stage['node']}"),
            _text(stage["device"]),
            bar[:BAR_WIDTH],
            _text(f"layers {stage['start']}-{stage['end'] - 1}"),
            _text(show_bytes(stage["memory"])),
            _text(f"loading {stage['loaded']:.0%}" if stage["loaded"] < 1 else "head" * (index == 0)),
        )
    return [title, _text(f"  {facts}"), table]
