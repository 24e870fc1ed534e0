"""Two nodes with budgets of 3:1 and empty caches: what each is given, and its peak RSS."""

import re
import tempfile
from pathlib import Path

from benchmarks.common import CORES, MODEL, ring
from cluster.cli.client import Client
from cluster.cli.timing import fresh_prompt, time_answer
from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from topology.settling import settle

BUDGETS = ["6G", "2G"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        repository = ModelRepository(Path(folder))
        describer = ModelDescriber(repository, LanguageCache(repository))
        cost = settle([], describer.describe(f"{MODEL}:q4")).cost("core")
        with ring(f"{MODEL}:q4", [CORES[:1], CORES[-1:]], BUDGETS, homes=Path(folder)) as nodes:
            for node in nodes:
                time_answer(Client(node.url), fresh_prompt(512), 64)
            (deployment,) = nodes[0].status()["deployments"]
            pages = deployment["pages"]["used"] + deployment["pages"]["cached"]
            print(
                "| Budget | Layers | Planned | Weights | KV in use | Peak RSS | RSS beyond weights and KV |"
            )
            print("| --- " * 7 + "|")
            for node, budget, stage in zip(nodes, BUDGETS, deployment["stages"], strict=True):
                layers = stage["end"] - stage["start"]
                weights, kv = (
                    layers * cost.layer + cost.head * (stage["start"] == 0),
                    layers * pages * cost.page,
                )
                peak = 1024 * int(
                    re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[0]
                )
                sizes = (
                    f"{size / 1e6:.0f} MB"
                    for size in (stage["memory"], weights, kv, peak, peak - weights - kv)
                )
                print(f"| {budget} | {layers} | {' | '.join(sizes)} |")


if __name__ == "__main__":
    main()
