"""Ringlet against llama.cpp, on the same cores. docs/performance.md has the method."""

import argparse
import contextlib
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.chart import draw
from benchmarks.common import CORES, HOMES, MODEL, pinned, processor, ring
from benchmarks.llama_cpp import LlamaCpp, Work
from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, throughput, time_answer

ONE = ((CORES[0],),)
BOTH = (tuple(CORES[:2]),)
PAIR = tuple((core,) for core in CORES[:2])
LABELS = {ONE: "1 node, 1 core", BOTH: "1 node, 2 cores", PAIR: "2 nodes, a core each"}
DECODE, DEEP, PROMPT = Work(), Work(depth=2048, tokens=32), Work(prompt=512)
STREAMS, CROWD = Work(streams=8), Work(streams=32, tokens=32)
WORKS = {
    DECODE: "decode",
    DEEP: "decode at 2,048",
    PROMPT: "512-token prompt",
    STREAMS: "8 streams",
    CROWD: "32 streams",
}
ATTENTION = ("-fa on", "-fa off")
PROMPT_SETTINGS = (*ATTENTION, "-fa off -ub 64")


@dataclass
class Row:
    nodes: tuple[tuple[int, ...], ...]
    precision: str
    work: Work
    settings: tuple[str, ...] = ATTENTION  # llama.cpp's to try; the first round keeps the best
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    bandwidths: list[float] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{LABELS[self.nodes]}, {self.precision}: {WORKS[self.work]}"


def our_speed(client: Client, work: Work) -> float:
    if work.streams > 1:
        return throughput(client, [fresh_prompt(work.depth) for _ in range(work.streams)], work.tokens)
    timing = time_answer(client, fresh_prompt(work.prompt or work.depth), 1 if work.prompt else work.tokens)
    assert timing.cached_tokens == 0
    return timing.prompt_speed if work.prompt else timing.decode_speed


def recomputed_tokens(client: Client) -> tuple[int, int]:
    """A chat's first turn, in tokens, and how many of them its second turn computes again."""

    def turn(messages: list[dict[str, str]]) -> tuple[str, dict]:
        *chunks, last = client.stream(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 60}
        )
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), last["usage"]

    messages = [{"role": "user", "content": "Describe this list: " + ", ".join(map(str, range(100, 295)))}]
    answer, first = turn(messages)
    _, second = turn(
        [*messages, {"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]
    )
    return first["total_tokens"], first["total_tokens"] - second["prompt_tokens_details"]["cached_tokens"]


def weight_bytes(precision: str) -> int:
    return sum(
        path.stat().st_size for path in (HOMES / "a").glob(f"cache/*/*{MODEL.split('/')[1]}/*/{precision}/*")
    )


def measure(rows: list[Row], peer: LlamaCpp, rounds: int, flags: list[str]) -> tuple[int, int]:
    with contextlib.ExitStack() as stack:
        probe = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "bandwidth"
        source = Path(__file__).with_name("bandwidth.c")
        subprocess.run(["cc", "-O3", "-march=native", "-pthread", source, "-o", probe], check=True)
        clients = {}
        for nodes, precision in dict.fromkeys((row.nodes, row.precision) for row in rows):
            daemons = stack.enter_context(ring(f"{MODEL}:{precision}", nodes, ["6G"] * len(nodes), *flags))
            clients[nodes, precision] = Client(daemons[0].url)
            our_speed(clients[nodes, precision], Work(tokens=4))
        for number in range(rounds):
            for row in rows:
                row.ours.append(our_speed(clients[row.nodes, row.precision], row.work))
                if row.work is DECODE and len(row.nodes) == 1:
                    cores = row.nodes[0]
                    row.bandwidths.append(
                        float(subprocess.check_output([*pinned(cores), probe, str(len(cores))]))
                    )
                if row.settings:
                    speed, best = max(
                        (peer.speed(peer.model(row.precision), row.nodes, row.work, s), s)
                        for s in row.settings
                    )
                    row.theirs.append(speed)
                    row.settings = (best,)
                print(f"round {number + 1}: {row.label}: {row.ours[-1]:.1f} {row.theirs[-1:]}", flush=True)
        return recomputed_tokens(clients[PAIR, "q4"])


def report(rows: list[Row], turn: tuple[int, int]) -> None:
    def spread(values: list[float]) -> str:
        return f"{median(values):.1f} ({min(values):.1f}-{max(values):.1f})"

    print(f"\n{processor()}; tokens a second, median (range)\n")
    print("| Set-up | Ringlet | llama.cpp | Ratio | llama.cpp's settings |\n| --- | --- | --- | --- | --- |")
    for row in (row for row in rows if row.theirs):
        ratio = median(row.ours) / median(row.theirs)
        print(
            f"| {row.label} | {spread(row.ours)} | {spread(row.theirs)} | {ratio:.2f}x | `{row.settings[0]}` |"
        )
    print("\n| Work | 1 node, 1 core | 2 nodes, a core each | Ratio |\n| --- | --- | --- | --- |")
    for work in (DECODE, PROMPT, STREAMS, CROWD):
        one, two = (
            next(r.ours for r in rows if (r.nodes, r.precision, r.work) == (n, "q4", work))
            for n in (ONE, PAIR)
        )
        print(f"| {WORKS[work]} | {median(one):.1f} | {median(two):.1f} | {median(two) / median(one):.2f}x |")
    print("\n| Set-up | Weights read, GB/s | Memory's limit, GB/s | Share |\n| --- | --- | --- | --- |")
    for row in (row for row in rows if row.bandwidths):
        used, limit = median(row.ours) * weight_bytes(row.precision) / 1e9, median(row.bandwidths)
        print(f"| {row.label} | {used:.1f} | {limit:.1f} | {used / limit:.0%} |")
    print(f"\nAfter a turn of {turn[0]} tokens, the next computes {turn[1]} of them again.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin, built for this CPU with RPC")
    parser.add_argument("ggufs", type=Path, help="a folder with the model as Q4_0.gguf and Q8_0.gguf")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", default="auto", help="Ringlet's instruction set")
    parser.add_argument("--chart", type=Path, help="where to write the ratios as SVG")
    arguments = parser.parse_args()
    # A two-node row follows its one-node row, so that their ratio sees the same machine.
    rows = [
        Row(ONE, "q8", DECODE),
        Row(BOTH, "q4", DECODE),
        Row(ONE, "q4", DEEP),
        Row(ONE, "q4", DECODE),
        Row(PAIR, "q4", DECODE),
        Row(ONE, "q4", PROMPT, PROMPT_SETTINGS),
        Row(PAIR, "q4", PROMPT, PROMPT_SETTINGS),
        Row(ONE, "q4", STREAMS, ()),
        Row(PAIR, "q4", STREAMS),
        Row(ONE, "q4", CROWD, ()),
        Row(PAIR, "q4", CROWD, ()),
    ]
    peer = LlamaCpp(arguments.binaries, arguments.ggufs)
    report(rows, measure(rows, peer, arguments.rounds, ["--draft", "off", "--kernels", arguments.kernels]))
    if arguments.chart:
        arguments.chart.write_text(
            draw([(r.label, median(r.ours), median(r.theirs)) for r in rows if r.theirs])
        )


if __name__ == "__main__":
    main()
