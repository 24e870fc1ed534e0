"""A GGUF with K types, and a mixture of experts, against llama.cpp; and a restart's first answer."""

import argparse
import time
from pathlib import Path
from statistics import median

from benchmarks import perplexity
from benchmarks.common import HOMES, MODEL, ring
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.speed import BOTH, DECODE, LABELS, ONE, PAIR, our_speed
from cluster.cli.client import Client
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.timing import fresh_prompt, time_answer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 3


def compare(peer: LlamaCpp, name: str, gguf: Path, nodes: tuple[tuple[int, ...], ...]) -> None:
    with ring(name, nodes, ["6G"] * len(nodes), "--draft", "off") as daemons:
        client, settings, ours, theirs = Client(daemons[0].url), ["-fa on", "-fa off"], [], []
        for _ in range(ROUNDS):
            ours.append(our_speed(client, DECODE))
            speed, best = max((peer.speed(gguf, nodes, DECODE, each), each) for each in settings)
            theirs.append(speed)
            settings = [best]
    label = f"{Path(name).name}, {LABELS[nodes]}"
    print(
        f"| {label} | {median(ours):.1f} | {median(theirs):.1f} | {median(ours) / median(theirs):.2f}x |",
        flush=True,
    )


def restart_seconds(*flags: str) -> float:
    """From the banner to the first token."""
    with Daemon(HOMES / "restart", *LOOPBACK, "--no-mdns", *flags) as node:
        client, start = Client(node.url), time.perf_counter()
        return time_answer(client, fresh_prompt(8), 1).first - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin, built for this CPU with RPC")
    parser.add_argument("ggufs", type=Path, help="a folder with Q4_K_M.gguf (SmolLM2) and granite-Q4_0.gguf")
    parser.add_argument("text", type=Path, help="plain UTF-8 text")
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args()
    peer, k_quants = LlamaCpp(arguments.binaries, arguments.ggufs), arguments.ggufs / "Q4_K_M.gguf"

    print("| Decode | Ringlet | llama.cpp | Ratio |\n| --- | --- | --- | --- |")
    compare(peer, str(k_quants), k_quants, PAIR)
    for nodes in (ONE, BOTH):
        compare(peer, f"{GRANITE}:q4", arguments.ggufs / "granite-Q4_0.gguf", nodes)

    own, _ = perplexity.ours(str(k_quants), arguments.text.read_text(encoding="utf-8"), arguments.chunks)
    other = perplexity.theirs(peer, k_quants, arguments.text, arguments.chunks)
    print(f"\nPerplexity on Q4_K_M: {own:.3f} against {other:.3f} ({own / other - 1:+.1%})")

    restart_seconds("--model", f"{MODEL}:q4")  # fills the cache
    print(f"A restart answers {median(restart_seconds() for _ in range(ROUNDS)):.2f} s after its banner")


if __name__ == "__main__":
    main()
