"""Where a token's time goes on one node, and on two under each split.

The daemons note when each kernel, each exchange and each run of the decoder began and ended. A ring's figures are
the sum of its stages', and a group's are its leader's.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from time import perf_counter, sleep

import psutil

from benchmarks.common import processor
from benchmarks.splits import (
    LAYERS,
    NO_STORE,
    ONE,
    SHORT_PROMPT,
    TENSORS,
    TWO_THREADS,
    common_options,
    started,
)
from cluster.cli.client import Client
from cluster.cli.launch import Daemon
from cluster.cli.timing import Timing, fresh_prompt, time_answer

Trace = dict[str, list[tuple[float, float]]]  # every process of a machine reads the same clock
IDLE_SECONDS = 20
OTHER_KERNELS = ("embed", "rms_norm", "gate", "rotation", "rope", "attend", "route", "mix", "delta_net")


class TracedDaemon(Daemon):
    def trace(self) -> Trace:
        path = self.home / f"trace-{self.process.pid}.json"
        self.process.send_signal(signal.SIGUSR1)
        self.wait(path.exists, "the trace")
        trace: Trace = defaultdict(list, json.loads(path.read_text()))
        path.unlink()
        return trace

    def _spawn(
        self, prefix: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        program = "from benchmarks.token_profile import serve_traced; serve_traced()"
        command = [*prefix, sys.executable, "-c", program, *arguments]
        with log.open("ab") as file:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
            )


def serve_traced() -> None:
    from cluster.cli.main import main
    from engines.backends.core import _kernels
    from engines.native.decoder import Decoder
    from engines.native.group import Group

    trace: Trace = defaultdict(list)

    def timed(function: Callable[..., object], calls: list[tuple[float, float]]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            began = perf_counter()
            result = function(*arguments)
            calls.append((began, perf_counter()))
            return result

        return call

    for kind, owner, names in (
        ("matmuls", _kernels, ("linear", "stacked_linear", "experts")),
        ("kernels", _kernels, OTHER_KERNELS),
        ("exchanges", Group, ("gather_columns", "collect_columns", "gather_rows")),
        ("decoder", Decoder, ("forward", "logits")),
    ):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), trace[kind]))

    def write(*_: object) -> None:
        path = Path(sys.argv[sys.argv.index("--home") + 1], f"trace-{os.getpid()}.part")
        path.write_text(json.dumps(trace))
        path.rename(path.with_suffix(".json"))

    signal.signal(signal.SIGUSR1, write)
    main()


def milliseconds(traces: list[Trace], answers: list[Timing], is_group: bool) -> dict[str, float]:
    """Divides the time between the answers' first and last tokens. A group's leader is the first of `traces`."""
    if is_group:
        pairs = zip(traces[0]["exchanges"], traces[1]["exchanges"], strict=True)
        waits = [(began, min(ended, other)) for (began, ended), (other, _) in pairs if other > began]
        traces = [{**traces[0], "waits": waits}]
    seconds = Counter[str]()
    for answer in answers:
        seconds["all"] += answer.last - answer.first
        for trace in traces:
            for kind, calls in trace.items():
                seconds[kind] += sum(
                    max(0, min(end, answer.last) - max(start, answer.first)) for start, end in calls
                )
    parts = {
        "Matmuls": seconds["matmuls"],
        "Other kernels": seconds["kernels"],
        "The decoder's Python": seconds["decoder"]
        - seconds["matmuls"]
        - seconds["kernels"]
        - seconds["exchanges"],
        "Waiting for the other member to reach an exchange": seconds["waits"],
        "Exchanges, once both are there": seconds["exchanges"] - seconds["waits"],
        "Scheduling, sampling, gRPC and HTTP": seconds["all"] - seconds["decoder"],
        "A token": seconds["all"],
    }
    tokens = sum(answer.tokens - 1 for answer in answers)
    return {name: 1000 * part / tokens for name, part in parts.items()}


def idle_shares(clusters: list[list[Daemon]]) -> list[float]:
    """Returns the share of a core that a node of each cluster takes while nothing is asked of it."""

    def used(nodes: list[Daemon]) -> float:
        return mean(sum(psutil.Process(node.process.pid).cpu_times()[:2]) for node in nodes)

    before = list(map(used, clusters))
    sleep(IDLE_SECONDS)
    return [(used(nodes) - then) / IDLE_SECONDS for nodes, then in zip(clusters, before, strict=True)]


def main() -> None:
    parser = common_options(__doc__)
    parser.add_argument("--tokens", type=int, default=24, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    set_ups = (ONE, TWO_THREADS, LAYERS, TENSORS)
    columns = []
    with contextlib.ExitStack() as stack:
        clusters = [
            stack.enter_context(started(each, options, NO_STORE, daemon=TracedDaemon)) for each in set_ups
        ]
        answers: list[list[Timing]] = [[] for _ in set_ups]
        for _ in range(1 + options.rounds):  # the first warms up
            for nodes, own in zip(clusters, answers, strict=True):
                own.append(time_answer(Client(nodes[0].url), fresh_prompt(SHORT_PROMPT), options.tokens))
        for set_up, nodes, own in zip(set_ups, clusters, answers, strict=True):
            head = nodes[0].status()["deployments"][0]["stages"][0]["node"]
            traces = [node.trace() for node in sorted(nodes, key=lambda node: node.home.name != head)]
            columns.append(milliseconds(traces, own[1:], set_up is TENSORS))
        idle = idle_shares(clusters)
    print(f"{processor()}; {options.model}; ms a token, the mean over {options.rounds} answers\n")
    print(f"| | {' | '.join(each.name for each in set_ups)} |\n" + "| --- " * (1 + len(set_ups)) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.1f}' for column in columns)} |")
    print(f"| An idle node's share of a core | {' | '.join(f'{share:.1%}' for share in idle)} |")


if __name__ == "__main__":
    main()
