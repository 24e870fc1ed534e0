"""A model's parts at one precision: from the store, or else fetched into it."""

import functools
import logging
from collections.abc import Callable

from cluster.models.files import ModelFiles
from cluster.models.peer_files import PartSet, PeerFiles
from cluster.models.store import Copies, PartOrigin, PartStore
from engines.backends.layout import Layout
from engines.errors import ModelError
from engines.formats.part_file import PartTensors
from engines.interface import Engine, Part, shard_parts
from engines.precision import storage_precision
from topology.state import Model

log = logging.getLogger(__name__)


class Parts:
    """One record's parts. Its methods block on the disk or the network."""

    def __init__(self, model: Model, files: ModelFiles, store: PartStore, peers: PeerFiles | None) -> None:
        self.store = store
        self._parts = PartSet(model.revision, model.name, model.precision)
        self._files = files
        self._peers = peers

    def read_converted(self, stored_name: str, convert: Callable[[], PartTensors]) -> Part:
        """Fetches and reads a part that is no engine's, such as the image encoder."""

        def write(name: str) -> None:
            self.store.write_checked(name, convert, self._files.refusing_zeros(name))

        return self.store.read_fetched(stored_name, PartOrigin(self._copies, write))

    def _copies(self, stored_name: str) -> Copies:
        """Asks peers unless the checkpoint is here. Their copy is smaller than its tensors, and spares the hub."""
        if self._peers is None or self._files.is_local:
            return ()
        return self._peers.copies(self._parts, stored_name)


class Weights(Parts):
    """The parts of a model's engine."""

    def __init__(
        self, model: Model, engine: Engine, files: ModelFiles, store: PartStore, peers: PeerFiles | None
    ) -> None:
        super().__init__(model, files, store, peers)
        self.engine = engine
        self.precision = storage_precision(model.precision)

    def fetch(self, part: str) -> None:
        self.store.fetch(self.engine.stored_name(part), self._origin(part))

    def read(self, part: str) -> Part:
        return self.store.read_fetched(self.engine.stored_name(part), self._origin(part))

    def read_laid_out(self, part: str, layout: Layout, offloaded: bool) -> Part:
        """Reads the part together with its matrices in a backend's layout, which are stored the first time."""
        stored = self.read(part)
        name = f"{self.engine.stored_name(part)}.{layout.name}{'-offloaded' if offloaded else ''}"

        def lay_out() -> PartTensors:
            rereads = self._files.is_local
            return self.engine.lay_out(
                part, stored, self.precision, layout, offloaded=offloaded, rereads=rereads
            )

        try:
            if self.store.has(name) or lay_out():
                origin = PartOrigin(lambda _: (), lambda _: self.store.write(name, lay_out()))
                stored.update(self.store.read_fetched(name, origin))
        except ModelError as error:  # a full disk, for one
            log.warning("%s; %s is rearranged in memory instead", error, part)
        return stored

    def stock(self) -> tuple[int, ...]:
        """Returns the layers that are in the store. Layer 0 counts only with the head."""
        return tuple(
            layer
            for layer in range(self.engine.layers)
            if all(
                self.store.has(self.engine.stored_name(part)) for part in shard_parts(range(layer, layer + 1))
            )
        )

    def _origin(self, part: str) -> PartOrigin:
        return PartOrigin(self._copies, functools.partial(self._convert, part))

    def _convert(self, part: str, stored_name: str) -> None:
        convert = functools.partial(self.engine.convert, part, self.precision)
        self.store.write_checked(stored_name, convert, self._files.refusing_zeros(part))
