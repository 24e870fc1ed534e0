"""Two nodes with a core each against one node, under each split, and what the planner predicted.

The set-ups of a row take turns at the same prompts, and must give the same text. Each ratio is the median over
those pairs. Speculation and lasting KV are off. The rows with a delay need root, and the weights on disk already.
"""

import argparse
import contextlib
import secrets
import shutil
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.common import CORES, HOMES, MODEL, pinned, processor
from benchmarks.delay import Network, slow_network
from cluster.cli.client import Client, Json
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.timing import fresh_prompt

ROWS = ("layers", "tensors", "portable", "prompt", "defaults", "5ms", "40ms")
ROUND_TRIPS = {"5ms": 0.005, "40ms": 0.040}
SHORT_PROMPT = 8
LONG_PROMPT = 512
LOAD_SECONDS = 3600
PORTABLE = ("--kernels", "portable")


@dataclass(frozen=True)
class SetUp:
    name: str
    nodes: int = 1
    threads: int = 1
    flags: tuple[str, ...] = ()


ONE = SetUp("one node")
TWO_THREADS = SetUp("one node with two threads", threads=2)
LAYERS = SetUp("`--split layers`", nodes=2, flags=("--split", "layers"))
TENSORS = SetUp("`--split tensors`", nodes=2, flags=("--split", "tensors"))
DEFAULTS = SetUp("defaults", nodes=2)
# The set-up that a row is about, and those that it is compared with.
COMPARED = {
    "layers": (LAYERS, ONE),
    "tensors": (TENSORS, ONE, TWO_THREADS),
    "portable": (TENSORS, ONE),
    **dict.fromkeys(("defaults", *ROUND_TRIPS), (DEFAULTS, ONE, LAYERS, TENSORS)),
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def started(
    set_up: SetUp, options: argparse.Namespace, flags: Sequence[str], network: Network | None
) -> Iterator[Daemon]:
    """Yields the first node, once the plan is ready and nothing is being copied."""
    common = [*LOOPBACK, "--no-mdns", "--key", secrets.token_hex(16), "--memory", options.memory]
    common += ["--threads", str(set_up.threads), "--draft", "off", "--kv-disk", "0", "--context", "1024"]
    common += [*set_up.flags, *flags]
    with contextlib.ExitStack() as stack:
        nodes: list[Daemon] = []
        for index in range(set_up.nodes):
            ports = (free_port(), free_port())
            for port in ports if network else ():
                network.delay_port(port)
            own = ["--name", "ab"[index], "--peer-port", str(ports[0]), "--group-port", str(ports[1])]
            own += ["--peer", nodes[0].peer_address] if nodes else []
            own += ["--model", options.model] if index == set_up.nodes - 1 else []
            cores = pinned(CORES[index : index + set_up.threads])
            nodes.append(
                stack.enter_context(Daemon(options.homes / "ab"[index], *common, *own, prefix=cores))
            )
            nodes[-1].wait(lambda: nodes[-1].url, "the node to start")
        nodes[0].wait(lambda: is_settled(deployment(nodes[0]), set_up), "the plan", LOAD_SECONDS)
        yield nodes[0]


def deployment(node: Daemon) -> Json:
    return next(iter(node.status()["deployments"]), {"state": "none"})


def is_settled(found: Json, set_up: SetUp) -> bool:
    if found["state"] != "ready" or set_up.nodes == 1:
        return bool(found["state"] == "ready")
    used = sum(len(stage["members"]) for stage in found["stages"])
    if set_up is DEFAULTS:
        waiting = any("join" in each["reason"] for each in found["left_out"])
        return found["covered"] and used + len(found["left_out"]) == 2 and not waiting
    return found["covered"] and used == 2 and found["split"] == set_up.flags[1]


def answer(node: Daemon, prompt: list[int], tokens: int) -> tuple[str, float]:
    """Returns the text, and tokens a second: of the prompt if it is long, and else of the answer."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    sent = perf_counter()
    text = ""
    times = []
    for chunk in Client(node.url).stream("/v1/completions", body):
        times.append(perf_counter())
        text += "".join(choice["text"] for choice in chunk["choices"])
    if len(prompt) == LONG_PROMPT:
        return text, len(prompt) / (times[0] - sent)
    return text, (tokens - 1) / (times[-1] - times[0])


def compare(row: str, set_ups: Sequence[SetUp], options: argparse.Namespace) -> None:
    for name in "ab":  # the homes keep their weights, but not the last row's options and plans
        shutil.rmtree(options.homes / name / "models", ignore_errors=True)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(slow_network(ROUND_TRIPS[row])) if row in ROUND_TRIPS else None
        flags = PORTABLE if row == "portable" else ()
        nodes = [stack.enter_context(started(each, options, flags, network)) for each in set_ups]
        before = [deployment(node)["predicted_tokens_per_second"] for node in nodes]
        speeds: list[list[float]] = [[] for _ in nodes]
        for pair in range(1 + options.pairs):  # the first warms up
            prompt = fresh_prompt(LONG_PROMPT if row == "prompt" else SHORT_PROMPT)
            texts = set()
            for index in range(len(nodes))[:: 1 if pair % 2 else -1]:
                text, speed = answer(nodes[index], prompt, 2 if row == "prompt" else options.tokens)
                texts.add(text)
                if pair:
                    speeds[index].append(speed)
            if len(texts) > 1:
                raise SystemExit(f"the set-ups of the row {row} gave different texts: {texts}")
        after = [deployment(node) for node in nodes]
    for set_up, own, predicted, found in zip(set_ups, speeds, before, after, strict=True):
        ratios = [first / other for first, other in zip(speeds[0], own, strict=True)]
        ratio = "" if own is speeds[0] else f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        predictions = (predicted, found["predicted_tokens_per_second"])
        errors = ["" if row == "prompt" else f"{each / median(own) - 1:+.0%}" for each in predictions]
        cells = (row, set_up.name, found["reason"], f"{median(own):.1f}", ratio, *errors)
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"{MODEL}:q4")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=24, help="in each answer")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--memory", default="3G", help="each node's budget")
    parser.add_argument("--homes", type=Path, default=HOMES / "splits")
    options = parser.parse_args()
    print(f"{processor()}; {options.model}; medians of {options.pairs} alternating pairs\n")
    print(
        "| Row | Set-up | Plan | Tokens a second | The row's first, to this | First prediction | Corrected |"
    )
    print("| --- " * 7 + "|")
    for row in options.rows:
        for set_ups in [(LAYERS, ONE), (TENSORS, ONE)] if row == "prompt" else [COMPARED[row]]:
            compare(row, set_ups, options)


if __name__ == "__main__":
    main()
