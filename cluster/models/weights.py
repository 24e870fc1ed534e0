"""A model's parts at one precision: from the store, or else fetched into it."""

import threading
from collections import defaultdict

from cluster.models.files import ModelFiles, Peers
from cluster.models.store import PartStore
from engines.backends.ops import Ops
from engines.interface import Engine, Part, Shard, Streaming, shard_parts
from engines.offload.cache import ExpertCache
from engines.precision import AS_STORED, Precision, StoragePrecision
from topology.state import Model


class Weights:
    def __init__(
        self, model: Model, engine: Engine, files: ModelFiles, store: PartStore, peers: Peers | None
    ) -> None:
        self.engine = engine
        self.store = store
        self._model = model
        self._files = files
        self._peers = peers
        self._precision: StoragePrecision = (
            AS_STORED if model.precision == AS_STORED else Precision(model.precision)
        )
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def fetch(self, part: str) -> None:
        """A peer's converted copy is smaller than the checkpoint's tensors, and spares the hub."""
        with self._locks[part]:
            if not self.store.has(part) and (self._files.is_local or not self._copy(part)):
                convert = self.engine.stream if isinstance(self.engine, Streaming) else self.engine.convert
                self.store.write(part, convert(part, self._precision))

    def read(self, part: str) -> Part:
        return self.store.read_fetched(part, lambda: self.fetch(part))

    def load(self, layers: range, pages: int, ops: Ops, cache: ExpertCache | None = None) -> Shard:
        return self.engine.load(layers, self.read, self._precision, pages, ops, cache)

    def stock(self) -> tuple[int, ...]:
        """The layers that are in the store."""
        layers = range(self.engine.layers)
        return tuple(i for i in layers if all(map(self.store.has, shard_parts(range(i, i + 1)))))

    def _copy(self, part: str) -> bool:
        return self._peers is not None and self.store.copy(part, self._peers.copies(self._model, part))
