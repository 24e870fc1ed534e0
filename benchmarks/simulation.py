"""Simulated: `auto` against `memory` placement, on clusters of 8 to 64 mixed machines.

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
from topology.state import PAGE_TOKENS, Cost, Device, LoadOptions, Model, NodeId, NodeState, PeerLink, Speed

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=20, help="random ones for each row")
    clusters = parser.parse_args().clusters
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
