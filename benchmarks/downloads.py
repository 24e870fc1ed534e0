"""Loads from a stand-in hub on loopback, with 40 ms of delay on each request and with none.

A load here is the look-up, the headers, and every part downloaded, converted to q4, stored and mapped.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from huggingface_hub import constants

from cluster.models.folder import Folder
from cluster.models.repository import ModelRepository
from engines.formats.checkpoint import Safetensors
from engines.interface import shard_parts
from tests.support import shapes
from tests.support.hub import REPO, Hub
from tests.support.models import tiny_config
from tests.support.records import describe
from topology.settling import settle

DELAY_SECONDS = 0.04
MODELS = {  # layers, width, MLP width, heads, KV heads, vocabulary
    "SmolLM2-135M": (30, 576, 1536, 9, 3, 49152),
    "Llama 3 70B, an eighth as wide": (80, 1024, 3584, 8, 1, 16032),
}
SETTINGS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def serve(folder: Path, pipe: Connection) -> None:
    """Runs the hub in a process of its own. Each delay that it is sent is answered by the requests since the last."""
    with Hub(folder) as hub:
        pipe.send(hub.url)
        for delay in iter(pipe.recv, None):
            hub.delay = delay
            requests = hub.requests
            hub.requests = 0
            pipe.send(requests)


def time_load(root: Path) -> float:
    with tempfile.TemporaryDirectory(dir=root) as cache:
        start = time.perf_counter()
        repository = ModelRepository(Path(cache))
        model = settle([], describe(repository, f"{REPO}:q4"))
        parts = shard_parts(range(model.layers))
        asyncio.run(repository.fetch(model, parts, lambda done: None))
        for part in parts:
            repository.weights(model).read(part)
        return time.perf_counter() - start


def measure(name: str, root: Path, pairs: int) -> None:
    config = tiny_config(**dict(zip(SETTINGS, MODELS[name], strict=True)))
    folder = shapes.sparse_safetensors(root / "repo", config)
    entries = Safetensors(Folder(folder)).entries
    shapes.fill(folder, entries)
    pipe, far_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, far_end), daemon=True)
    server.start()
    constants.ENDPOINT = pipe.recv()
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE = str(root / "hub-cache")
    describe(ModelRepository(root / "warm"), REPO)  # its imports are not timed
    seconds: dict[float, list[float]] = {0: [], DELAY_SECONDS: []}
    for _ in range(pairs):
        for delay, times in seconds.items():
            pipe.send(delay)
            pipe.recv()
            times.append(time_load(root))
    pipe.send(0)
    requests = pipe.recv()
    pipe.send(None)
    server.join()
    plain, delayed = map(statistics.median, seconds.values())
    size = sum(entry.length for entry in entries.values())
    print(
        f"| {name} | {size / 1e9:.2f} GB | {requests} | {plain:.1f} s | {delayed:.1f} s | {delayed / plain:.2f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    pairs = parser.parse_args().pairs
    print("| Shapes | Checkpoint | Requests | No delay | 40 ms | Ratio |")
    print("| --- " * 6 + "|")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as root:
            measure(name, Path(root), pairs)


if __name__ == "__main__":
    main()
