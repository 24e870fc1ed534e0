"""Ringlet against llama.cpp and ik_llama.cpp on one core, with today's families and GGUF types.

docs/performance.md has the method.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import perplexity, random_ggufs
from benchmarks.common import CORES, print_heading, processor, ring, spread, table_row
from benchmarks.llama_cpp import LlamaCpp, Work
from benchmarks.peers import Entrant, Ik, Mainline, Peer
from benchmarks.speed import our_speed
from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, time_answer

CORE = CORES[-1:]
DECODE = Work(tokens=32)
PROMPT = Work(prompt=512)
WARM_UP = Work(tokens=2)  # `llama-bench` too runs a token before it starts the clock
DEEP = Work(depth=8192, tokens=32)
WORKS = {"decode": DECODE, "prompt": PROMPT, "deep": DEEP}
LABELS = {DECODE: "decode", PROMPT: "512-token prompt", DEEP: "decode at 8,192"}


@dataclass(frozen=True)
class Family:
    shapes: Callable[[int], random_ggufs.Shapes]
    all_layers: int
    layers: int
    deep_layers: int  # one run of its layer pattern, since a peer takes minutes to fill a context


FAMILIES = {
    "qwen3.5-0.8b": Family(random_ggufs.qwen3_5, all_layers=24, layers=24, deep_layers=4),
    "gemma4-e2b": Family(random_ggufs.gemma4, all_layers=35, layers=10, deep_layers=5),
    "gpt-oss-20b": Family(random_ggufs.gpt_oss, all_layers=24, layers=4, deep_layers=2),
}
TYPES = ("Q4_K_M", "Q3_K_M", "IQ4_XS")


def short_row(client: Client, gguf: Path, work: Work, entrants: list[Entrant], rounds: int) -> list[float]:
    """Returns Ringlet's speeds. Each program has one turn in a round."""
    ours = []
    for _ in range(rounds):
        our_speed(client, WARM_UP)
        ours.append(our_speed(client, work))
        print(f"  Ringlet: {ours[-1]:.1f}", file=sys.stderr)
        for entrant in entrants:
            entrant.take_turn(gguf, work)
    return ours


def deep_row(client: Client, gguf: Path, entrants: list[Entrant], samples: int) -> list[float]:
    """Returns Ringlet's speeds. It keeps its context in the prefix cache, and runs between the peers' runs."""
    prompt = fresh_prompt(DEEP.depth)
    ours = []

    def sample() -> None:
        ours.append(time_answer(client, prompt, DEEP.tokens).decode_speed)
        print(f"  Ringlet: {ours[-1]:.1f}", file=sys.stderr)

    sample()
    for entrant in entrants:
        entrant.take_turn(gguf, DEEP, samples, after_each=sample)
    return ours


def read_through(path: Path) -> None:
    """Brings a file into the page cache, since a peer may first touch some of its weights while it is timed."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def speed_rows(
    gguf: Path, works: Sequence[Work], peers: Sequence[Peer], rounds: int, backend: str
) -> Iterator[str]:
    context = str(max(work.depth for work in works) + 1024)
    flags = ("--draft", "off", "--context", context, "--backend", backend, "--device", "cpu")
    with ring(str(gguf), [CORE], ["16G"], *flags) as (node,):
        client = Client(node.url)
        our_speed(client, Work(depth=64, tokens=4))  # it touches the weights, as a peer's loading does
        read_through(gguf)
        for work in works:
            label = f"{gguf.stem}: {LABELS[work]}"
            print(label, file=sys.stderr)
            entrants = [Entrant(peer, CORE, peer.settings(work)) for peer in peers]
            if work is DEEP:
                ours = deep_row(client, gguf, entrants, rounds)
            else:
                ours = short_row(client, gguf, work, entrants, rounds)
            theirs = [median(entrant.speeds) for entrant in entrants if entrant.settings]
            ratio = f"{median(ours) / max(theirs):.2f}x" if theirs else ""
            yield table_row(label, spread(ours), *entrants, ratio)


def files(arguments: argparse.Namespace) -> dict[Path, list[Work]]:
    """Says what to time on each file, and writes the random ones that are missing."""
    if arguments.ggufs.is_file():
        return {arguments.ggufs: [work for key, work in WORKS.items() if key in arguments.rows]}
    works: dict[Path, list[Work]] = {}
    for name in arguments.models:
        for work in (work for key, work in WORKS.items() if key in arguments.rows):
            if name in FAMILIES:
                family = FAMILIES[name]
                few = family.deep_layers if work is DEEP else family.layers
                layers = family.all_layers if arguments.all_layers else few
                path = arguments.ggufs / f"{name}-{layers}-layers.gguf"
                if not path.exists():
                    random_ggufs.write(family.shapes(layers), path)
                works.setdefault(path, []).append(work)
            elif work is DECODE:
                works[arguments.ggufs / f"{name}.gguf"] = [DECODE]
    return works


def perplexity_row(peer: LlamaCpp, gguf: Path, text: Path, chunks: int) -> str:
    ours, _ = perplexity.ours(str(gguf), text.read_text(encoding="utf-8"), chunks)
    theirs = perplexity.theirs(peer, gguf, text, chunks)
    return table_row(gguf.stem, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}")


def parse_arguments() -> argparse.Namespace:
    models = [*FAMILIES, *TYPES]
    rows = [*WORKS, "perplexity"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin, built for this CPU")
    parser.add_argument(
        "ggufs", type=Path, help="a folder with SmolLM2-1.7B as Q4_K_M.gguf and so on, or one GGUF to time"
    )
    parser.add_argument("--backend", default="auto", help="Ringlet's, on the CPU")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's build/bin")
    parser.add_argument("--text", type=Path, help="plain UTF-8 text, for perplexity")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chunks", type=int, default=4, help="of 512 tokens, for perplexity")
    parser.add_argument("--all-layers", action="store_true", help="as many as the real models have")
    arguments = parser.parse_args()
    arguments.ggufs = arguments.ggufs.resolve()
    if arguments.ggufs.is_file():
        arguments.models = []
    arguments.types = [name for name in arguments.models if name in TYPES]
    for name in arguments.types:
        if not (arguments.ggufs / f"{name}.gguf").exists():
            parser.error(f"{arguments.ggufs} has no {name}.gguf; make it, or leave it out of --models")
    if arguments.types and "perplexity" in arguments.rows and not arguments.text:
        parser.error("perplexity needs --text; give it, or leave perplexity out of --rows")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    mainline = Mainline(arguments.binaries, arguments.ggufs)
    peers: list[Peer] = [mainline]
    if arguments.ik:
        peers.append(Ik(arguments.ik, arguments.ggufs))
    works = files(arguments)
    if works:
        print(f"{processor()}; tokens a second on one core, median (range)")
        print_heading(
            "Work",
            f"Ringlet, `--backend {arguments.backend}`",
            *(peer.name for peer in peers),
            "Against the faster",
        )
    for gguf, its_works in works.items():
        for row in speed_rows(gguf, its_works, peers, arguments.rounds, arguments.backend):
            print(row, flush=True)
    if arguments.types and "perplexity" in arguments.rows:
        print_heading("Perplexity", "Ringlet", "llama.cpp", "Difference")
        for name in arguments.types:
            gguf = arguments.ggufs / f"{name}.gguf"
            print(perplexity_row(mainline, gguf, arguments.text, arguments.chunks), flush=True)


if __name__ == "__main__":
    main()
