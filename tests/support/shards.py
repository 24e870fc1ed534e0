"""Runs shards in one process, without the cluster."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch

from engines.batch import Batch, Span, pages_for
from engines.formats.checkpoint import Safetensors
from engines.select import engine_for


class Folder:
    """A folder as `Files`, which notes every read."""

    def __init__(self, path):
        self.path = Path(path)
        self.sizes = {file.name: file.stat().st_size for file in self.path.iterdir() if file.is_file()}
        self.reads = []

    def read(self, name, offset, length, keep=False):
        self.reads.append((name, offset, length))
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return bytearray(file.read(length))


def span(position, count, pages=range(1000), wanted=None, slot=0, prompt=0, length=0):
    listed = np.array(pages[: pages_for(position + count)], dtype=np.int32)
    return Span(slot, position, count, listed, count if wanted is None else wanted, prompt, length)


class Model:
    def __init__(self, folder, precision):
        self.engine = engine_for(
            json.loads((Path(folder) / "config.json").read_text()), Safetensors(Folder(folder))
        )
        self.precision = precision
        self._parts = {}

    def part(self, name):
        if name not in self._parts:
            self._parts[name] = self.engine.convert(name, self.precision)
        return self._parts[name]

    def ring(self, *ops, cuts=(), pages=64):
        """Shards cut before those layers. They take turns at the given operations."""
        bounds = [0, *cuts, self.engine.layers]
        return Ring(
            self.engine.load(range(*bounds[i : i + 2]), self.part, self.precision, pages, ops[i % len(ops)])
            for i in range(len(bounds) - 1)
        )


class Ring(list):
    def run(self, tokens, *spans):
        hidden = self[0].embed(tokens)
        for shard in self:
            hidden = shard.forward(hidden, Batch(spans))
        return self[0].logits(hidden) if len(hidden) else torch.empty(0)

    def logits(self, tokens, chunk=10**6):
        """Every position's, from the prompt in chunks."""
        pieces = [(at, tokens[at : at + chunk]) for at in range(0, len(tokens), chunk)]
        return torch.cat([self.run(piece, span(at, len(piece), length=len(tokens))) for at, piece in pieces])


def random_ggml(name, rows, inputs, scale=1e-3):
    """Rows of a GGUF type: random bytes, with sane f16 scales."""
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = torch.randint(256, (rows, inputs // size, length), dtype=torch.uint8)
    scales = (
        blocks.view(torch.float16)[..., -1:]
        if name == "Q6_K"
        else blocks.view(torch.float16)[..., : 1 + (size > 32)]
    )
    scales.copy_(torch.randn(scales.shape) * scale)
    return blocks.flatten(1)
