"""Perplexity at each precision, against llama.cpp's on the same text and by its method."""

import argparse
import math
import re
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import CORES, HOMES, MODEL
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.shards import whole_model
from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from engines.batch import Batch, Save, Span, pages_for
from engines.interface import shard_parts
from topology.settling import settle

CHUNK = 512


def ours(name: str, text: str, chunks: int) -> tuple[float, int]:
    """Perplexity and the weights' bytes. Each chunk starts afresh, and only its second half is scored."""
    repository = ModelRepository(HOMES / "a/cache")
    model = settle([], ModelDescriber(repository, LanguageCache(repository)).describe(name, CHUNK))
    weights = repository.weights(model)
    layers = range(model.layers)
    pages = pages_for(CHUNK)
    shard = whole_model(weights, pages)
    tokens = LanguageCache(repository).open(model).tokenizer.encode(text, add_special_tokens=True)
    if len(tokens) < chunks * CHUNK:
        raise SystemExit(f"the text has {len(tokens)} tokens, too few for {chunks} chunks of {CHUNK}")
    span = Span(0, 0, CHUNK, np.arange(pages, dtype=np.int32), CHUNK // 2, saves=(Save(CHUNK, 0),))
    batch = Batch((span,))
    losses = []
    for start in range(0, chunks * CHUNK, CHUNK):
        chunk = tokens[start : start + CHUNK]
        logits = torch.from_numpy(shard.logits(shard.forward(chunk, batch)))
        losses.append(
            torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(chunk[CHUNK // 2 + 1 :])).item()
        )
    size = sum(tensor.nbytes for part in shard_parts(layers) for tensor in weights.read(part).values())
    return math.exp(sum(losses) / chunks), size


def theirs(peer: LlamaCpp, gguf: Path, text: Path, chunks: int) -> float:
    output = peer.run(
        "llama-perplexity", CORES, "-m", gguf, "-f", text, "-c", CHUNK, "--chunks", chunks, "-fa", "off"
    )
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output.stdout + output.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin")
    parser.add_argument("ggufs", type=Path, help="a folder with the model as Q4_0.gguf and Q8_0.gguf")
    parser.add_argument("text", type=Path, help="plain UTF-8 text")
    parser.add_argument("--chunks", type=int, default=16)
    arguments = parser.parse_args()
    peer = LlamaCpp(arguments.binaries, arguments.ggufs)
    text = arguments.text.read_text(encoding="utf-8")
    print(
        "| Precision | Ringlet | llama.cpp | Difference | Bytes against the GGUF |\n| --- | --- | --- | --- | --- |"
    )
    for precision in ("q4", "q8"):
        own, size = ours(f"{MODEL}:{precision}", text, arguments.chunks)
        gguf = peer.model(precision)
        other = theirs(peer, gguf, arguments.text, arguments.chunks)
        extra = size / gguf.stat().st_size - 1
        print(
            f"| {precision} | {own:.3f} | {other:.3f} | {own / other - 1:+.1%} | {extra:+.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
