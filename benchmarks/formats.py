"""Times the weight formats.

`kernels` times a matmul in every format, in about a minute. `models` times a GGUF with K types and a mixture
of experts against llama.cpp, and a restart's first answer.
"""

import argparse
import math
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import perplexity
from benchmarks.common import HOMES, MODEL, ring
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.speed import BOTH, DECODE, LABELS, ONE, PAIR, our_speed
from cluster.cli.client import Client
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.timing import fresh_prompt, time_answer
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.formats.ggml import GGML_FORMATS
from engines.formats.matrix import PANEL, Matrix
from tests.support.ggml_rows import ggml_matrix, random_ggml

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 3
INPUTS = 2048
PROMPT_ROWS = 64
PROMPT_OUTPUTS = 2048


def large_matrix(name: str, megabytes: int) -> Matrix:
    """A matrix of that size, which repeats a few panels of random weights."""
    few = ggml_matrix(name, random_ggml(name, 4 * PANEL, INPUTS))
    copies = math.ceil((megabytes << 20) / few.blocks.nbytes)
    return Matrix(few.precision, copies * few.outputs, INPUTS, few.blocks.repeat(copies, 1, 1))


def product_seconds(ops: CoreOps, matrix: Matrix, rows: int) -> float:
    linear = ops.linear(matrix)
    x = np.random.default_rng(0).standard_normal((rows, INPUTS), np.float32)
    out = linear(x)
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        linear(x, out=out)
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def time_kernels(arguments: argparse.Namespace) -> None:
    """Decoding streams a matrix that no cache holds. A prompt multiplies a smaller one by many rows."""
    print(
        "| Type | Kernels | Bits a weight | Decode, GB/s | Decode, G weights/s | Prompt, G multiply-adds/s |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for name in arguments.types:
        large = large_matrix(name, arguments.megabytes)
        panels = min(len(large.blocks), PROMPT_OUTPUTS // PANEL)
        small = Matrix(large.precision, panels * PANEL, INPUTS, large.blocks[:panels])
        weights = large.outputs * INPUTS
        for kernels in arguments.kernels:
            ops = CoreOps(kernels, arguments.threads)
            decode = 1e9 * product_seconds(ops, large, 1)
            prompt = 1e9 * product_seconds(ops, small, PROMPT_ROWS)
            print(
                f"| {name} | {kernels} | {8 * large.blocks.nbytes / weights:.2f} "
                f"| {large.blocks.nbytes / decode:.1f} | {weights / decode:.1f} "
                f"| {PROMPT_ROWS * small.outputs * INPUTS / prompt:.1f} |",
                flush=True,
            )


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


def time_models(arguments: argparse.Namespace) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    kernels = commands.add_parser("kernels")
    kernels.add_argument("--types", nargs="+", choices=GGML_FORMATS, default=list(GGML_FORMATS))
    kernels.add_argument("--kernels", nargs="+", choices=instruction_sets(), default=instruction_sets()[:1])
    kernels.add_argument("--threads", type=int, default=1)
    kernels.add_argument("--megabytes", type=int, default=128, help="of a matrix: more than the CPU's caches")
    kernels.set_defaults(run=time_kernels)

    models = commands.add_parser("models")
    models.add_argument("binaries", type=Path, help="llama.cpp's build/bin, built for this CPU with RPC")
    models.add_argument("ggufs", type=Path, help="a folder with Q4_K_M.gguf (SmolLM2) and granite-Q4_0.gguf")
    models.add_argument("text", type=Path, help="plain UTF-8 text")
    models.add_argument("--chunks", type=int, default=8)
    models.set_defaults(run=time_models)

    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
