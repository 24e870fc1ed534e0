"""Ordinary requests to three nodes, while nodes are killed and frozen and other clients send costly inputs.

Each node has 2 GiB of memory and a soft limit of 256 files. It runs on Linux.
"""

import argparse
import contextlib
import http.client
import itertools
import random
import re
import resource
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from statistics import median, quantiles

import psutil

from benchmarks.tiny import tiny_with_real_tokenizer
from cluster.cli.client import Client
from tests.support import costly, forked
from tests.support.cluster import Cluster, Node, patched

TOPICS = ["rivers", "chess", "bread", "owls", "trains", "glass", "winter", "music", "maps", "bees"]
FORMS = ["Name three facts about {}.", "Write a line of verse on {}.", "Define {}.", "Why {}?"]
KINDS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "top_p": 0.95, "seed": 1},
    "json": {"temperature": 0, "response_format": {"type": "json_object"}},
}
CLIENTS = 8
TOKENS = 16
CONTEXT = 4096
FREEZE_SECONDS = 7  # long enough to be declared lost
ENTRY = "a"  # a request can't outlive its entry node, so this one is frozen but never killed
MEMORY = {"a": "200M", "b": "300M", "c": "250M"}

Question = tuple[str, str]  # its text and its kind


def ask(node: Node, question: Question) -> str:
    text, kind = question
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS, **KINDS[kind]}
    chunks = Client(node.url).stream(costly.CHAT, body)
    return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])


def answered(path: str, body: bytes, clients: int) -> Callable[[str], Iterable[int]]:
    def send(url: str) -> Iterable[int]:
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(costly.send(url, path, body)) for _ in range(clients)]
            return [costly.reply_on(each)[0] for each in sockets]

    return send


def abandoned(connect: Callable[[str], contextlib.AbstractContextManager], clients: int) -> Callable:
    def send(url: str) -> Iterable[str]:
        with contextlib.ExitStack() as stack:
            for _ in range(clients):
                stack.enter_context(connect(url))
            time.sleep(2)
        return ["hung up"] * clients

    return send


def costly_clients() -> list[dict[str, Callable[[str], Iterable]]]:
    """What each of three clients sends, in turn. Those that fill the queue don't overlap, or 429 would be right."""
    schema = costly.slow_schema()
    long_prompt = costly.encoded({"prompt": [7] * (CONTEXT - 8), "n": 16, "max_tokens": 1})
    return [
        {
            "300 requests": answered(
                "/v1/completions", costly.encoded({"prompt": "hi", "max_tokens": 1}), 300
            ),
            "48,000 biases": answered("/v1/completions", costly.many_biases(), 1),
            "16 samples of a full context": answered("/v1/completions", long_prompt, 1),
        },
        {
            "empty lists": answered("/v1/completions", costly.empty_lists(), 5),
            "silent connections": abandoned(costly.connect, 1100),
            "stalled uploads": abandoned(costly.stalled_upload, 200),
        },
        {
            "abandoned schemas": abandoned(lambda url: costly.send(url, costly.CHAT, schema), 6),
            "awaited schema": answered(costly.CHAT, schema, 1),
            "emoji chats": answered(costly.CHAT, costly.emoji_chat(), 6),
            "emoji to tokenize": answered("/tokenize", costly.encoded({"text": costly.EMOJI}), 1),
        },
    ]


class Soak:
    def __init__(self, cluster: Cluster, model: Path) -> None:
        self.cluster = cluster
        self.stopping = threading.Event()
        self.round = 0
        self.downs = dict.fromkeys(MEMORY, 0)  # odd while the node is down
        self.log_lengths = Counter[Node]()
        self.faults = Counter[str]()
        self.wrongly_lost: list[str] = []
        self.costly_replies: dict[str, Counter] = defaultdict(Counter)
        self.health_seconds: list[float] = []
        self.health_failures: list[OSError] = []
        self.entry_memory: dict[int, list[int]] = defaultdict(list)  # by round
        self.peak_memory = 0
        self.start(ENTRY, "--model", str(model))
        self.entry = cluster[ENTRY]
        for name in MEMORY.keys() - {ENTRY}:
            self.start(name)
        self.entry.wait_covered(3)

    def start(self, name: str, *flags: str) -> None:
        hard_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        environment = patched("limits", HARD_FILES=str(hard_files))
        join = None if name == ENTRY else ENTRY
        node = self.cluster.start(name, "--memory", MEMORY[name], *flags, join=join, environment=environment)
        node.wait(lambda: node.url, "the node to serve")

    @contextlib.contextmanager
    def down(self, name: str):
        self.downs[name] += 1
        yield
        self.downs[name] += 1

    def restart(self, name: str) -> None:
        """The node gets a new identity. Otherwise it would be kept out as flapping, and later faults would miss."""
        self.cluster[name].process.wait()
        (self.cluster[name].home / "identities/0.json").unlink()
        self.start(name)

    def stages(self) -> list[str]:
        ready = [each for each in self.entry.status()["deployments"] if each["state"] == "ready"]
        return [stage["node"] for stage in ready[0]["stages"]] if ready else []

    def strike(self, name: str, fault: str) -> None:
        node = self.cluster[name]
        with self.down(name):
            if fault == "kill":
                node.process.kill()
                node.process.wait()
                self.check_logs(name)
                self.restart(name)
            else:
                node.process.send_signal(signal.SIGSTOP)
                time.sleep(FREEZE_SECONDS)
                node.process.send_signal(signal.SIGCONT)

    def recover(self, name: str, thawed: bool) -> None:
        """Waits for all to see each other. A thawed node is on probation, so it then makes way for a new one."""
        self.entry.wait(lambda: all(len(self.cluster[each].alive()) == 3 for each in MEMORY), "all to meet")
        self.check_logs(name)
        if thawed and name != ENTRY:
            with self.down(name):
                self.cluster[name].stop()
                self.check_logs(name)
                self.restart(name)
        self.entry.wait(lambda: MEMORY.keys() - {ENTRY} <= set(self.stages()), "both peers to be stages")
        self.check_logs(name)

    def check_logs(self, victim: str) -> None:
        for name in MEMORY:
            node = self.cluster[name]
            log = node.log
            for line in log[self.log_lengths[node] :].splitlines():
                lost = re.search(r"Node (\S+) was lost: ", line)
                if lost and lost[1] != victim:
                    self.wrongly_lost.append(f"round {self.round}, {victim} struck; {name} says: {line}")
            self.log_lengths[node] = len(log)

    def send_costly(self, inputs: dict[str, Callable[[str], Iterable]], rng: random.Random) -> None:
        for label, send in itertools.cycle(inputs.items()):
            if self.stopping.wait(1):
                return
            name = rng.choice([ENTRY, *MEMORY])
            if self.downs[name] % 2 == 0:
                try:
                    self.costly_replies[label].update(send(self.cluster[name].url))
                except (OSError, http.client.HTTPException):
                    self.costly_replies[label]["connection broke"] += 1

    def watch(self, name: str) -> None:
        """Times `/health` and reads the memory of a node and its sandboxes, while it is up."""
        while not self.stopping.wait(0.25):
            downs = self.downs[name]
            if downs % 2:
                continue
            node = self.cluster[name]
            start = time.monotonic()
            try:
                assert node.call("/health")[0] == 200
            except OSError as error:
                if self.downs[name] == downs:
                    self.health_failures.append(error)
            if self.downs[name] == downs:
                self.health_seconds.append(time.monotonic() - start)
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(node.process.pid)
                memory = sum(each.memory_info().rss for each in [process, *process.children()])
                self.peak_memory = max(self.peak_memory, memory)
                if name == ENTRY:
                    self.entry_memory[self.round].append(memory)

    def run(self, requests: int, faults: int) -> list[Future[bool]]:
        """Each round has one fault. Half of its requests meet the fault, and half the node's return."""
        rng = random.Random(0)
        questions = [(form.format(topic), kind) for form in FORMS for topic in TOPICS for kind in KINDS]
        solo = {question: ask(self.entry, question) for question in questions}
        results = []

        def submit(count: int) -> list[Future[bool]]:
            chosen = rng.choices(questions, k=count)
            batch = [
                clients.submit(lambda each: ask(self.entry, each) == solo[each], each) for each in chosen
            ]
            results.extend(batch)
            return batch

        with (
            ThreadPoolExecutor(CLIENTS) as clients,
            ThreadPoolExecutor(6) as others,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(self.stopping.set)
            chores = [others.submit(self.watch, name) for name in MEMORY]
            for seed, inputs in enumerate(costly_clients()):
                chores.append(others.submit(self.send_costly, inputs, random.Random(seed)))
            per_round = requests // faults
            for self.round in range(faults):
                fault = rng.choice(["kill", "freeze"])
                name = rng.choice([*"bcbc", ENTRY] if fault == "freeze" else "bc")
                batch = submit(per_round // 2)
                for _ in itertools.islice(as_completed(batch), rng.randint(1, len(batch) // 2)):
                    pass
                stages = self.stages()
                role = (
                    "the entry node"
                    if name == ENTRY
                    else "the head"
                    if stages[:1] == [name]
                    else "another stage"
                )
                self.faults[f"{fault} of {role}"] += 1
                self.strike(name, fault)
                batch += submit(per_round - per_round // 2)
                self.recover(name, thawed=fault == "freeze")
                wait(batch)
                print(f"round {self.round + 1}: {fault} of {name}", flush=True)
        for chore in chores:
            chore.result()
        return results

    def report(self, results: list[Future[bool]], seconds: float) -> None:
        failed = Counter(str(result.exception()) for result in results if result.exception())
        different = sum(not result.result() for result in results if not result.exception())
        print(f"{len(results)} ordinary requests in {seconds:.0f} s, through {dict(self.faults)}")
        print(f"failed: {failed.total()} {dict(failed)}; unlike their solo run: {different}")
        print(f"healthy nodes declared lost: {len(self.wrongly_lost)}", *self.wrongly_lost, sep="\n")
        health = self.health_seconds
        print(
            f"/health, {len(health)} calls: median {median(health):.3f} s, 99% within "
            f"{quantiles(health, n=100)[-1]:.2f} s, slowest {max(health):.2f} s; failed: {self.health_failures}"
        )
        tenths = defaultdict(list)
        for number, samples in self.entry_memory.items():
            tenths[10 * number // (self.round + 1)] += samples
        medians = [int(median(samples)) >> 20 for samples in tenths.values()]
        print(f"the entry node with its sandboxes, median MiB in each tenth of the run: {medians}")
        print(f"the most that any node took: {self.peak_memory >> 20} MiB")
        for label, replies in self.costly_replies.items():
            print(f"{label}: {dict(replies)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=100)
    arguments = parser.parse_args()
    hard_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_files, 8192), hard_files))  # for the clients
    forked.prepare()  # a hundred restarts would otherwise be spent importing torch
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name), show_logs=False) as cluster:
        soak = Soak(cluster, tiny_with_real_tokenizer(Path(name) / "tiny", CONTEXT, layers=6))
        start = time.monotonic()
        results = soak.run(arguments.requests, arguments.faults)
        soak.report(results, time.monotonic() - start)


if __name__ == "__main__":
    main()
