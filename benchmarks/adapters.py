"""Eight streams over four LoRA adapters against the base model, and resident memory over 1,000 mixes."""

import argparse
import contextlib
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.common import CORES, HOMES, MODEL, processor, ring
from cluster.cli.client import Client
from cluster.cli.launch import Daemon
from cluster.cli.timing import fresh_prompt, time_answer
from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, STREAMS = 16, 8
MIXED_ADAPTERS = 10  # they have 1,023 subsets


def write_adapters(root: Path, model: str, count: int) -> list[Path]:
    """Random ones on all linear layers, in f32 as PEFT saves them."""
    repository = ModelRepository(root / "cache")
    config = repository.engine(ModelDescriber(repository, LanguageCache(repository)).describe(model)).config
    folders = [root / f"adapter-{number}" for number in range(count)]
    for folder in folders:
        tensors = {}
        for layer, sites in enumerate(config.lora_sites):
            for name, site in sites.items():
                if name not in ("self_attn.qkv_proj", "mlp.gate_up_proj"):
                    at = f"base_model.model.model.layers.{layer}.{name}"
                    tensors[f"{at}.lora_A.weight"] = 0.01 * torch.randn(RANK, site.inputs)
                    tensors[f"{at}.lora_B.weight"] = 0.01 * torch.randn(site.outputs, RANK)
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    return folders


@contextlib.contextmanager
def serving(model: str, count: int, homes: Path) -> Iterator[tuple[list[Daemon], list[str]]]:
    """Two nodes with a core each, and the names of their adapters."""
    with (
        tempfile.TemporaryDirectory() as root,
        ring(f"{model}:q4", [CORES[:1], CORES[-1:]], ["6G", "6G"], "--draft", "off", homes=homes) as nodes,
    ):
        folders = write_adapters(Path(root), model, count)
        for folder in folders:
            Client(nodes[0].url).post("/cluster/adapters/load", {"name": folder.name, "source": str(folder)})
        try:
            yield nodes, [folder.name for folder in folders]
        finally:
            for folder in folders:
                Client(nodes[0].url).post("/cluster/adapters/unload", {"name": folder.name})
            nodes[0].wait(lambda: not any(homes.glob("*/cache/adapters-*/*")), "the copies to be deleted")


def speed(client: Client, models: Sequence[str], tokens: int) -> float:
    """Tokens a second, from the first request to the last token."""
    with ThreadPoolExecutor(len(models)) as pool:
        timings = list(
            pool.map(lambda model: time_answer(client, fresh_prompt(16), tokens, model=model), models)
        )
    return sum(t.tokens for t in timings) / (max(t.last for t in timings) - min(t.sent for t in timings))


def measure_speed(model: str, rounds: int, tokens: int, homes: Path) -> None:
    with serving(model, 4, homes) as (nodes, names):
        client = Client(nodes[0].url)
        loads = {
            "The base model": [""] * STREAMS,
            "One adapter": names[:1] * STREAMS,
            "Four adapters": names * (STREAMS // 4),
        }
        speed(client, names, 4)
        results = [[speed(client, models, tokens) for models in loads.values()] for _ in range(rounds)]
    print(f"{processor()}; {model}:q4 on two nodes; {STREAMS} streams of {tokens} tokens; median (range)\n")
    print("| Streams use | Tokens a second | Of the base's, in the same round |\n| --- | --- | --- |")
    for column, label in enumerate(loads):
        own, shares = [row[column] for row in results], [row[column] / row[0] for row in results]
        print(
            f"| {label} | {median(own):.1f} ({min(own):.1f}-{max(own):.1f}) "
            f"| {median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%}) |"
        )


def measure_memory(mixes: int, homes: Path) -> None:
    """Each request mixes another subset of the adapters. None fills a KV page, so none is cached."""
    with serving(SMALL_MODEL, MIXED_ADAPTERS, homes) as (nodes, names):
        client, seen = Client(nodes[0].url), set()

        def ask(subset: int) -> None:
            chosen = [name for bit, name in enumerate(names) if subset >> bit & 1]
            body = {"prompt": fresh_prompt(2), "max_tokens": 2, "experts": chosen, "top_experts": len(chosen)}
            seen.add(frozenset(map(tuple, client.post("/v1/completions", body)["expert"])))

        def report() -> None:
            sizes = (psutil.Process(node.process.pid).memory_info().rss for node in nodes)
            print(f"| {len(seen)} | {' | '.join(f'{size / 1e6:.1f} MB' for size in sizes)} |")

        everything = 2**MIXED_ADAPTERS - 1
        subsets = [everything, *random.Random(0).sample(range(1, everything), mixes - 1)]
        print(f"\n{SMALL_MODEL}:q4 with {MIXED_ADAPTERS} adapters\n")
        print("| Different mixes so far | Node a's RSS | Node b's RSS |\n| --- | --- | --- |")
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(ask, [everything] * 4 * STREAMS))
            report()
            for start in range(0, mixes, step := -(-mixes // 4)):
                list(pool.map(ask, subsets[start : start + step]))
                report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="0 skips the speed")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument(
        "--mixes", type=int, default=1000, help=f"under {2**MIXED_ADAPTERS}; 0 skips the memory"
    )
    parser.add_argument("--homes", type=Path, default=HOMES, help="where the nodes keep their weights")
    arguments = parser.parse_args()
    if arguments.rounds:
        measure_speed(arguments.model, arguments.rounds, arguments.tokens, arguments.homes)
    if arguments.mixes:
        measure_memory(arguments.mixes, arguments.homes)


if __name__ == "__main__":
    main()
