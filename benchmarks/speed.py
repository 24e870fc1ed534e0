"""Ringlet against llama.cpp and ik_llama.cpp, on the same cores. docs/performance.md has the method."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.chart import draw
from benchmarks.common import CORES, pinned, print_heading, processor, spread, table_row
from benchmarks.llama_cpp import Work
from benchmarks.peers import Entrant, Ik, Mainline, Peer, Rpc
from benchmarks.splits import DEFAULTS, ONE, TWO_THREADS, SetUp, common_options, deployment, started
from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, throughput, time_answer

SET_UPS = {1: (ONE,), 2: (TWO_THREADS, DEFAULTS)}  # by the number of cores
DECODE = Work(tokens=32)
WORKS = {DECODE: "Decode", Work(prompt=512): "512-token prompt", Work(streams=8, tokens=32): "8 streams"}


@dataclass
class Row:
    work: Work
    cores: Sequence[int]
    entrants: list[Entrant]
    ours: dict[SetUp, list[float]] = field(default_factory=dict)
    bandwidths: list[float] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{WORKS[self.work]}, {len(self.cores)} core{'s' if self.cores[1:] else ''}"

    @property
    def one_node(self) -> float:
        return median(self.ours[SET_UPS[len(self.cores)][0]])

    def speeds(self) -> dict[str, float]:
        """Gives each program's median."""
        two_nodes = {"Ringlet, two nodes": median(self.ours[DEFAULTS])} if DEFAULTS in self.ours else {}
        theirs = {each.peer.name: median(each.speeds) for each in self.entrants if each.speeds}
        return {"Ringlet": self.one_node, **two_nodes, **theirs}


def our_speed(client: Client, work: Work) -> float:
    if work.streams > 1:
        return throughput(client, [fresh_prompt(work.depth) for _ in range(work.streams)], work.tokens)
    timing = time_answer(client, fresh_prompt(work.prompt or work.depth), 1 if work.prompt else work.tokens)
    assert timing.cached_tokens == 0
    return timing.prompt_speed if work.prompt else timing.decode_speed


def new_row(work: Work, cores: Sequence[int], peers: Sequence[Peer]) -> Row:
    able = [peer for peer in peers if cores[1:] or not isinstance(peer, Rpc)]
    return Row(work, cores, [Entrant(peer, cores, peer.settings(work)) for peer in able])


def measure(rows: list[Row], options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        probe = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "bandwidth"
        source = Path(__file__).with_name("bandwidth.c")
        subprocess.run(["cc", "-O3", "-march=native", "-pthread", source, "-o", probe], check=True)
        nodes = {}
        for set_up in (ONE, TWO_THREADS, DEFAULTS):
            nodes[set_up] = stack.enter_context(started(set_up, options, ("--kernels", options.kernels)))[0]
            our_speed(Client(nodes[set_up].url), Work(tokens=4))
        for row in rows * options.rounds:
            print(row.label, file=sys.stderr)
            for set_up in SET_UPS[len(row.cores)]:
                row.ours.setdefault(set_up, []).append(our_speed(Client(nodes[set_up].url), row.work))
                print(f"  Ringlet, {set_up.name}: {row.ours[set_up][-1]:.1f}", file=sys.stderr)
            if row.work is DECODE:
                command = [*pinned(row.cores), probe, str(len(row.cores))]
                row.bandwidths.append(float(subprocess.check_output(command)))
            for entrant in row.entrants:
                entrant.take_turn(options.gguf, row.work)
        print(f"The two nodes' plan: {deployment(nodes[DEFAULTS])['reason']}")


def report(rows: list[Row], peers: Sequence[Peer], weight_bytes: int) -> None:
    print(f"{processor()}; tokens a second, median (range)")
    print_heading("Work", "Ringlet, one node", "Two nodes", *(peer.name for peer in peers))
    for row in rows:
        ours = [*map(spread, row.ours.values()), ""][:2]
        print(table_row(row.label, *ours, *[*row.entrants, ""][: len(peers)]))
    print_heading("Work", "Weights read, GB/s", "Memory's limit, GB/s", "Share")
    for row in (row for row in rows if row.bandwidths):
        used = row.one_node * weight_bytes / 1e9
        print(
            table_row(
                row.label, f"{used:.1f}", spread(row.bandwidths), f"{used / median(row.bandwidths):.0%}"
            )
        )


def main() -> None:
    parser = common_options(__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin, built for this CPU with RPC")
    parser.add_argument("gguf", type=Path, help="the model as Q4_0")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's build/bin")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", default="auto", help="Ringlet's instruction set")
    parser.add_argument("--chart", type=Path, help="where to write the medians as SVG")
    options = parser.parse_args()
    folder = options.gguf.parent
    ik = [Ik(options.ik, folder)] if options.ik else []
    peers: list[Peer] = [Mainline(options.binaries, folder), *ik, Rpc(options.binaries, folder)]
    rows = [new_row(work, CORES[:count], peers) for work in WORKS for count in SET_UPS]
    measure(rows, options)
    name, _, precision = options.model.rpartition("/")[2].partition(":")
    parts = (options.homes / "a").glob(f"cache/*/*{name}/*/{precision}/*")
    report(rows, peers, sum(part.stat().st_size for part in parts if "-share" not in part.name))
    if options.chart:
        options.chart.write_text(draw({row.label: row.speeds() for row in rows}))


if __name__ == "__main__":
    main()
