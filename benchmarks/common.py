"""What the benchmarks share. All but `gpu` and `step_time` need Linux, for `taskset` and /proc."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import platformdirs

from cluster.cli.launch import LOOPBACK, Daemon

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HOMES = platformdirs.user_cache_path("ringlet", False) / "benchmarks"  # kept, so weights are converted once
CORES = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def pinned(cores: Sequence[int]) -> tuple[str, ...]:
    return "taskset", "-c", ",".join(map(str, cores))


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    fields = (re.search(rf"^{name}\s*: (.*)", info, re.MULTILINE) for name in ("model name", "cpu family"))
    return ", family ".join(match[1] for match in fields if match) or os.uname().machine


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_heading(*cells: str) -> None:
    print(f"\n{table_row(*cells)}\n{table_row(*['---'] * len(cells))}", flush=True)


def spread(speeds: Sequence[float]) -> str:
    return f"{median(speeds):.1f} ({min(speeds):.1f}-{max(speeds):.1f})" if speeds[1:] else f"{speeds[0]:.1f}"


def ratio(own: Sequence[float], other: Sequence[float]) -> str:
    """Gives the median and the range of the pairs' own ratios."""
    ratios = [mine / theirs for mine, theirs in zip(own, other, strict=False)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


@contextlib.contextmanager
def ring(
    model: str,
    cores: Sequence[Sequence[int]],
    budgets: Sequence[str],
    *flags: str,
    homes: Path = HOMES,
) -> Iterator[list[Daemon]]:
    """A node on each set of cores, once the model is split over all of them."""
    common = (*LOOPBACK, "--no-mdns", "--placement", "memory", "--key", secrets.token_hex(16), *flags)
    with contextlib.ExitStack() as stack:
        nodes: list[Daemon] = []
        for name, own, budget in zip("abcdefgh", cores, budgets, strict=False):
            own_flags = ["--name", name, "--threads", str(len(own)), "--memory", budget]
            own_flags += ["--peer", nodes[0].peer_address] if nodes else []
            own_flags += ["--model", model] if len(nodes) == len(cores) - 1 else []
            nodes.append(stack.enter_context(Daemon(homes / name, *common, *own_flags, prefix=pinned(own))))
        for node in nodes:
            node.wait_ready(len(cores), seconds=3600)
        if len(nodes) > 1:  # so that nothing runs in the background
            nodes[0].wait(lambda: nodes[0].status()["deployments"][0]["covered"], "spare layers", 3600)
        yield nodes
