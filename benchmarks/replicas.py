"""Two replicas against one node, and a stream while spare layers are copied. Each node has one core."""

import argparse
import contextlib
import itertools
import secrets
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import CORES, HOMES, MODEL, pinned, processor
from cluster.cli.client import Client
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.timing import fresh_prompt, throughput, time_answer

STREAMS = 32
PATIENCE_SECONDS = 3600


@contextlib.contextmanager
def cluster(homes: list[Path], model: str, *flags: str) -> Iterator[list[Daemon]]:
    """A node in each home, on a core of its own. The last one names the model."""
    common = [*LOOPBACK, "--no-mdns", "--key", secrets.token_hex(16), "--threads", "1", "--memory", "4G"]
    common += ["--placement", "memory", "--context", "512", "--draft", "off", "--kv-disk", "0", *flags]
    with contextlib.ExitStack() as stack:
        nodes: list[Daemon] = []
        for home, core in zip(homes, CORES, strict=False):
            shutil.rmtree(home / "models", ignore_errors=True)
            own = ["--name", home.name]
            own += ["--peer", nodes[0].peer_address] if nodes else []
            own += ["--model", model] if home == homes[-1] else []
            nodes.append(stack.enter_context(Daemon(home, *common, *own, prefix=pinned([core]))))
        yield nodes


def wait_for_replicas(node: Daemon, count: int) -> None:
    def look() -> bool:
        return [each["state"] for each in node.status()["deployments"]] == ["ready"] * count

    node.wait(look, f"{count} replicas", PATIENCE_SECONDS)


def report(label: str, pairs: list[tuple[float, float]]) -> None:
    ratios = [speed / baseline for baseline, speed in pairs]
    baseline, speed = (median(side) for side in zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"| {label} | {baseline:.1f} | {speed:.1f} | {median(ratios):.2f}x | {spread} | {len(pairs)} |",
        flush=True,
    )


def streams(model: str, homes: Path, pairs: int, tokens: int) -> None:
    """The two clusters run side by side, and take turns in going first."""
    with (
        cluster([homes / "one"], model) as (one,),
        cluster([homes / "a", homes / "b"], model, "--replicas", "2") as (two, _),
    ):
        wait_for_replicas(one, 1)
        wait_for_replicas(two, 2)
        texts = set()
        for node in (one, two):
            body = {"prompt": "Once upon a time", "max_tokens": 16, "temperature": 0, "n": 4}
            texts |= {choice["text"] for choice in Client(node.url).post("/v1/completions", body)["choices"]}
        assert len(texts) == 1, "a replica changed an answer"
        speeds: dict[Daemon, list[float]] = {one: [], two: []}
        for pair in range(pairs):
            for node in (two, one) if pair % 2 else (one, two):
                prompts = [fresh_prompt(8) for _ in range(STREAMS)]
                speeds[node].append(throughput(Client(node.url), prompts, tokens))
        report(f"{STREAMS} streams on two replicas", list(zip(speeds[one], speeds[two], strict=True)))


def copying(model: str, homes: Path, pairs: int, tokens: int) -> None:
    """A ring of two starts with empty stores, and is timed for as long as it lacks spare layers."""
    with cluster([homes / "one"], model) as (one,):
        wait_for_replicas(one, 1)
        measured: list[tuple[float, float]] = []
        for _ in range(pairs):
            with (
                tempfile.TemporaryDirectory(dir=homes) as folder,
                cluster([Path(folder, name) for name in "ab"], model) as ring,
            ):
                measured += itertools.islice(while_copying(ring, one, tokens), pairs - len(measured))
            if len(measured) in (0, pairs):
                break
        if measured:
            report("One stream on a ring of two, while spare layers are copied", measured)
        else:
            print("The spare layers were on disk before an answer could be timed. Use a larger model.")


def while_copying(ring: list[Daemon], one: Daemon, tokens: int) -> Iterator[tuple[float, float]]:
    """The ring is frozen during one node's turns, which its copying would slow."""
    ring[0].wait_ready(2, PATIENCE_SECONDS)
    while True:
        speed = decode_speed(ring[0], tokens)
        if ring[0].status()["deployments"][0]["covered"]:
            return
        try:
            for node in ring:
                node.process.send_signal(signal.SIGSTOP)
            baseline = decode_speed(one, tokens)
        finally:
            for node in ring:
                node.process.send_signal(signal.SIGCONT)
        yield baseline, speed


def decode_speed(node: Daemon, tokens: int) -> float:
    return time_answer(Client(node.url), fresh_prompt(8), tokens).decode_speed


def main() -> None:
    parts: dict[str, Callable[[str, Path, int, int], None]] = {"streams": streams, "copying": copying}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default=f"{MODEL}:q4")
    parser.add_argument("--homes", type=Path, default=HOMES / "replicas")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=48)
    arguments = parser.parse_args()
    if len(CORES) < 2:
        parser.error("it needs two cores")
    arguments.homes.mkdir(parents=True, exist_ok=True)
    print(f"{processor()}; tokens a second\n")
    print("| Set-up | One node | This | Ratio | Range | Pairs |\n" + "| --- " * 6 + "|")
    for part in arguments.parts:
        parts[part](arguments.model, arguments.homes, arguments.pairs, arguments.tokens)


if __name__ == "__main__":
    main()
