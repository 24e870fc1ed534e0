"""Times the weight formats.

`kernels` times a matmul in every format, in about a minute. `models` times a GGUF with K types and a mixture
of experts against llama.cpp, and a restart's first answer.
"""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import CORES, HOMES, MODEL, print_heading, ratio, ring, spread, table_row
from benchmarks.peers import Entrant, Mainline
from benchmarks.speed import DECODE, our_speed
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


def compare(peer: Mainline, name: str, gguf: Path, cores: Sequence[int]) -> None:
    entrant = Entrant(peer, cores, peer.settings(DECODE))
    ours = []
    with ring(name, [cores], ["6G"], "--draft", "off") as (node,):
        our_speed(Client(node.url), DECODE)  # it touches the experts, as a peer's loading does
        for _ in range(ROUNDS):
            ours.append(our_speed(Client(node.url), DECODE))
            entrant.take_turn(gguf, DECODE)
    print(
        table_row(Path(name).name, len(cores), spread(ours), entrant, ratio(ours, entrant.speeds)), flush=True
    )


def restart_seconds(*flags: str) -> float:
    """From the banner to the first token."""
    with Daemon(HOMES / "restart", *LOOPBACK, "--no-mdns", *flags) as node:
        client, start = Client(node.url), time.perf_counter()
        return time_answer(client, fresh_prompt(8), 1).first - start


def time_models(arguments: argparse.Namespace) -> None:
    peer = Mainline(arguments.binaries, arguments.gguf.parent)
    print_heading("Decode", "Cores", "Ringlet", "llama.cpp", "Ratio")
    for count in (1, 2):
        compare(peer, f"{GRANITE}:q4", arguments.gguf, CORES[:count])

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
    models.add_argument("binaries", type=Path, help="llama.cpp's build/bin, built for this CPU")
    models.add_argument("gguf", type=Path, help="granite-3.1-1b-a400m-instruct as Q4_0")
    models.set_defaults(run=time_models)

    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
