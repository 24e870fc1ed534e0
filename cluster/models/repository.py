"""Opens models on this node. Its methods block on the disk or the network: call them through `run`."""

import asyncio
import functools
import re
import shutil
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

from cluster.config.storage import sweep
from cluster.models.files import ModelFiles, Peers
from cluster.models.store import FORMAT, PartStore
from cluster.models.weights import Weights
from engines.interface import Engine
from engines.select import Opened, open_model
from topology.state import Model

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 16  # they mostly wait, and a download must not hold up a model that is on disk


class _Revision:
    """One model at one revision. Each piece of it is made once, when it is first needed."""

    def __init__(self, model: Model, folder: Path, peers: Peers | None) -> None:
        self.files = ModelFiles(model, folder / "kept", peers)
        self.lock = threading.Lock()
        self.weights: dict[str, Weights] = {}  # by precision
        self.opened: Opened | None = None


class ModelRepository:
    def __init__(self, cache: Path, peers: Peers | None = None) -> None:
        self.root = cache / f"weights-{FORMAT}"
        self._peers = peers
        self._revisions: dict[tuple[str, str], _Revision] = {}
        self._threads = ThreadPoolExecutor(THREADS, "repository")
        sweep(self.root)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, functools.partial(function, *args, **kwargs)
        )

    def files(self, model: Model) -> ModelFiles:
        return self._revision(model).files

    def open(self, model: Model) -> Opened:
        """Reads the model's configuration and headers, once for each revision."""
        revision = self._revision(model)
        with revision.lock:
            if revision.opened is None:
                revision.opened = open_model(model.name, revision.files)
            return revision.opened

    def engine(self, model: Model) -> Engine:
        return self.open(model).engine

    def weights(self, model: Model) -> Weights:
        revision = self._revision(model)
        engine = self.open(model).engine
        made = Weights(model, engine, revision.files, self.store(model), self._peers)
        return revision.weights.setdefault(model.precision, made)

    def store(self, model: Model) -> PartStore:
        return PartStore(self._folder(model.name, model.revision, model.precision))

    def stored_bytes(self, name: str) -> int:
        return sum(path.stat().st_size for path in self._folder(name).rglob("*.safetensors"))

    def remove(self, name: str, keep: Collection[str] = ()) -> None:
        """Deletes what Ringlet stored of the model, except those revisions. Nobody else's files are touched."""
        for known_name, revision in list(self._revisions):
            if known_name == name and revision not in keep:
                self._revisions.pop((name, revision), None)
        kept_folders = [self._folder(name, revision) for revision in keep]
        folders = list(self._folder(name).glob("*")) if keep else [self._folder(name)]
        for folder in folders:
            if folder not in kept_folders:
                shutil.rmtree(folder, ignore_errors=True)

    def _folder(self, *names: str) -> Path:
        """Returns a path in the cache. Each name becomes one folder, which no other name becomes."""

        def escape(match: re.Match[str]) -> str:
            return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))

        return self.root.joinpath(
            *(re.sub(r"[^\w./-]|^\.", escape, name).replace("/", "+") or "%" for name in names)
        )

    def _revision(self, model: Model) -> _Revision:
        key = (model.name, model.revision)
        revision = self._revisions.get(key)
        if revision is None:  # another thread may be making it too, and the first one stays
            revision = self._revisions.setdefault(key, _Revision(model, self._folder(*key), self._peers))
        return revision
