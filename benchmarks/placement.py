"""What a second node does to one stream, under each placement, and what the planner predicted. It needs root.

A node serves alone, and another joins: an equal, one that runs for only 5 ms in every 20, or one behind a
40 ms link. Once the plan has settled, it takes turns with a node that has stayed alone. Speculation is off.
"""

import argparse
import contextlib
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.common import CORES, HOMES, MODEL, pinned, processor
from benchmarks.delay import slow_network
from cluster.cli.client import Client, Json
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.cli.timing import fresh_prompt, time_answer

EQUAL, SLOW, FAR = "an equal", "four times slower", "behind a 40 ms link"
RUN_SECONDS, PAUSE_SECONDS, LONGEST_THROTTLE_SECONDS = 0.005, 0.015, 1800
ROUNDS = 15
FAR_PORTS = (7001, 7002)  # in a network namespace of their own


@contextlib.contextmanager
def throttled(daemon: Daemon) -> Iterator[None]:
    done, deadline = threading.Event(), time.monotonic() + LONGEST_THROTTLE_SECONDS

    def pulse() -> None:
        while not done.is_set() and time.monotonic() < deadline:
            start = time.monotonic()
            time.sleep(RUN_SECONDS)
            daemon.process.send_signal(signal.SIGSTOP)
            # A sleep overruns, so the pause follows the time that it really ran.
            time.sleep((time.monotonic() - start) * PAUSE_SECONDS / RUN_SECONDS)
            daemon.process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=pulse)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def settled(node: Daemon, placement: str) -> Json | None:
    """The deployment, once the second node is in it or left out for good, and no layers are being copied."""
    found = node.status()["deployments"][0]
    out = placement == "auto" and any("fits without it" in each["reason"] for each in found["left_out"])
    little = any("too little" in each["reason"] for each in found["left_out"])
    used = sum(len(stage["members"]) for stage in found["stages"])
    return found if found["covered"] and (used == 2 or out or little) else None


def timed(nodes: list[Daemon], tokens: int) -> list[tuple[float, float]]:
    """Each one's tokens a second, as predicted before the run and as an HTTP client saw them."""
    predicted = [node.status()["deployments"][0]["predicted_tokens_per_second"] for node in nodes]
    rounds = [
        [time_answer(Client(node.url), fresh_prompt(8), tokens).decode_speed for node in nodes]
        for _ in range(1 + ROUNDS)
    ]
    return list(zip(predicted, map(median, zip(*rounds[1:], strict=True)), strict=True))


def row(second: str, placement: str, model: str, tokens: int) -> str:
    common = (*LOOPBACK, "--no-mdns", "--threads", "1", "--memory", "6G")
    common += ("--placement", placement, "--draft", "off")
    with contextlib.ExitStack() as stack:
        if second == FAR:
            network = stack.enter_context(slow_network(0.040))
            for port in FAR_PORTS:
                network.delay_port(port)

        def start(index: int, key: str, port: int, *flags: str) -> Daemon:
            name = "ab"[index]
            flags += ("--name", name, "--key", key, "--peer-port", str(port))
            return stack.enter_context(Daemon(HOMES / name, *common, *flags, prefix=pinned([CORES[index]])))

        key, ports = secrets.token_hex(16), FAR_PORTS if second == FAR else (0, 0)
        (lone := start(0, secrets.token_hex(16), 0, "--model", model)).wait_ready(1, seconds=3600)
        (a := start(0, key, ports[0], "--model", model)).wait_ready(1, seconds=3600)
        b = start(1, key, ports[1], "--peer", a.peer_address)
        if second == SLOW:
            stack.enter_context(throttled(b))
        plan = b.wait(lambda: settled(a, placement), "the plan to settle", 3600)
        (expected_alone, alone), (expected, joined) = timed([lone, a], tokens)
    layers = ", ".join(f"{stage['node']} {stage['end'] - stage['start']}" for stage in plan["stages"])
    why = "".join(f"; not {each['node']}: {each['reason']}" for each in plan["left_out"])
    return (
        f"| {second} | `{placement}` | {alone:.1f} | {expected_alone / alone - 1:+.0%} "
        f"| {joined:.1f} | {expected / joined - 1:+.0%} | {joined / alone:.2f}x | {layers}{why} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"{MODEL}:q4")
    parser.add_argument("--tokens", type=int, default=12, help="in each answer")
    parser.add_argument("--only", choices=("equal", "slow", "far"))
    parser.add_argument("--placements", nargs="+", choices=("memory", "auto"), default=("memory", "auto"))
    arguments = parser.parse_args()
    print(f"{processor()}; {arguments.model}, a core each; one stream's tokens a second\n")
    print("| Second node | Placement | Alone | Prediction | Joined | Prediction | Joined to alone | Layers |")
    print("| --- " * 8 + "|")
    # The distant node comes last, since by then both nodes have the weights: it can't reach the hub.
    for name, second in (("equal", EQUAL), ("slow", SLOW), ("far", FAR)):
        for placement in arguments.placements if arguments.only in (None, name) else ():
            print(row(second, placement, arguments.model, arguments.tokens), flush=True)


if __name__ == "__main__":
    main()
