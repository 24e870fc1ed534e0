"""Runs shards in one process, without the cluster."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch

from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.ops import TorchOps
from engines.batch import Batch, Save, Span, pages_for
from engines.formats.checkpoint import Safetensors
from engines.formats.pieces import whole
from engines.interface import shard_parts
from engines.kv_pools import KvPools
from engines.select import engine_for


class Folder:
    """A folder as `Files`, which records every read."""

    def __init__(self, path):
        self.path = Path(path)
        self.sizes = {file.name: file.stat().st_size for file in self.path.iterdir() if file.is_file()}
        self.reads = []

    def read(self, name, offset, length, keep=False):
        self.reads.append((name, offset, length))
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return bytearray(file.read(length))


def span(position, count, pages=range(1000), wanted=None, slot=0, prompt=0, length=0, source=None, saves=()):
    """A recurrent state ends in the cell with the slot's number, and starts there unless `source` is given."""
    end = position + count
    return Span(
        slot=slot,
        position=position,
        count=count,
        pages=np.array(pages[: pages_for(end)], dtype=np.int32),
        logit_rows=count if wanted is None else wanted,
        prompt=prompt,
        length=length,
        source_cell=slot if source is None else source,
        saves=(*(Save(*each) for each in saves), Save(end, slot)),
    )


def core_backend(threads=1):
    """The C core, with this CPU's fastest instruction set."""
    return CoreBackend(CoreOps(instruction_sets()[0], threads))


def oracle_backend():
    """Plain torch in f32, on the CPU."""
    return TorchBackend(TorchOps(torch.device("cpu")))


class OnTensors:
    """The C core's operations, or a function of theirs, on torch's tensors in place of numpy's arrays."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __getattr__(self, name):
        return OnTensors(getattr(self._wrapped, name))

    def __call__(self, *arguments):
        result = self._wrapped(*(each.numpy() if torch.is_tensor(each) else each for each in arguments))
        if isinstance(result, np.ndarray):
            return torch.from_numpy(result)
        return OnTensors(result) if callable(result) else result


def convert_whole(engine, name, precision):
    return {key: whole(tensor) for key, tensor in engine.convert(name, precision).items()}


def load_shard(
    engine, layers, read, precision, pages, backend, expert_cache=None, q8_kv=False, window_pages=0
):
    """Takes the three steps by which a node makes a shard. `read` gives a part by its name."""
    parts = {
        name: engine.load_part(name, read(name), precision, backend, expert_cache)
        for name in shard_parts(layers)
    }
    states = {
        layer: engine.new_state(layer, precision, KvPools(pages, window_pages, q8_kv), backend)
        for layer in layers
    }
    return engine.shard(layers, parts, states, precision, pages, backend, expert_cache)


class Model:
    def __init__(self, folder, precision, engine=None):
        self.engine = engine or engine_for(
            json.loads((Path(folder) / "config.json").read_text()), Safetensors(Folder(folder))
        )
        self.precision = precision
        self._parts = {}

    def part(self, name):
        if name not in self._parts:
            self._parts[name] = convert_whole(self.engine, name, self.precision)
        return self._parts[name]

    def ring(self, *backends, cuts=(), pages=64, **options):
        """Loads shards that are cut before those layers. They take turns at the given backends."""
        bounds = [0, *cuts, self.engine.layers]
        return Ring(
            load_shard(self.engine, range(start, stop), self.part, self.precision, pages, backend, **options)
            for (start, stop), backend in zip(itertools.pairwise(bounds), itertools.cycle(backends))
        )


class Ring(list):
    def run(self, tokens, *spans):
        """Returns the logit rows' logits, as a tensor."""
        hidden = tokens
        for shard in self:
            hidden = shard.forward(hidden, Batch(spans))
        return torch.from_numpy(self[0].logits(hidden)) if hidden.rows else torch.empty(0)

    def logits(self, tokens, chunk=10**6):
        """Every position's, from the prompt in chunks."""
        pieces = [(at, tokens[at : at + chunk]) for at in range(0, len(tokens), chunk)]
        return torch.cat([self.run(piece, span(at, len(piece), length=len(tokens))) for at, piece in pieces])
