"""Two nodes with a core each against one node, under each split, and what the planner predicted.

The set-ups of a row take turns at the same prompts, and must give the same text. Each ratio is the median over
those rounds. Speculation and lasting KV are off. The rows with a delay need root, and the weights on disk already.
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

from benchmarks.common import CORES, HOMES, MODEL, pinned, processor, ratio
from benchmarks.delay import Network, slow_network
from cluster.cli.client import Client, Json
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.timing import fresh_prompt

ROUND_TRIPS = {"5ms": 0.005, "40ms": 0.040}
SHORT_PROMPT = 8
LONG_PROMPT = 512
LOAD_SECONDS = 3600
HOPELESS = 0.5  # a forced split below this share of one node's speed can't be the best, and soon sits out
HOPELESS_ROUNDS = 2
NO_STORE = ("--kv-disk", "0")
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
ROWS = {
    "loopback": (ONE, TWO_THREADS, LAYERS, TENSORS, DEFAULTS),
    "portable": (ONE, TENSORS),
    "prompt": (ONE, LAYERS, TENSORS),
    **dict.fromkeys(ROUND_TRIPS, (ONE, LAYERS, TENSORS, DEFAULTS)),
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def started(
    set_up: SetUp,
    options: argparse.Namespace,
    flags: Sequence[str] = (),
    network: Network | None = None,
    daemon: type[Daemon] = Daemon,
) -> Iterator[list[Daemon]]:
    """Yields the nodes, once the plan is ready and nothing is being copied."""
    for name in "ab":  # the homes keep their weights, but not another set-up's options
        shutil.rmtree(options.homes / name / "models", ignore_errors=True)
    common = [*LOOPBACK, "--no-mdns", "--key", secrets.token_hex(16), "--memory", options.memory]
    common += ["--threads", str(set_up.threads), "--draft", "off", "--context", "1024"]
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
                stack.enter_context(daemon(options.homes / "ab"[index], *common, *own, prefix=cores))
            )
            nodes[-1].wait(lambda: nodes[-1].url, "the node to start")
        nodes[0].wait(lambda: is_settled(deployment(nodes[0]), set_up), "the plan", LOAD_SECONDS)
        yield nodes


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


def take_turns(row: str, nodes: dict[SetUp, Daemon], options: argparse.Namespace) -> dict[SetUp, list[float]]:
    length, tokens = (LONG_PROMPT, 2) if row == "prompt" else (SHORT_PROMPT, options.tokens)
    speeds: dict[SetUp, list[float]] = {set_up: [] for set_up in nodes}
    for node in nodes.values():
        answer(node, fresh_prompt(SHORT_PROMPT), 4)  # to warm up
    playing = list(nodes)
    for played in range(1, 1 + options.pairs):
        prompt = fresh_prompt(length)
        texts = set()
        for set_up in playing:
            text, speed = answer(nodes[set_up], prompt, tokens)
            texts.add(text)
            speeds[set_up].append(speed)
        if len(texts) > 1:
            raise SystemExit(f"the set-ups of the row {row} gave different texts: {texts}")
        playing.reverse()
        if played == HOPELESS_ROUNDS:
            least = HOPELESS * min(speeds[ONE])
            playing = [each for each in playing if not each.flags or max(speeds[each]) >= least]
    return speeds


def compare(row: str, options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(slow_network(ROUND_TRIPS[row])) if row in ROUND_TRIPS else None
        flags = (*NO_STORE, *PORTABLE) if row == "portable" else NO_STORE
        nodes = {each: stack.enter_context(started(each, options, flags, network))[0] for each in ROWS[row]}
        before = {set_up: deployment(node) for set_up, node in nodes.items()}
        speeds = take_turns(row, nodes, options)
        after = {set_up: deployment(node) for set_up, node in nodes.items()}
    for set_up, own in speeds.items():
        predictions = (each[set_up]["predicted_tokens_per_second"] for each in (before, after))
        errors = ["" if row == "prompt" else f"{each / median(own) - 1:+.0%}" for each in predictions]
        to_one = "" if set_up is ONE else ratio(own, speeds[ONE])
        cells = (
            row,
            set_up.name,
            after[set_up]["reason"],
            str(len(own)),
            f"{median(own):.1f}",
            to_one,
            *errors,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    if TWO_THREADS in speeds:
        print(f"{row}: tensors are {ratio(speeds[TENSORS], speeds[TWO_THREADS])} of two threads")
    if DEFAULTS in speeds:
        best = max((ONE, LAYERS, TENSORS), key=lambda each: median(speeds[each]))
        print(f"{row}: the defaults are {ratio(speeds[DEFAULTS], speeds[best])} of {best.name}", flush=True)


def common_options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=f"{MODEL}:q4")
    parser.add_argument("--memory", default="3G", help="each node's budget")
    parser.add_argument("--homes", type=Path, default=HOMES / "splits")
    return parser


def main() -> None:
    parser = common_options(__doc__)
    parser.add_argument("--tokens", type=int, default=24, help="in each answer")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    print(f"{processor()}; {options.model}\n")
    print("| Row | Set-up | Plan | Rounds | Tokens a second | To one node | First prediction | Corrected |")
    print("| --- " * 8 + "|")
    for row in options.rows:
        compare(row, options)


if __name__ == "__main__":
    main()
