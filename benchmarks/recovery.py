"""How long an answer pauses when a stage is lost. It needs root, for network namespaces."""

import contextlib
import itertools
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, time_answer
from tests.support.cluster import Cluster, Node
from tests.support.hub import REPO, Hub
from tests.support.models import hub_folder
from tests.support.network import Network

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
TOKENS, FAULT_AT = 120, 60
SAMPLING = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.9, "seed": 11}}


@contextlib.contextmanager
def covered_ring(folder: Path) -> Iterator[tuple[Cluster, Callable[[str], Node]]]:
    """Three hosts with their own homes and hub caches. Each one's hub stops once they are covered."""
    with Network() as network, Cluster(folder) as cluster:
        hosts, hubs = {name: network.host() for name in "abc"}, {}

        def start(name: str, *flags: str) -> Node:
            environment = hubs[name].environment(folder / f"hub-{name}")
            return network.start(
                cluster, name, "--memory", "3G", *flags, host=hosts[name], environment=environment
            )

        with contextlib.ExitStack() as stack:
            for name, host in hosts.items():
                with host.entered():
                    hubs[name] = stack.enter_context(Hub(hub_folder(MODEL)))
            start("a"), start("b"), start("c", "--model", REPO).wait_covered(3)
        yield cluster, start


def answer(node: Node, sampling: dict, fault: Callable[[], None] = lambda: None) -> tuple[str, float, int]:
    """The text, the longest pause in it, and the tokens that there were at the fault."""
    body = {"messages": QUESTION, "max_tokens": TOKENS, "ignore_eos": True, **sampling}
    pieces, times = [], []
    with node.host.entered():
        for chunk in Client(node.url).stream("/v1/chat/completions", body):
            pieces += [choice["delta"].get("content", "") for choice in chunk["choices"]]
            times.append(time.perf_counter())
            if len(times) == FAULT_AT:
                fault()
    pause = max(later - earlier for earlier, later in itertools.pairwise(times))
    return "".join(pieces), pause, chunk["usage"]["prompt_tokens"] + FAULT_AT


def main() -> None:
    faults = {
        "SIGKILL": lambda node: node.process.kill(),
        "frozen": lambda node: node.process.send_signal(signal.SIGSTOP),
        "link cut": lambda node: node.host.drop('iifname "eth0"'),
    }
    print(
        "| Fault | Stage | Sampling | Same text | Pause, s | Reading as many tokens, s |\n"
        + "| --- " * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder, covered_ring(Path(folder)) as (cluster, start):
        expected = {name: answer(cluster["a"], sampling)[0] for name, sampling in SAMPLING.items()}
        for fault, strike in faults.items():
            for place, stage in enumerate(["head", "middle", "last"]):
                for name, sampling in SAMPLING.items():
                    ring = [each["node"] for each in cluster["a"].wait_covered(3)["stages"]]
                    entry, victim = cluster[ring[place - 1]], cluster[ring[place]]
                    text, pause, tokens = answer(entry, sampling, lambda: strike(victim))  # noqa: B023 (called at once)
                    with entry.host.entered():
                        rereading = time_answer(
                            Client(entry.url), fresh_prompt(tokens), 1
                        ).first_token_seconds
                    print(
                        f"| {fault} | {stage} | {name} | {text == expected[name]} | {pause:.2f} | {rereading:.2f} |",
                        flush=True,
                    )
                    # All start afresh: a node that has been lost several times is kept waiting, by design.
                    for each in "abc":
                        cluster[each].process.kill()
                        cluster[each].process.wait()
                    victim.host.drop()
                    for each in "abc":
                        start(each)


if __name__ == "__main__":
    main()
