"""Adapters on this node's disk, a file for each layer. Its methods block: call them through `run`."""

import asyncio
import contextlib
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from cluster.adapters.source import Source, find_source, recorded_source
from cluster.config.storage import sweep
from cluster.models.repository import ModelRepository
from cluster.models.store import PartStore
from engines.adapters.names import same_base
from engines.adapters.peft import Peft
from engines.adapters.sites import layer_bytes
from engines.errors import ModelError
from engines.interface import Part, layer_part
from engines.native.engine import NativeEngine
from topology.state import Adapter, File, Model

T = TypeVar("T")

FORMAT = 1
THREADS = 8  # its own, so that a slow adapter never holds up a model


class Peers(Protocol):
    def adapter_copies(self, revision: str, part: str) -> Iterator[Iterator[bytes]]:
        """For each peer, the bytes of its file. Failures are ModelErrors."""


class AdapterStore:
    """Adapters go by revision here, so two names for the same files share them."""

    def __init__(self, cache: Path, repository: ModelRepository, peers: Peers) -> None:
        self._root = cache / f"adapters-{FORMAT}"
        self._repository = repository
        self._peers = peers
        self._locks: defaultdict[tuple[str, int], threading.Lock] = defaultdict(threading.Lock)
        self._threads = ThreadPoolExecutor(THREADS, "shelf")
        sweep(self._root)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def describe(self, name: str, text: str, base: Model) -> Adapter:
        """Checks the adapter against its base, and stores all of it: its source is not needed again."""
        try:
            source = find_source(text)
            peft = Peft(source)
            engine = self._repository.engine(base)
            if not isinstance(engine, NativeEngine):
                raise ModelError(
                    f"{base.name} runs on the {base.engine} engine, and only the native one takes adapters. "
                    "Merge the adapter into the model with PEFT, and serve that"
                )
            if not same_base(peft.base, (base.name, base.folder)):
                raise ModelError(
                    f"it is for another base: it was trained on {peft.base[:200]}, not {base.name}. If those are "
                    "the same weights, set base_model_name_or_path to null in its adapter_config.json"
                )
            largest = max(layer_bytes(engine.config, layer, peft.shapes(layer)) for layer in peft.layers)
            self._convert(source, peft)
        except (ModelError, OSError) as error:
            raise ModelError(f"can't serve the adapter {name} from {text}: {error}") from None
        files = tuple(File(*item) for item in sorted(source.sizes.items()))
        return Adapter(
            name,
            base.name,
            source.name,
            source.folder,
            source.revision,
            files,
            largest,
            layers=tuple(peft.layers),
        )

    def fetch(self, adapter: Adapter, layer: int) -> None:
        store = self.store(adapter.revision)
        part = layer_part(layer)
        with self._locks[adapter.revision, layer]:
            if not (store.has(part) or store.copy(part, self._peers.adapter_copies(adapter.revision, part))):
                self._convert(source := recorded_source(adapter), Peft(source))

    def read(self, adapter: Adapter, layer: int) -> Part:
        return self.store(adapter.revision).read_fetched(
            layer_part(layer), lambda: self.fetch(adapter, layer)
        )

    def store(self, revision: str) -> PartStore:
        return PartStore(self._folder(revision))

    def remove(self, revision: str) -> None:
        with contextlib.suppress(ModelError):  # then it was never stored
            shutil.rmtree(self._folder(revision), ignore_errors=True)
        for key in [key for key in list(self._locks) if key[0] == revision]:
            del self._locks[key]

    def _convert(self, source: Source, peft: Peft) -> None:
        store = self.store(source.revision)
        fresh = not self._folder(source.revision).exists()
        try:
            for layer in peft.layers:
                if not store.has(layer_part(layer)):
                    store.write(layer_part(layer), peft.part(layer))
        except ModelError:
            if fresh:  # nothing else knows of it, so nothing else would delete it
                shutil.rmtree(self._folder(source.revision), ignore_errors=True)
            raise

    def _folder(self, revision: str) -> Path:
        if not re.fullmatch(r"[\w-]+", revision):
            raise ModelError(f"{revision[:100]!r} is not a revision")
        return self._root / revision
