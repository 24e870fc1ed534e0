"""The working tree against a release, in alternating runs on the same cores.

`overhead` times a tiny random model, so that only the daemon's own work counts. `speed` times a real one.
The figures at a long context include attention, which has to grow with it.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock
from urllib.parse import urlsplit

from benchmarks.common import CORES, MODEL, processor, ring
from tests.support.models import random_model, save, tiny_config
from tests.support.release import COMMIT, PROJECT, NoHistory, build_release

RELEASE = "release"
TREE = "tree"
NODES = {1: "1 node", 2: "2 nodes"}

LONG_PROMPT = 8192
OVERHEAD_TOKENS = 512
READ_BYTES = 1 << 16
SILENCE_SECONDS = 600

Figures = dict[str, float]


@dataclass(frozen=True)
class Load:
    """What one run asks of a node: that many streams at once, each with its own random prompt."""

    prompt: int
    tokens: int
    streams: int = 1
    cached: bool = False  # every run has the same prompt, so that only the first computes it


@dataclass(frozen=True)
class TimedLoad:
    """Clock readings over all the streams of a load."""

    load: Load
    sent: float
    first_token: float
    last_token: float

    @property
    def token_seconds(self) -> float:
        return (self.last_token - self.first_token) / (self.load.tokens - 1)

    @property
    def prompt_speed(self) -> float:
        return self.load.prompt / (self.first_token - self.sent)

    @property
    def throughput(self) -> float:
        return self.load.streams * self.load.tokens / (self.last_token - self.sent)


Runs = dict[tuple[int, Load], TimedLoad]  # one side's half of a pair, by the number of nodes and the load

SHORT = Load(prompt=8, tokens=OVERHEAD_TOKENS)
LONG = Load(prompt=LONG_PROMPT, tokens=OVERHEAD_TOKENS, cached=True)
DECODE = Load(prompt=8, tokens=64)
PREFILL = Load(prompt=512, tokens=1)
STREAMS = Load(prompt=8, tokens=64, streams=8)


def overhead_figures(runs: Runs) -> Figures:
    ms = {key: 1000 * run.token_seconds for key, run in runs.items()}
    figures = {f"{label}: ms a token": ms[nodes, SHORT] for nodes, label in NODES.items()}
    figures["ms that the second stage adds"] = ms[2, SHORT] - ms[1, SHORT]
    for nodes, label in NODES.items():
        figures[f"{label}: ms a token at {LONG_PROMPT:,}"] = ms[nodes, LONG]
        figures[f"{label}: that time over a short context's"] = ms[nodes, LONG] / ms[nodes, SHORT]
    return figures


def speed_figures(runs: Runs) -> Figures:
    figures = {}
    for nodes, label in NODES.items():
        figures[f"{label}: decode"] = 1 / runs[nodes, DECODE].token_seconds
        figures[f"{label}: {PREFILL.prompt}-token prompt"] = runs[nodes, PREFILL].prompt_speed
        figures[f"{label}: {STREAMS.streams} streams"] = runs[nodes, STREAMS].throughput
    return figures


@dataclass(frozen=True)
class Comparison:
    loads: tuple[Load, ...]
    figures: Callable[[Runs], Figures]
    legend: str


COMPARISONS = {
    "overhead": Comparison((SHORT, LONG), overhead_figures, "times, so a ratio under 1 is a gain"),
    "speed": Comparison(
        (DECODE, PREFILL, STREAMS), speed_figures, "tokens a second, so a ratio over 1 is a gain"
    ),
}


def time_stream(url: str, prompt: list[int], load: Load) -> TimedLoad:
    """Times one streamed answer, at almost no cost to the cores that the daemons run on.

    After the first token it sleeps through all but a few of the events, and it parses none until the end.
    """
    fields = {"prompt": prompt, "max_tokens": load.tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    address = urlsplit(url)
    request = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with socket.create_connection((address.hostname, address.port), SILENCE_SECONDS) as connection:
        received = bytearray()
        first_token = None
        sent = time.perf_counter()
        connection.sendall(request.encode())
        for data in iter(lambda: connection.recv(READ_BYTES), b""):
            received += data
            if first_token is None and b"data: " in received:
                first_token = time.perf_counter()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, READ_BYTES // 2)
            if time.perf_counter() - sent > SILENCE_SECONDS:
                raise TimeoutError(f"{url} took over {SILENCE_SECONDS} s for one answer")
        last_token = time.perf_counter()
    check_answer(bytes(received), load)
    return TimedLoad(load, sent, first_token, last_token)


def check_answer(response: bytes, load: Load) -> None:
    events = [line.removeprefix(b"data: ") for line in response.splitlines() if line.startswith(b"data: ")]
    assert events[-1:] == [b"[DONE]"], f"the answer failed: {response[-1000:].decode(errors='replace')}"
    usage = json.loads(events[-2])["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (load.prompt, load.tokens), usage
    assert load.cached or usage["prompt_tokens_details"]["cached_tokens"] == 0, usage


def time_load(url: str, load: Load, pair: int) -> TimedLoad:
    """Both sides of a pair get the same prompts."""
    generator = random.Random(f"{load} {0 if load.cached else pair}")
    prompts = [generator.choices(range(32, 256), k=load.prompt) for _ in range(load.streams)]
    with ThreadPoolExecutor(load.streams) as threads:
        streams = list(threads.map(lambda prompt: time_stream(url, prompt, load), prompts))
    return TimedLoad(
        load,
        sent=min(stream.sent for stream in streams),
        first_token=min(stream.first_token for stream in streams),
        last_token=max(stream.last_token for stream in streams),
    )


def tiny_model(folder: Path) -> str:
    """A random four-layer Llama that writes only ASCII, so that each token is an event in the stream."""
    model = random_model(tiny_config(max_position_embeddings=2 * LONG_PROMPT))
    model.lm_head.weight[128:] = 0
    return f"{save(model, folder)}:q4"


@contextlib.contextmanager
def rings(sources: dict[str, Path], model: str, homes: Path) -> Iterator[dict[tuple[str, int], str]]:
    """Starts a ring of each size from each side's source, a core to a node, and gives each ring's URL."""
    with contextlib.ExitStack() as stack:
        urls = {}
        kernels = set()
        for side, source in sources.items():
            for nodes, label in NODES.items():
                print(f"starting {side}, {label}", flush=True)
                cores = [[core] for core in CORES[:nodes]]
                with mock.patch.dict(os.environ, PYTHONPATH=str(source)):  # the daemons inherit it
                    daemons = stack.enter_context(
                        ring(model, cores, ["6G"] * nodes, "--draft", "off", homes=homes / side)
                    )
                status = daemons[0].status()
                head = status["deployments"][0]["stages"][0]["node_id"]
                # An entry node that is not the head adds a hop, so every ring is called at its head.
                urls[side, nodes] = next(each.url for each in daemons if each.status()["self"] == head)
                kernels |= {device["kernels"] for node in status["nodes"] for device in node["devices"]}
        if len(kernels) > 1 or "torch" in kernels:
            raise SystemExit(f"Both sides must run the C core, but their kernels are {sorted(kernels)}.")
        yield urls


def time_pair(comparison: Comparison, urls: dict[tuple[str, int], str], pair: int) -> dict[str, Figures]:
    """Each run directly follows its counterpart, and the sides take turns to go first."""
    order = (RELEASE, TREE) if pair % 2 else (TREE, RELEASE)
    runs: dict[str, Runs] = {RELEASE: {}, TREE: {}}
    for load in comparison.loads:
        for nodes in NODES:
            for side in order:
                runs[side][nodes, load] = time_load(urls[side, nodes], load, pair)
    return {side: comparison.figures(runs[side]) for side in runs}


def report(pairs: list[dict[str, Figures]], commit: str) -> None:
    print(f"| Figure | {commit} | Working tree | Ratio | Range of ratios |\n| --- | --- | --- | --- | --- |")
    for name in pairs[0][RELEASE]:
        old = median(pair[RELEASE][name] for pair in pairs)
        new = median(pair[TREE][name] for pair in pairs)
        ratios = [pair[TREE][name] / pair[RELEASE][name] for pair in pairs]
        print(
            f"| {name} | {old:.4g} | {new:.4g} | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", nargs="?", choices=COMPARISONS, default="overhead")
    parser.add_argument("--commit", default=COMMIT, help="the release, from the project's history")
    parser.add_argument("--pairs", type=int, default=9, help="how many runs of each side")
    parser.add_argument("--model", help=f"by default, a tiny one for overhead and {MODEL}:q4 for speed")
    parser.add_argument("--homes", type=Path, help="a folder that keeps converted weights for next time")
    arguments = parser.parse_args()
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    if len(CORES) < max(NODES):
        parser.error(f"it needs {max(NODES)} cores, one for each node")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    comparison = COMPARISONS[arguments.comparison]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / RELEASE).mkdir()
        try:
            release = build_release(scratch / RELEASE, arguments.commit)
        except NoHistory as error:
            raise SystemExit(f"This benchmark {error}.") from None
        model = arguments.model
        if model is None:
            model = f"{MODEL}:q4" if arguments.comparison == "speed" else tiny_model(scratch / "tiny")
        homes = arguments.homes or scratch / "homes"
        with rings({RELEASE: release.folder, TREE: PROJECT}, model, homes) as urls:
            time_pair(comparison, urls, 0)  # it warms every ring up, and isn't counted
            pairs = []
            for number in range(1, arguments.pairs + 1):
                pairs.append(time_pair(comparison, urls, number))
                for side, figures in pairs[-1].items():
                    print(
                        f"pair {number}, {side}:", *(f"{value:.4g}" for value in figures.values()), flush=True
                    )
    print(f"\n{processor()}; {Path(model).name}; medians of {len(pairs)} pairs; {comparison.legend}\n")
    report(pairs, arguments.commit)


if __name__ == "__main__":
    main()
