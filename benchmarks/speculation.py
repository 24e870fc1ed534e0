"""What speculative decoding gives, against the same cluster with `--draft off`. docs/performance.md has the method."""

import argparse
import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

from benchmarks.common import CORES, MODEL, processor, ratio, ring
from benchmarks.delay import slow_network
from benchmarks.prompts import CHATS, EDITS
from cluster.cli.client import Client
from cluster.cli.launch import Daemon

DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_SPAN = "import cluster.ring.head.speculation.speculator as s; s.FOLLOW_ON = False"
FLAGS = ("--context", "1024", "--kv-disk", "0")
NO_REPEATS = {"repetition_penalty": 10, "ignore_eos": True}  # hardly a token comes twice


@dataclass(frozen=True)
class Work:
    label: str
    prompts: list[str]
    tokens: int
    clusters: tuple[str, ...]
    settings: dict = field(default_factory=dict)
    streams: int = 1
    delayed: bool = False


EDITING = [f"{instruction}\n\n{text}" for instruction, text in EDITS]
WORKS = {
    "edit": Work("Editing or quoting", EDITING, 200, ("ngram", "ngram, one span")),
    "chat": Work("Open chat", CHATS, 96, ("ngram", "draft", "draft, one span")),
    "sampled": Work("Open chat at temperature 0.7", CHATS, 48, ("draft",), {"temperature": 0.7, "seed": 1}),
    "worst": Work("No repeats (`repetition_penalty` 10)", CHATS, 48, ("ngram", "draft"), NO_REPEATS),
    "crowd": Work(
        "8 streams of chat", (CHATS * 2)[:16], 96, ("ngram", "draft"), {"ignore_eos": True}, streams=8
    ),
    "editors": Work("4 streams of editing", EDITING[:12], 200, ("ngram",), streams=4),
    "delay": Work("Open chat, delayed", CHATS, 96, ("draft", "draft, one span"), delayed=True),
    "delayed-edit": Work("Editing, delayed", EDITING, 200, ("ngram", "ngram, one span"), delayed=True),
}


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first: float
    last: float


def ask(node: Daemon, prompt: str, work: Work) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": work.tokens, "temperature": 0}
    text, times = "", []
    for chunk in Client(node.url).stream("/v1/chat/completions", body | work.settings):
        if new := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
            text += new
            times.append(time.perf_counter())
    return Answer(text, chunk["usage"]["completion_tokens"], times[0], time.perf_counter())


def draft_counts(node: Daemon) -> tuple[int, int]:
    deployment = node.status()["deployments"][0]
    return deployment["guessed"], deployment["accepted"]


def measure(work: Work, heads: dict[str, Daemon]) -> None:
    """The clusters take turns prompt by prompt, so that they see the same machine."""
    names = ["off", *work.clusters]
    speeds: dict[str, list[float]] = {name: [] for name in names}
    before, texts = {name: draft_counts(heads[name]) for name in names}, {name: [] for name in names}
    for start in range(0, len(work.prompts), work.streams):
        for name in names[:: -1 if start // work.streams % 2 else 1]:
            some = work.prompts[start : start + work.streams]
            with ThreadPoolExecutor(work.streams) as pool:
                answers = list(pool.map(ask, [heads[name]] * len(some), some, [work] * len(some)))
            seconds = max(answer.last for answer in answers) - min(answer.first for answer in answers)
            speeds[name].append(sum(answer.tokens - 1 for answer in answers) / seconds)
            texts[name] += [answer.text for answer in answers]
    for name in work.clusters:
        assert texts[name] == texts["off"], f"{name} changed an answer"
        sent, held = (now - then for now, then in zip(draft_counts(heads[name]), before[name], strict=True))
        medians = (f"{median(speeds[each]):.1f}" for each in ("off", name))
        gain = ratio(speeds[name], speeds["off"])
        cells = (work.label, name, str(len(speeds[name])), *medians, gain, f"{held} of {sent}")
        print(f"| {' | '.join(cells)} |", flush=True)
    if work.prompts[0] in EDITING:
        copied = sum(
            answer.strip() in prompt for prompt, answer in zip(work.prompts, texts["off"], strict=True)
        )
        print(f"{copied} of {len(work.prompts)} answers only repeat their input")


def start(stack: contextlib.ExitStack, name: str, draft: str) -> list[Daemon]:
    os.environ.pop("PYTHONPATH", None)
    if name.endswith("one span"):
        os.environ["PYTHONPATH"] = folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "sitecustomize.py").write_text(ONE_SPAN)
    flag = draft if name.startswith("draft") else name.partition(",")[0]
    nodes = stack.enter_context(
        ring(f"{MODEL}:q4", [CORES[:1], CORES[1:2]], ["2G", "2G"], "--draft", flag, *FLAGS)
    )
    first = nodes[0].status()["deployments"][0]["stages"][0]["node"]
    nodes.sort(key=lambda node: node.home.name != first)
    nodes[0].wait(lambda: flag != draft or " drafts for " in nodes[0].log, "the draft")
    ask(nodes[0], "Count to ten, and then say hello in five languages.", Work("warm-up", [], 48, ()))
    return nodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--round-trip", type=float, default=40, help="of the delayed link, in ms")
    parser.add_argument("--tokens", type=int, help="the most in an answer, in place of each row's own")
    arguments = parser.parse_args()
    works = [work for name, work in WORKS.items() if name in arguments.only]
    works = [replace(work, tokens=arguments.tokens or work.tokens) for work in works]
    for model in (MODEL, arguments.draft.partition(":")[0]):
        snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    with contextlib.ExitStack() as stack:
        network = (
            stack.enter_context(slow_network(arguments.round_trip / 1000)) if works[-1].delayed else None
        )
        names = dict.fromkeys(["off", *(name for work in works for name in work.clusters)])
        clusters = {name: start(stack, name, arguments.draft) for name in names}
        print(f"{processor()}; tokens a second\n")
        print("| Work | Drafts | Pairs | Without | With | Ratio | Accepted |\n" + "| --- " * 7 + "|")
        for work in works:
            if network and work.delayed:
                network.delay(*(node for nodes in clusters.values() for node in nodes))
            measure(work, {name: nodes[0] for name, nodes in clusters.items()})


if __name__ == "__main__":
    main()
