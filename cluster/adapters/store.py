"""Adapters on this node's disk, with a part for each layer."""

import functools
import re
from pathlib import Path

from cluster.adapters.source import AdapterSource, find_source, recorded_source
from cluster.models.peer_files import PartSet, PeerFiles
from cluster.models.repository import ModelRepository
from cluster.models.retries import wait_warnings
from cluster.models.store import PartCache, PartOrigin, PartStore
from engines.adapters.names import same_base
from engines.adapters.peft import Peft
from engines.errors import ModelError
from engines.interface import Part, layer_part
from topology.state import Adapter, File, Model

THREADS = 8


class AdapterStore:
    """Keeps adapters by revision, so that two names for the same files share them.

    Its methods block on the disk or the network: call them through `run`.
    """

    def __init__(self, cache: Path, repository: ModelRepository, peers: PeerFiles) -> None:
        self._cache = PartCache(cache, "adapters", THREADS)
        self._repository = repository
        self._peers = peers
        self.run = self._cache.run
        self.warnings = functools.partial(wait_warnings, self._cache.calls)

    def describe(self, name: str, text: str, base: Model) -> Adapter:
        """Checks the adapter against its base, and stores all of it: its source is not needed again."""
        try:
            source = find_source(text)
            peft = Peft(source)
            largest = self._largest_layer(peft, base)
            self._convert(source, peft)
        except (ModelError, OSError) as error:
            raise ModelError(f"can't serve the adapter {name} from {text}: {error}") from None
        return Adapter(
            name=name,
            model=base.name,
            source=source.name,
            folder=source.folder,
            revision=source.revision,
            files=tuple(File(*item) for item in sorted(source.sizes.items())),
            layer_bytes=largest,
            layers=tuple(peft.layers),
        )

    def fetch(self, adapter: Adapter, layer: int) -> None:
        self.store(adapter.revision).fetch(layer_part(layer), self._origin(adapter))

    def read(self, adapter: Adapter, layer: int) -> Part:
        return self.store(adapter.revision).read_fetched(layer_part(layer), self._origin(adapter))

    def store(self, revision: str) -> PartStore:
        if not re.fullmatch(r"[\w-]+", revision):
            raise ModelError(f"{revision[:100]!r} is not a revision")
        return self._cache.store(revision)

    def remove(self, revision: str) -> None:
        self._cache.remove(revision)

    def _largest_layer(self, peft: Peft, base: Model) -> int:
        """Returns the bytes of the adapter's largest layer. It raises ModelError unless the base can take it."""
        engine = self._repository.engine(base)
        if not engine.capabilities.lora:
            raise ModelError(
                f"{base.name} runs on the {base.engine} engine, and only the native one takes adapters. "
                "Merge the adapter into the model with PEFT, and serve that"
            )
        if not same_base(peft.base, (base.name, base.folder)):
            raise ModelError(
                f"it is for another base: it was trained on {peft.base[:200]}, not {base.name}. If those are "
                "the same weights, set base_model_name_or_path to null in its adapter_config.json"
            )
        return max(engine.lora_bytes(layer, peft.shapes(layer)) for layer in peft.layers)

    def _origin(self, adapter: Adapter) -> PartOrigin:
        def convert(part: str) -> None:
            # Opening a folder hashes all of it, so every missing layer is converted at once.
            source = recorded_source(adapter)
            self._convert(source, Peft(source))

        return PartOrigin(functools.partial(self._peers.copies, PartSet(adapter.revision)), convert)

    def _convert(self, source: AdapterSource, peft: Peft) -> None:
        store = self.store(source.revision)
        is_new = not store.folder.exists()
        try:
            for layer in peft.layers:
                part = layer_part(layer)
                if not store.has(part):
                    store.write_checked(
                        part, functools.partial(peft.part, layer), source.refusing_zeros(part)
                    )
        except ModelError:
            if is_new:  # nothing else knows of it, so nothing else would delete it
                self.remove(source.revision)
            raise
