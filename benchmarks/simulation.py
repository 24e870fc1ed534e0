"""Simulated: `auto` against `memory` placement, on clusters of 8 to 64 mixed machines, and groups of 2 to 8.

The planner and the cost model are Ringlet's own, and benchmarks/placement.py checks that model on real CPU
nodes. The machines and links are assumptions, and no model is run. Only the planning time is measured.
"""

import argparse
import random
import time
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.common import processor
from topology.cost import predict, prefill_cost, ring_of
from topology.placement import offers
from topology.reconcile import target
from topology.state import (
    PAGE_TOKENS,
    Cost,
    Device,
    Division,
    LinkSpeed,
    LoadOptions,
    Model,
    NodeId,
    NodeState,
    PeerLink,
    Portion,
    Speed,
)

GIB = 1 << 30
GB = 1e9
CONTEXT = 8192
Q4_BYTES = {"core": 18 / 32, "torch": 20 / 32}  # for a weight


@dataclass(frozen=True)
class AssumedMachine:
    name: str
    share: float  # of a cluster's machines
    device: str
    gibibytes: float  # of budget
    reads: float  # GB/s of weights for one token
    prompts: float  # the same for each token of a prompt
    layer_ms: float
    wifi: float  # the chance that it has no cable


MACHINES = (
    AssumedMachine("single-board computer", 0.15, "cpu", 6, 6, 20, 0.6, 0.5),
    AssumedMachine("laptop", 0.30, "cpu", 12, 30, 400, 0.15, 0.8),
    AssumedMachine("desktop", 0.25, "cpu", 24, 55, 1200, 0.1, 0),
    AssumedMachine("unified-memory workstation", 0.15, "mps", 48, 250, 3000, 0.6, 0.2),
    AssumedMachine("desktop with a GPU", 0.15, "cuda:0", 21, 600, 20000, 0.4, 0),
)
CABLE_MS = 0.25  # what each end adds to a round trip
WIFI_MS = 2.5
SITES_MS = 30  # what the way between two sites adds
# Layers, width, MLP width, KV width and vocabulary, in the proportions of Llama 3.
SHAPES = {"70B": (80, 8192, 28672, 1024, 128256), "405B": (126, 16384, 53248, 1024, 128256)}
ROWS = (
    ("70B", 8, 1),
    ("70B", 16, 1),
    ("70B", 16, 2),
    ("70B", 64, 1),
    ("405B", 16, 1),
    ("405B", 32, 1),
    ("405B", 32, 2),
    ("405B", 64, 1),
    ("405B", 64, 2),
)
GROUP_MACHINE = AssumedMachine("desktop", 1, "cpu", 48, 55, 1200, 0.1, 0)
GROUP_SIZES = (2, 3, 4, 6, 8)
LINKS = {
    "Wi-Fi": LinkSpeed(delay=0.0025, bandwidth=30e6),
    "1 Gbit/s": LinkSpeed(delay=0.00015, bandwidth=117e6),
    "10 Gbit/s": LinkSpeed(delay=0.00005, bandwidth=1.1e9),
}
HEAD_DIM = 128


def division(name: str) -> Division:
    _, width, mlp, kv, vocabulary = SHAPES[name]
    by_units = ((kv // HEAD_DIM, width + 2 * kv), (width // 32, width + mlp), (mlp // 32, 2 * mlp))
    total = sum(size for _, size in by_units)
    portions = (
        Portion(units, size / total, size / total, units == kv // HEAD_DIM) for units, size in by_units
    )
    return Division("", tuple(portions), exchanges=4, values=3 * width + mlp, vocabulary=vocabulary)


def model(name: str) -> Model:
    layers, width, mlp, kv, vocabulary = SHAPES[name]
    costs = []
    for backend, size in Q4_BYTES.items():
        layer = int(size * width * (2 * width + 2 * kv + 3 * mlp))
        output = int(size * width * vocabulary)
        costs.append(
            Cost(
                precision="q4",
                backend=backend,
                layer=layer,
                head=2 * output,
                page=PAGE_TOKENS * kv * 4,
                working=GIB // 2,
                layer_read=layer,
                head_read=output,
            )
        )
    return Model(
        name=name,
        folder="",
        revision="",
        files=(),
        engine="native",
        layers=layers,
        max_context=CONTEXT,
        own_precision="bf16",
        costs=tuple(costs),
        precision="q4",
        context=CONTEXT,
        division=division(name),
    )


def cluster(rng: random.Random, size: int, sites: int) -> list[NodeState]:
    machines = rng.choices(MACHINES, [machine.share for machine in MACHINES], k=size)
    access = [(WIFI_MS if rng.random() < m.wifi else CABLE_MS) * rng.uniform(0.8, 1.2) for m in machines]
    site = rng.choices(range(sites), k=size)
    ids = [NodeId(f"n{index:02}") for index in range(size)]
    nodes = []
    for i, machine in enumerate(machines):
        scale = GB * rng.uniform(0.8, 1.2)
        speed = Speed(*[machine.reads * scale] * 3, machine.prompts * scale, machine.layer_ms / 1000)
        device = Device(
            machine.device,
            int(machine.gibibytes * GIB),
            backend="core" if machine.device == "cpu" else "torch",
            speed=speed,
        )
        peers = [
            PeerLink(ids[j], (), (access[i] + access[j] + SITES_MS * (site[i] != site[j])) / 1000)
            for j in range(size)
            if j != i
        ]
        nodes.append(NodeState(ids[i], "1", devices=(device,), peers=tuple(peers)))
    return nodes


def equals(size: int) -> list[NodeState]:
    """The most work for the planner: small equal machines, of which the ring can use every one."""
    nodes = cluster(random.Random(0), size, 1)
    speed = Speed(*[30 * GB] * 3, 400 * GB, 0.00015)
    return [replace(node, devices=(Device("cpu", 8 * GIB, speed=speed),)) for node in nodes]


def planning_ms(nodes: list[NodeState], wanted: Model) -> float:
    """The longer of a first plan and one that follows it."""
    times = []
    plan = None
    for _ in range(2):
        start = time.thread_time()
        plan = target(nodes, wanted, plan)
        times.append(1000 * (time.thread_time() - start))
    return max(times)


def row(name: str, size: int, sites: int, clusters: int) -> str:
    wanted = model(name)
    figures = []
    for seed in range(clusters):
        nodes = cluster(random.Random(seed), size, sites)
        plain, auto = (
            target(nodes, replace(wanted, ask=LoadOptions(placement=kind)), None)
            for kind in ("memory", "auto")
        )
        if plain and auto and not auto.reduced:
            slow, fast = (1 / predict(nodes, plan) for plan in (plain, auto))
            before, after = (prefill_cost(ring_of(offers(nodes), plan), wanted) for plan in (plain, auto))
            figures.append(
                (slow, fast, fast / slow, before / after, len(auto.nodes), planning_ms(nodes, wanted))
            )
    if not figures:
        return f"| {name} | {size} | {sites} | 0 |{' |' * 6}"
    slow, fast, gain, prompts, used, planning = zip(*figures, strict=True)
    return (
        f"| {name} | {size} | {sites} | {len(figures)} | {median(slow):.2f} | {median(fast):.2f} "
        f"| {median(gain):.1f}x ({min(gain):.1f}-{max(gain):.1f}) "
        f"| {median(prompts):.1f}x ({min(prompts):.1f}-{max(prompts):.1f}) "
        f"| {median(used):.0f} | {max(planning):.0f} ms |"
    )


def group_row(link: str, size: int) -> str:
    machine = GROUP_MACHINE
    speed = Speed(*[machine.reads * GB] * 3, machine.prompts * GB, machine.layer_ms / 1000)
    devices = (Device("cpu", int(machine.gibibytes * GIB), speed=speed),)
    ids = [NodeId(f"n{index}") for index in range(size)]
    nodes = []
    for own in ids:
        peers = tuple(
            PeerLink(other, (), 2 * LINKS[link].delay, LINKS[link]) for other in ids if other != own
        )
        nodes.append(NodeState(own, "1", devices=devices, peers=peers, group_port=1))
    wanted = model("70B")
    alone = predict(nodes, target(nodes[:1], wanted, None))
    cells = [link, str(size)]
    for split in ("layers", "tensors", ""):
        plan = target(nodes, replace(wanted, ask=LoadOptions(split=split)), None)
        seconds = predict(nodes, plan)
        cells.append(f"{1 / seconds:.2f} ({alone / seconds:.2f}x)")
    cells.append(f"a group of {len(plan.nodes)}" if plan.has_groups else plan.reason)
    return f"| {' | '.join(cells)} |"


def print_groups() -> None:
    print("SIMULATED: one stream's tokens a second of a 70B at q4, and its ratio to one machine\n")
    print("| Link | Machines | `layers` | `tensors` | `auto` | `auto` takes |\n" + "| --- " * 6 + "|")
    for link in LINKS:
        for size in GROUP_SIZES:
            print(group_row(link, size))
    print(
        f"\nEach machine is assumed to have {GROUP_MACHINE.gibibytes} GiB, and to read {GROUP_MACHINE.reads} GB/s."
    )
    for name, link in LINKS.items():
        delay = f"{1000 * link.delay:g} ms one way"
        print(f"{name} is assumed to take {delay}, and to carry {link.bandwidth / 1e6:g} MB/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=20, help="random ones for each row")
    parser.add_argument("--groups", action="store_true", help="only the table of groups")
    options = parser.parse_args()
    print_groups()
    if options.groups:
        return
    clusters = options.clusters
    print()
    print(f"SIMULATED: one stream's tokens a second at q4, median (range) over {clusters} random clusters\n")
    print("| Model | Machines | Sites | Clusters that hold it | `memory` | `auto` ", end="")
    print("| Gain for a stream | Gain for prompts | Machines used | Planning, worst |")
    print("| --- " * 10 + "|")
    for each in ROWS:
        print(row(*each, clusters), flush=True)
    worst = median(planning_ms(equals(64), model("405B")) for _ in range(5))
    print(f"\nPlanning 126 layers on 64 equal machines takes {worst:.0f} ms, measured on {processor()}.\n")
    print("| Assumed machine | Share | GiB | Reads, GB/s | In prompts | On Wi-Fi |\n" + "| --- " * 6 + "|")
    for m in MACHINES:
        print(f"| {m.name} | {m.share:.0%} | {m.gibibytes} | {m.reads} | {m.prompts} | {m.wifi:.0%} |")
    print(
        f"\nEach end adds {CABLE_MS} ms to a round trip on a cable, or {WIFI_MS} on Wi-Fi. "
        f"Sites are {SITES_MS} ms apart."
    )


if __name__ == "__main__":
    main()
