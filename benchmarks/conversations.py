"""Lasting KV, shared prefixes and fair turns, on three daemons with separate homes."""

import argparse
import contextlib
import itertools
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks import common
from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, time_answer
from tests.support import forked
from tests.support.cluster import Cluster, Node

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HOMES = common.HOMES / "conversations"
TOKENS = 48
KILL_AT = 24


def prompt_of(tokens: int) -> list[int]:
    return random.Random(tokens).choices(range(100, 20_000), k=tokens)


def start(cluster: Cluster, names: str, *flags: str) -> list[Node]:
    """Starts those nodes, and waits for a covered ring of them."""
    nodes = []
    for name in names:
        own = ("--model", MODEL) if name == names[-1] else ()
        nodes.append(cluster.start(name, "--memory", "3G", *own, *flags, join=name != names[0] and names[0]))
    if len(names) > 1:
        nodes[0].wait_covered(len(names))
    else:  # no other node could cover it
        nodes[0].wait_ready(1)
    return nodes


@contextlib.contextmanager
def cold_ring(names: str = "abc", *flags: str) -> Iterator[Cluster]:
    """Only the converted weights are left of earlier runs."""
    for folder in [*HOMES.glob("*/cache/kv-2"), *HOMES.glob("*/models"), *HOMES.glob("*/identities")]:
        shutil.rmtree(folder)
    HOMES.mkdir(parents=True, exist_ok=True)
    with Cluster(HOMES, show_logs=False) as cluster:
        start(cluster, names, *flags)
        yield cluster


def stream(
    node: Node, prompt: list[int], kill: Callable[[], None] = lambda: None
) -> tuple[str, list[float], int]:
    """Returns the text, the times of the request and of each chunk, and the cached tokens."""
    body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0.9, "seed": 1, "ignore_eos": True}
    text = ""
    times = [time.perf_counter()]
    for chunk in Client(node.url).stream("/v1/completions", body):
        text += "".join(choice["text"] for choice in chunk["choices"])
        times.append(time.perf_counter())
        if len(times) == KILL_AT:
            kill()
    return text, times, chunk["usage"]["prompt_tokens_details"]["cached_tokens"]


def kills(contexts: list[int]) -> None:
    """Each kill comes in the first answer after a cold prompt, so the copies have had no time to spare."""
    print("| Context | Stage | Cold prompt, s | Pause, s | Same text |")
    for context in contexts:
        prompt = prompt_of(context - TOKENS)
        with cold_ring() as cluster:
            expected, _, _ = stream(cluster["a"], prompt)
        for place, stage in enumerate(["head", "middle", "last"]):
            with cold_ring() as cluster:
                ring = [cluster[each["node"]] for each in cluster["a"].deployment()["stages"]]
                text, times, _ = stream(ring[place - 1], prompt, ring[place].process.kill)
            cold, *gaps = (later - earlier for earlier, later in itertools.pairwise(times))
            print(f"| {context} | {stage} | {cold:.2f} | {max(gaps):.2f} | {text == expected} |", flush=True)


def turns() -> None:
    """Each turn adds 40 tokens. Its text is compared with that of a ring that has no store."""
    prompts = [prompt_of(4000) + prompt_of(120)[: 40 * turn] for turn in range(4)]
    with cold_ring("abc", "--kv-disk", "0") as cluster:
        runs = [stream(cluster["a"], prompt) for prompt in prompts]
    print(f"cold, the first token takes {runs[0][1][1] - runs[0][1][0]:.2f} s")

    def report(event: str, node: Node, turn: int) -> None:
        text, times, cached = stream(node, prompts[turn])
        share = cached / len(prompts[turn])
        same = text == runs[turn][0]
        print(
            f"after {event}: {share:.1%} cached, first token in {times[1] - times[0]:.2f} s, same text: {same}"
        )

    with cold_ring("ab") as cluster:
        stream(cluster["a"], prompts[0])
        cluster.start("c", "--memory", "3G", join="a").wait_covered(3)
        report("a join", cluster["a"], 1)
        for name in "abc":
            cluster[name].stop()
        report("a restart of all", start(cluster, "abc")[0], 2)
        cluster["b"].stop()
        cluster.start("b", "--memory", "6G", join="a").wait_covered(3)
        report("a move", cluster["a"], 3)


def fairness() -> None:
    with cold_ring("abc", "--draft", "off") as cluster, ThreadPoolExecutor() as others:
        client = Client(cluster["a"].url)

        def whole(**fields: object) -> float:
            began = time.perf_counter()
            list(client.stream("/v1/completions", {"ignore_eos": True, **fields}))
            return time.perf_counter() - began

        for tokens in (1, 16):
            one, many = (whole(prompt=fresh_prompt(800), n=n, max_tokens=tokens) for n in (1, 16))
            print(f"800 tokens and {tokens} more: n=1 {one:.2f} s, n=16 {many:.2f} s")

        stream_alone = time_answer(client, fresh_prompt(8), 64).decode_speed
        prompt_alone = time_answer(client, fresh_prompt(4000), 1).prompt_speed
        body = {"prompt": fresh_prompt(8), "max_tokens": 4000, "temperature": 0, "ignore_eos": True}
        with contextlib.closing(client.stream("/v1/completions", body | {"logprobs": 0})) as chunks:
            next(chunks)
            long = others.submit(time_answer, client, fresh_prompt(4000), 1)
            beside = itertools.takewhile(lambda _: not long.done(), chunks)
            count = sum(len(choice["logprobs"]["tokens"]) for chunk in beside for choice in chunk["choices"])
        timing = long.result()
        print(
            f"a stream: {stream_alone:.1f} tokens a second alone, {count / timing.first_token_seconds:.1f} beside"
        )
        print(f"a 4,000-token prompt: {prompt_alone:.0f} alone, {timing.prompt_speed:.0f} beside")

        batch = others.submit(whole, prompt=[fresh_prompt(32) for _ in range(128)], max_tokens=16)
        waits = []
        while not time.sleep(1) and not batch.done():
            waits.append(time_answer(client, fresh_prompt(32), 1).first_token_seconds)
        print(
            f"{len(waits)} chats beside a batch: first token in {median(waits):.2f} s, at most {max(waits):.2f} s"
        )


def cost(rounds: int) -> None:
    """Two rings of two nodes take turns, one with a store and one without."""
    cores = [[core] for core in common.CORES[:2]]
    speeds: dict[tuple[str, str], list[float]] = {}
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, flags in {"on": (), "off": ("--kv-disk", "0")}.items():
            ring = common.ring(
                f"{common.MODEL}:q4", cores, ["4G"] * 2, "--draft", "off", *flags, homes=HOMES / name
            )
            clients[name] = Client(stack.enter_context(ring)[0].url)
        for _, (name, client) in itertools.product(range(rounds), clients.items()):
            timing = time_answer(client, fresh_prompt(512), 48)
            speeds.setdefault(("prompt", name), []).append(timing.prompt_speed)
            speeds.setdefault(("decode", name), []).append(timing.decode_speed)
            time.sleep(1)  # so that one ring's copying doesn't slow the other
    for work in ("prompt", "decode"):
        ratios = [on / off for on, off in zip(speeds[work, "on"], speeds[work, "off"], strict=True)]
        print(f"{work}, with the store: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def noise(minutes: float) -> None:
    """Another program takes both cores for 5 to 60 s at a time, while a chat has a turn every so often."""
    rng = random.Random(0)
    with cold_ring("a", "--placement", "auto") as cluster:
        for name in "bc":
            cluster.start(name, "--memory", "3G", "--placement", "auto", join="a")
        time.sleep(60)  # for the newcomers to be taken in
        while any("it joins once" in each["reason"] for each in cluster["a"].deployment()["left_out"]):
            time.sleep(1)
        cluster["a"].wait(lambda: cluster["a"].deployment()["state"] == "ready", "the last join's plan")
        before = {name: len(node.log) for name, node in cluster.nodes.items()}
        deadline = time.monotonic() + 60 * minutes
        while time.monotonic() < deadline:
            stream(cluster["a"], prompt_of(500))
            spin = f"import time\nwhile time.monotonic() < {time.monotonic() + rng.uniform(5, 60)}: pass"
            for process in [subprocess.Popen([sys.executable, "-c", spin]) for _ in common.CORES]:
                process.wait()
            time.sleep(rng.uniform(5, 60))
        lines = [
            line for name, node in cluster.nodes.items() for line in node.log[before[name] :].splitlines()
        ]
        moves = [line for line in lines if " is ready on " in line]
        print(f"moves: {len(moves)}")
        if moves:  # a move after a loss has its reason in the lines before
            print(
                *sorted(line for line in lines if line in moves or " was lost" in line or " ended: " in line),
                sep="\n",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["kills", "turns", "fairness", "cost", "noise"])
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 4000, 8000])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    forked.prepare()
    parts = {
        "kills": lambda: kills(arguments.contexts),
        "turns": turns,
        "fairness": fairness,
        "cost": lambda: cost(arguments.rounds),
        "noise": lambda: noise(arguments.minutes),
    }
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
