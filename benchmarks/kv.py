"""What `--kv q8` costs in quality, and attention's time for one token at a long context."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import HOMES
from benchmarks.shards import whole_model
from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.ops import Heads
from engines.batch import Batch, Span, pages_for
from topology.settling import settle

CHUNK = 128
CONTEXT = 8192
KV_BYTES = 128 << 20  # in f16, over as many layers as that takes, so that no cache holds it
SHAPES = {
    "SmolLM2-135M": Heads(9, 3, 64, 0.1),
    "SmolLM2-1.7B": Heads(32, 32, 64, 0.1),
    "Llama 3 8B": Heads(32, 8, 128, 0.1),
    "gpt-oss-20b": Heads(64, 8, 64, 0.1),
    "GLM-4.7-Flash": Heads(20, 1, 576, 0.05, keys_are_values=True),
}


def quality(name: str, text: str, count: int) -> None:
    """Reads the text as one sequence with each kind of KV, and compares the predictions at every position."""
    repository = ModelRepository(HOMES / "a/cache")
    languages = LanguageCache(repository)
    model = settle([], ModelDescriber(repository, languages).describe(name, count))
    tokens = languages.open(model).tokenizer.encode(text, add_special_tokens=True)
    if len(tokens) <= count:
        raise SystemExit(f"the text has only {len(tokens)} tokens")
    shards = [whole_model(repository.weights(model), pages_for(count), q8_kv=q8) for q8 in (False, True)]
    figures = []
    for start in range(0, count, CHUNK):
        end = min(count, start + CHUNK)
        batch = Batch((Span(0, start, end - start, np.arange(pages_for(end), dtype=np.int32), end - start),))
        logits = (shard.logits(shard.forward(tokens[start:end], batch)) for shard in shards)
        f16, q8 = (torch.from_numpy(each).log_softmax(dim=1) for each in logits)
        truth = (range(end - start), tokens[start + 1 : end + 1])
        divergence = (f16.exp() * (f16 - q8)).sum(dim=1)
        figures.append(torch.stack([-f16[truth], -q8[truth], divergence, f16.argmax(1) == q8.argmax(1)]))
    f16_loss, q8_loss, mean_divergence, same = torch.cat(figures, dim=1).mean(dim=1)
    print(f"Perplexity {f16_loss.exp():.3f} with f16 KV and {q8_loss.exp():.3f} with q8.")
    print(f"Mean KL divergence {mean_divergence:.5f}. The same top token at {same:.1%} of the positions.")


def speed(kernels: str) -> None:
    ops = CoreOps(kernels, 1)
    pages = pages_for(CONTEXT)
    table = np.arange(pages, dtype=np.int32)
    print("| Heads of | Time with q8, over that with f16 |\n| --- | --- |")
    for name, heads in SHAPES.items():
        attend = ops.attention(heads, Batch((Span(0, CONTEXT - 1, 1, table, 1),)))
        qkv = np.ones((1, heads.qkv_width), np.float32)
        layers = KV_BYTES // ops.new_cache(heads, pages, exact=False).nbytes
        caches = [[ops.new_cache(heads, pages, False, q8) for _ in range(layers)] for q8 in (False, True)]
        for cache in (*caches[0], *caches[1]):
            cache.fill(0)  # untouched memory would all be one page
        ratios = []
        for _ in range(9):
            seconds = []
            for kind in caches:
                began = time.thread_time()
                for cache in kind:
                    attend(qkv, cache)
                seconds.append(time.thread_time() - began)
            ratios.append(seconds[1] / seconds[0])
        print(f"| {name} | {statistics.median(ratios):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("quality")
    measure.add_argument("model")
    measure.add_argument("text", type=Path, help="plain UTF-8 text")
    measure.add_argument("--tokens", type=int, default=2048)
    commands.add_parser("speed").add_argument("--kernels", default=instruction_sets()[0])
    arguments = parser.parse_args()
    if arguments.command == "speed":
        speed(arguments.kernels)
    else:
        quality(arguments.model, arguments.text.read_text(encoding="utf-8"), arguments.tokens)


if __name__ == "__main__":
    main()
