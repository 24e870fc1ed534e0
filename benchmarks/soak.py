"""1,000 requests from 16 clients while nodes are killed and restarted; then five minutes of long prompts."""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from statistics import mean

import psutil

from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, time_answer
from tests.support.cluster import Cluster, Node
from tests.support.hub import REPO, Hub
from tests.support.models import hub_folder

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = ["rivers", "chess", "bread", "owls", "trains", "glass", "winter", "music", "maps", "bees"]
FORMS = [
    "Name three facts about {}.",
    "Write a line of verse on {}.",
    "What is hard about {}?",
    "Define {}.",
    "Why {}?",
]
REQUESTS, CLIENTS, KILLS, TOKENS = 1000, 16, 20, 24
FLAGS = ("--memory", "3G", "--context", "1024")


def ask(node: Node, question: tuple[str, int]) -> str:
    text, seed = question
    body = {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": TOKENS,
        "temperature": 0.8 * seed,
        "seed": seed,
    }
    chunks = Client(node.url).stream("/v1/chat/completions", body)
    return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])


def soak(cluster: Cluster, restart: Callable[..., Node]) -> None:
    entry, rng = cluster["a"], random.Random(0)
    questions = [(form.format(topic), seed) for form in FORMS for topic in TOPICS for seed in (0, 1)]
    solo = {question: ask(entry, question) for question in questions}
    process, memory, results, interrupted, leaks = psutil.Process(entry.process.pid), [], [], 0, 0
    start = time.monotonic()

    def idle() -> dict | None:
        deployment = entry.deployment()
        return deployment if deployment["state"] == "ready" and not deployment["active_requests"] else None

    with ThreadPoolExecutor(CLIENTS) as pool:
        # Each round's requests are under way when a stage is killed, and the next waits for it to be back.
        for _ in range(KILLS):
            batch = [
                pool.submit(lambda q: ask(entry, q) == solo[q], q)
                for q in rng.choices(questions, k=REQUESTS // KILLS)
            ]
            for _ in itertools.islice(as_completed(batch), rng.randint(1, len(batch) - CLIENTS)):
                pass
            cluster[victim := rng.choice("bc")].process.kill()
            interrupted += min(CLIENTS, sum(not result.done() for result in batch))
            cluster[victim].process.wait()
            results += wait(batch).done
            leaks += entry.wait(idle, "the head to rest")["pages"]["used"] > 0
            restart(victim, fresh_identity=True)
            entry.wait_covered(3)
            info = process.memory_info()
            memory.append(
                info.rss - info.shared
            )  # without mapped weights, which follow the node's share of layers
    failed = [result.exception() for result in results if result.exception()]
    different = sum(not result.result() for result in results if not result.exception())
    first, last = (mean(tenth) / 1e6 for tenth in (memory[: KILLS // 10], memory[-KILLS // 10 :]))
    print(
        f"{len(results)} requests in {time.monotonic() - start:.0f} s; {KILLS} kills cut into {interrupted} of them"
    )
    print(
        f"failed: {len(failed)} {failed[:1]}; unlike their solo run: {different}; rounds that leaked pages: {leaks}"
    )
    print(f"the entry node's memory: {first:.0f} MB in the first tenth, {last:.0f} MB in the last")
    print(f"round by round: {[round(size / 1e6) for size in memory]}", flush=True)


def saturate(cluster: Cluster, seconds: float) -> None:
    nodes = [cluster[name] for name in "abc"]
    plan, losses = nodes[0].wait_covered(3)["plan"], sum(node.log.count("was lost") for node in nodes)
    deadline = time.monotonic() + seconds

    def prompts(node: Node) -> int:
        count = 0
        while time.monotonic() < deadline:
            count += time_answer(Client(node.url), fresh_prompt(1000), 1).prompt_tokens
        return count

    psutil.cpu_percent()
    with ThreadPoolExecutor(6) as pool:
        tokens = sum(pool.map(prompts, nodes * 2))
    print(f"{tokens} prompt tokens in {seconds:.0f} s, with the cores {psutil.cpu_percent():.0f}% busy")
    lost = sum(node.log.count("was lost") for node in nodes) - losses
    print(
        f"nodes declared lost: {lost}; the same plan throughout: {nodes[0].deployment()['plan'] == plan}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy-seconds", type=float, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Cluster(folder := Path(name)) as cluster:

        def start(name: str, *flags: str, fresh_identity: bool = False) -> Node:
            if (
                fresh_identity
            ):  # or it would be kept out as a flapping node, and later kills would hit nothing
                (folder / name / "identities/0.json").unlink(missing_ok=True)
            environment = hub.environment(folder / f"hub-{name}")
            return cluster.start(name, *FLAGS, *flags, join=name != "a" and "a", environment=environment)

        with Hub(hub_folder(MODEL)) as hub:
            start("a"), start("b"), start("c", "--model", REPO).wait_covered(3)
        soak(cluster, start)
        saturate(cluster, arguments.busy_seconds)


if __name__ == "__main__":
    main()
