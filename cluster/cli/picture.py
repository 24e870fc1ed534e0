"""The cluster, drawn for a terminal."""

import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from cluster.cli.client import Json
from cluster.cli.terminal import plain
from topology.sizes import show_bytes

BAR_WIDTH = 12
COLOURS = ("bright_blue", "cyan", "yellow", "magenta", "green", "blue", "bright_magenta", "bright_cyan")
GOOD = ("alive", "ready", "joined", "recovered")
BAD = ("lost", "waiting", "failed")
STYLES = dict.fromkeys(GOOD, "green") | dict.fromkeys(BAD, "red")


def draw(state: Json, earlier: Json | None = None, events: Sequence[Json] = ()) -> RenderableType:
    """Draws a status. Busy shares are counted from the `earlier` status, or else from each plan's start."""
    parts: list[RenderableType] = [_nodes(state), *_troubles(state)]
    for deployment in state["deployments"]:
        name = _name(deployment) + replica_label(deployment, state["deployments"])
        title = Text("  ").join([_text(name, "bold"), _state(deployment["state"])])
        parts += [
            "",
            title,
            Padding(Group(*_deployment(deployment, state, earlier)), (0, 0, 0, 2), expand=False),
        ]
    if not state["deployments"]:
        parts += ["", _text("No model is loaded. Add one with `ringlet load NAME`.")]
    if events:
        parts += ["", *map(_event, events)]
    return Group(*parts)


def replica_label(deployment: Json, deployments: Sequence[Json]) -> str:
    """Returns what follows a model's name, if it runs several times. A node of release 70dc826 numbers none."""
    is_alone = sum(each["model"] == deployment["model"] for each in deployments) == 1
    return "" if is_alone else f" (replica {deployment.get('replica', 0)})"


def _text(value: object, style: str = "") -> Text:
    return Text(plain(value), style, overflow="fold")


def _state(name: str) -> Text:
    return _text(name, STYLES.get(name, "yellow"))


def _name(deployment: Json) -> str:
    return ":".join(filter(None, [deployment["model"], deployment["precision"]]))


def _colour(state: Json, node_id: str) -> str:
    ids = [node["id"] for node in state["nodes"]]
    return COLOURS[ids.index(node_id) % len(COLOURS)] if node_id in ids else ""


def _short(value: float) -> str:
    return f"{value:.{0 if value >= 10 else 1}f}"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{_short(value)} ms"


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _nodes(state: Json) -> Table:
    table = _table("Node", "State", "Address", "Device", "Memory", "Reaches")
    alive = sum(node["state"] == "alive" for node in state["nodes"])
    for node in state["nodes"]:
        reached = sorted(link["node"] for link in node["links"])
        memory = (
            f"{show_bytes(d['memory_used'])} of {show_bytes(d['memory_budget'])}" for d in node["devices"]
        )
        name = _text(node["name"], f"bold {_colour(state, node['id'])}")
        table.add_row(
            Text.assemble(name, " (this)" if node["id"] == state["self"] else "", overflow="fold"),
            _state("draining" if node["state"] == "alive" and node.get("draining") else node["state"]),
            _text(next(iter(node["addresses"]), "")),
            Text("\n").join(_device(device) for device in node["devices"]),
            Text("\n").join(map(_text, memory if node["state"] == "alive" else "-")),
            _text("all" if 1 < len(reached) == alive - 1 else ", ".join(reached) or "-"),
        )
    return table


def _device(device: Json) -> Text:
    """A node of release 70dc826 names no backend."""
    backend = device.get("backend")
    return Text.assemble(_text(device["name"]), _text(f" {backend}" if backend else "", "dim"))


def _troubles(state: Json) -> Iterator[Text]:
    for node in state["nodes"]:
        for failure in node["failures"]:
            yield _text(f"{node['name']} can't load {failure['model']}: {failure['reason']}", "red")
        for warning in node["warnings"] if node["state"] == "alive" else ():
            yield _text(f"{node['name']}: {warning}", "yellow")
    for problem in state["problems"]:
        yield _text(f"{problem['text']} {problem['remedy']}", "yellow")


def _deployment(deployment: Json, state: Json, earlier: Json | None) -> Iterator[RenderableType]:
    if not deployment["stages"]:
        yield _text(deployment["reason"])
        return
    yield from map(_text, filter(None, _facts(deployment, state["adapters"])))
    yield _ring(deployment, state, earlier)
    for node in deployment["left_out"]:
        yield _text(f"{node['node']} is left out: {node['reason']}", "dim")


def _summary(deployment: Json) -> str:
    parts = [deployment["reason"]]
    if deployment["embeds"]:
        parts.append("embeddings")
    kv = " with KV in q8" if deployment.get("kv") == "q8" else ""
    parts += [f"context {deployment['context']}{kv}", f"{deployment['active_requests']} active"]
    if deployment["waiting_requests"]:
        parts.append(f"{deployment['waiting_requests']} waiting")
    if deployment["covered"]:
        parts.append("covered")
    return ", ".join(parts)


def _facts(deployment: Json, adapters: Sequence[Json]) -> Iterator[str]:
    """Yields a line for each fact about the deployment."""
    yield _summary(deployment)
    speeds = {kind: deployment[f"{kind}_tokens_per_second"] for kind in ("measured", "predicted")}
    known = [f"{_short(speed)} {kind}" for kind, speed in speeds.items() if speed]
    if known and not deployment["embeds"]:
        yield f"tokens a second: {', '.join(known)}"
    draft_tokens = deployment["guessed"]
    if draft_tokens:
        share = deployment["accepted"] / draft_tokens
        yield f"draft tokens from {deployment['draft']}: {share:.0%} of {draft_tokens} accepted"
    if deployment["offloaded"]:
        rate = deployment["hit_rate"]
        yield "experts on disk" + ("" if rate is None else f": {rate:.0%} found in the cache")
    names = [adapter["name"] for adapter in adapters if adapter["model"] == deployment["model"]]
    if names:
        yield f"adapters: {', '.join(names)}"


def _ring(deployment: Json, state: Json, earlier: Json | None) -> Table:
    stages = deployment["stages"]
    before = [
        d["stages"] for d in (earlier or {}).get("deployments", []) if d.get("plan") == deployment["plan"]
    ]
    trips = {(n["id"], link["node_id"]): link["round_trip_ms"] for n in state["nodes"] for link in n["links"]}
    loading = deployment["state"] == "loading"
    figures = ("Memory", "Loaded" if loading else "Busy", "Token", "Link")
    table = _table("   Stage", "Layers", *(Column(name, justify="right", no_wrap=True) for name in figures))
    for index, stage in enumerate(stages):
        colour = _colour(state, stage["node_id"])
        last = index == len(stages) - 1
        edge = "· " if len(stages) == 1 else "╭▶" if index == 0 else "╰─" if last else "│ "
        share = stage["loaded"] if loading else _busy(stage, before[0][index] if before else None)
        table.add_row(
            Text.assemble(
                f"{edge} ",
                _text(_members(stage), colour),
                " ",
                _text(stage["device"], "dim"),
                overflow="fold",
            ),
            _bar(stage, deployment["layers"], colour) + f" {stage['start']}-{stage['end'] - 1}",
            show_bytes(stage["memory"]),
            f"{share:.0%}",
            _ms(stage["token_ms"]),
            _ms(trips.get((stage["node_id"], stages[0 if last else index + 1]["node_id"]))),
        )
    return table


def _members(stage: Json) -> str:
    """A node of an older release lists none."""
    return " + ".join(member["node"] for member in stage.get("members", [stage]))


def _bar(stage: Json, layers: int, colour: str) -> Text:
    start, end = (BAR_WIDTH * stage[edge] // layers for edge in ("start", "end"))
    bar = Text.assemble(("·" * start, "dim"), ("█" * max(1, end - start), colour), ("·" * BAR_WIDTH, "dim"))
    return bar[:BAR_WIDTH]


def _busy(stage: Json, before: Json | None) -> float:
    busy, age = (stage[key] - (before[key] if before else 0) for key in ("busy_seconds", "age_seconds"))
    return min(1.0, max(0.0, float(busy / age))) if age > 0 else 0.0


def _event(event: Json) -> Text:
    when = time.strftime("%H:%M:%S", time.localtime(event["time"]))
    return Text.assemble((when, "dim"), (" ● ", STYLES.get(event["kind"], "dim")), _text(event["text"]))
