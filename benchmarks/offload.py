"""A mixture of experts with a budget that holds 40% of them: its tokens, memory, speed and hit rate."""

import argparse
import contextlib
import os
import re
import statistics
import tempfile
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import CORES, HOMES, processor, ring
from benchmarks.shards import whole_model
from cluster.cli.client import Client
from cluster.cli.launch import Daemon
from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from engines.batch import Batch, Save, Span, pages_for
from engines.offload.cache import ExpertCache
from engines.offload.history import Choices
from topology.state import Model

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARE = 0.4
CONTEXT = 1024
OVERHEAD = 700_000_000  # what a node may use beyond its budget: Python, torch and the other libraries
WARM_UP = "Why is the sky blue?"
QUESTIONS = (
    "Describe how a canal lock lifts a boat.",
    "Write a C function that reverses a linked list, and explain it.",
    "Schreibe einen kurzen Brief an eine Freundin über deinen Umzug.",
)


@dataclass(frozen=True)
class Run:
    texts: list[str]
    speed: float
    hit_rate: float | None = None
    disk_bytes: float = 0  # a token


class Bench:
    def __init__(self, name: str, tokens: int, homes: Path) -> None:
        self.name = name
        self.tokens = tokens
        self.homes = homes
        self.repository = ModelRepository(homes / "a" / "cache")
        self.model = ModelDescriber(self.repository, LanguageCache(self.repository)).describe(name)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)

    def prompt(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    def at(self, precision: str) -> Model:
        return replace(self.model, precision=precision)

    def cache_bytes(self, precision: str, share: float = SHARE) -> int:
        return int(share * self.model.layers * self.at(precision).cost("core").experts)

    def budget(self, precision: str, share: float = SHARE) -> int:
        cost = self.at(precision).cost("core")
        layer = cost.layer - cost.experts + pages_for(CONTEXT) * cost.page
        return cost.head + cost.working + self.model.layers * layer + self.cache_bytes(precision, share)

    @contextlib.contextmanager
    def node(self, precision: str, share: float) -> Iterator[Daemon]:
        flags = "--draft", "off", "--context", str(CONTEXT)
        budgets = [f"{-(-self.budget(precision, share) // 1024)}K"]
        with ring(f"{self.name}:{precision}", [CORES], budgets, *flags, homes=self.homes) as (node,):
            assert node.status()["deployments"][0]["offloaded"] == (share < 1)
            yield node

    def run(self, node: Daemon, after_token: Callable[[], None] = lambda: None) -> Run:
        answer(node, self.prompt(WARM_UP), self.tokens, after_token)
        read = disk_bytes(node)
        texts, speeds = zip(
            *(answer(node, self.prompt(each), self.tokens, after_token) for each in QUESTIONS), strict=True
        )
        rate = node.status()["deployments"][0]["hit_rate"]
        read = disk_bytes(node) - read
        return Run(list(texts), statistics.median(speeds), rate, read / len(QUESTIONS) / self.tokens)

    def forget(self, precision: str) -> None:
        """Takes the stored parts out of the page cache. The pages that the node has mapped stay."""
        for layer in range(self.model.layers):
            with self.repository.store(self.at(precision)).path(f"layer-{layer}").open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def flush(self, precision: str) -> None:
        """A page that has not been written to disk yet can't leave the page cache."""
        for layer in range(self.model.layers):
            with self.repository.store(self.at(precision)).path(f"layer-{layer}").open("rb") as file:
                os.fdatasync(file.fileno())

    def hit_rates(self, precision: str) -> tuple[float, float]:
        """Of the cache's eviction alone, and of LRU with as much room on the same choices."""
        model = self.at(precision)
        cache = Shadowed(self.cache_bytes(precision))
        pages = np.arange(pages_for(CONTEXT), dtype=np.int32)
        shard = whole_model(self.repository.weights(model), len(pages), cache)
        for question in (WARM_UP, *QUESTIONS):
            tokens = self.prompt(question)
            position = 0
            for _ in range(self.tokens):
                end = position + len(tokens)
                span = Span(0, position, len(tokens), pages[: pages_for(end)], 1, saves=(Save(end, 0),))
                logits = shard.logits(shard.forward(tokens, Batch((span,))))
                tokens = [int(logits.argmax())]
                position = span.end
        total = cache.hits + cache.misses
        return cache.hits / total, cache.lru_hits / total

    def accelerate(self, budget: int, tokens: int) -> float:
        """Tokens a second from transformers at bf16, with what doesn't fit the budget on disk."""
        torch.set_num_threads(len(CORES))
        model: Any = AutoModelForCausalLM.from_pretrained(
            self.name,
            dtype=torch.bfloat16,
            device_map="auto",
            max_memory={"cpu": budget},
            offload_folder=self.homes / "accelerate",
        )
        assert "disk" in model.hf_device_map.values()
        speeds = []
        for question in (WARM_UP, QUESTIONS[0]):
            clock = Clock()
            prompt = torch.tensor([self.prompt(question)])
            model.generate(
                prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=clock
            )
            speeds.append((tokens - 1) / (clock.times[-1] - clock.times[1]))  # the first is the prompt's
        return speeds[-1]


class Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Shadowed(ExpertCache):
    """It never reads ahead, and plays each choice to a plain LRU cache too."""

    prefetching = False

    def __init__(self, budget: int) -> None:
        super().__init__(budget)
        self.lru_hits = 0
        self._lru: OrderedDict[tuple[int, int], None] = OrderedDict()

    def begin(self, layer: int, choices: Choices) -> None:
        super().begin(layer, choices)
        keys = [(layer, expert) for expert in np.unique(choices).tolist()]
        self.lru_hits += sum(key in self._lru for key in keys)
        for key in keys:
            self._lru[key] = None
            self._lru.move_to_end(key)
        while len(self._lru) > self.budget // self._largest:
            self._lru.popitem(last=False)


def answer(
    node: Daemon, prompt: list[int], tokens: int, after_token: Callable[[], None] = lambda: None
) -> tuple[str, float]:
    """Its text, and its tokens a second."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    text = ""
    times = []
    for chunk in Client(node.url).stream("/v1/completions", body):
        times.append(time.perf_counter())
        text += "".join(choice["text"] for choice in chunk["choices"])
        after_token()
    return text, (tokens - 1) / (times[-1] - times[0])


def from_proc(node: Daemon, file: str, field: str) -> int:
    return int(
        re.findall(rf"^{field}:\s*(\d+)", Path(f"/proc/{node.process.pid}/{file}").read_text(), re.M)[0]
    )


def disk_bytes(node: Daemon) -> int:
    return from_proc(node, "io", "read_bytes")


def peak_bytes(node: Daemon) -> int:
    return 1024 * from_proc(node, "status", "VmHWM")


def memory_line(what: str, budget: int, peak: int) -> str:
    within = "within" if peak <= budget + OVERHEAD else "OVER"
    sizes = f"the budget of {budget / 1e6:.0f} MB and the overhead of {OVERHEAD / 1e6:.0f} MB"
    return f"Peak RSS {what}: {peak / 1e6:.0f} MB, {within} {sizes}."


def at_q4(bench: Bench) -> None:
    with bench.node("q4", share=SHARE) as node:
        bench.flush("q4")
        warm = bench.run(node)
        print(memory_line("at q4, converting included", bench.budget("q4"), peak_bytes(node)), flush=True)
    with bench.node("q4", share=1.1) as node:
        resident = bench.run(node)
        print(f"Peak RSS at q4, resident: {peak_bytes(node) / 1e6:.0f} MB.", flush=True)
    own, lru = bench.hit_rates("q4")
    print(f"Hit rate with no reading ahead: {own:.1%}, against {lru:.1%} for plain LRU.", flush=True)
    with bench.node("q4", share=SHARE) as node:
        bench.forget("q4")  # while no expert is mapped: a huge page can't leave once any of it is
        cold = bench.run(node, lambda: bench.forget("q4"))
        print(memory_line("at q4, page cache kept out", bench.budget("q4"), peak_bytes(node)))

    print("\n| At q4 | Tokens a second | Of resident | Same text | Hit rate | Read from disk a token |")
    print("| --- " * 6 + "|")
    for name, run in (("Resident", resident), ("Warm page cache", warm), ("Page cache kept out", cold)):
        rate = "" if run.hit_rate is None else f"{run.hit_rate:.1%}"
        same = "yes" if run.texts == resident.texts else "NO"
        share = run.speed / resident.speed
        read = run.disk_bytes / 1e6
        print(f"| {name} | {run.speed:.1f} | {share:.0%} | {same} | {rate} | {read:.0f} MB |", flush=True)


def at_bf16(bench: Bench) -> None:
    with bench.node("bf16", share=SHARE) as node:
        bench.flush("bf16")
        ours = bench.run(node).speed
        print("\n" + memory_line("at bf16", bench.budget("bf16"), peak_bytes(node)), flush=True)
    theirs = bench.accelerate(bench.budget("bf16"), max(2, bench.tokens // 8))
    print(
        f"At bf16, warm: {ours:.1f} tokens a second, against {theirs:.2f} for transformers with "
        f"accelerate's disk offload at the same budget: {ours / theirs:.1f}x."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MIXTURE)
    parser.add_argument("--tokens", type=int, default=96, help="in each answer")
    parser.add_argument("--only", choices=["q4", "bf16"])
    arguments = parser.parse_args()
    print(f"{arguments.model} on {len(CORES)} cores of {processor()}, holding {SHARE:.0%} of its experts\n")
    HOMES.mkdir(parents=True, exist_ok=True)
    # An empty cache, so that the peak includes converting. Not in /tmp, which may be memory itself.
    with tempfile.TemporaryDirectory(dir=HOMES) as folder:
        bench = Bench(arguments.model, arguments.tokens, Path(folder))
        for precision, measure in (("q4", at_q4), ("bf16", at_bf16)):
            if arguments.only in (None, precision):
                measure(bench)


if __name__ == "__main__":
    main()
