"""Opens models on this node. Its methods block on the disk or the network: call them through `run`."""

import asyncio
import contextlib
import shutil
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from cluster.models.files import ModelFiles
from cluster.models.peer_files import PeerFiles
from cluster.models.retries import wait_warnings
from cluster.models.revisions import FolderRevisions
from cluster.models.shares import ShareWeights
from cluster.models.store import PartCache, PartStore
from cluster.models.weights import Parts, Weights
from engines.groups import Share
from engines.interface import Engine
from engines.select import Opened, open_model
from topology.state import TRANSFORMERS_ENGINE, Model

THREADS = 16  # they mostly wait, and a download must not hold up a model that is on disk
PARTS_AT_ONCE = 2  # so that one part downloads while another is converted


class _Revision:
    """One model at one revision. Each piece of it is made once, when it is first needed."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.lock = threading.Lock()
        self.weights: dict[str, Weights] = {}  # by `Model.weights`
        self.opened: dict[tuple[bool, str], Opened] = {}  # by whether it is on transformers, and its mmproj


class ModelRepository:
    def __init__(self, cache: Path, peers: PeerFiles | None = None) -> None:
        self._cache = PartCache(cache, "weights", THREADS)
        self.run = self._cache.run
        self.folder_revisions = FolderRevisions(self._cache.folder)
        self._peers = peers
        self._revisions: dict[tuple[str, str], _Revision] = {}

    def files(self, model: Model) -> ModelFiles:
        return self._revision(model).files

    def open(self, model: Model) -> Opened:
        """Reads the model's configuration and headers, once for each revision.

        A record of the transformers engine keeps that engine, and so its stored parts and its text.
        """
        revision = self._revision(model)
        on_transformers = model.engine == TRANSFORMERS_ENGINE
        key = (on_transformers, model.mmproj_revision)
        with revision.lock:
            if key not in revision.opened:
                mmproj = self.files(model.mmproj[0]) if model.mmproj else None
                opened = open_model(model.name, revision.files, on_transformers, mmproj)
                revision.opened[key] = opened
                if not (on_transformers or opened.engine.capabilities.replaces_transformers):
                    revision.opened[True, model.mmproj_revision] = opened  # there is only one engine for it
            return revision.opened[key]

    def engine(self, model: Model) -> Engine:
        return self.open(model).engine

    def weights(self, model: Model) -> Weights:
        revision = self._revision(model)
        engine = self.open(model).engine
        if not revision.weights:  # not before, so that a dry run never reads a whole folder
            revision.files.complete_revision()
        made = Weights(model, engine, revision.files, self.store(model), self._peers)
        return revision.weights.setdefault(model.weights, made)

    def share(self, model: Model, share: Share) -> Weights:
        """Returns the weights of one member of a group."""
        return ShareWeights(model, self.weights(model), share, self.files(model), self._peers)

    def encoder_parts(self, model: Model) -> Parts:
        """Returns those that the model's image encoder is among: its mmproj's, or else its own."""
        owner = replace(model.mmproj[0], precision=model.precision) if model.mmproj else model
        files = self.files(owner)
        files.complete_revision()
        return Parts(owner, files, self.store(owner), self._peers)

    def store(self, model: Model) -> PartStore:
        return self._cache.store(model.name, model.revision, model.precision)

    async def fetch(
        self,
        model: Model,
        parts: Sequence[str],
        on_fetched: Callable[[int], None],
        share: Weights | None = None,
    ) -> None:
        """Stores the parts or a share of them, and tells `on_fetched` how many are done. A failure stops the rest."""
        weights = share or await self.run(self.weights, model)
        waiting = iter(parts)
        done = 0

        async def fetch_in_turn() -> None:
            nonlocal done
            for part in waiting:
                await self.run(weights.fetch, part)
                done += 1
                on_fetched(done)

        at_once = 1 if await self.run(lambda: self.files(model).is_local) else PARTS_AT_ONCE
        tasks = [asyncio.create_task(fetch_in_turn()) for _ in range(at_once)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def warnings(self) -> list[str]:
        for_peers = [revision.files.call_for_peers for revision in list(self._revisions.values())]
        return wait_warnings([*self._cache.calls, *for_peers])

    def stored_bytes(self, name: str) -> int:
        total = 0
        with contextlib.suppress(FileNotFoundError):  # it is being deleted
            for path in self._cache.folder(name).rglob("*.safetensors"):
                total += path.stat().st_size
        return total

    def remove(self, name: str, keep: Collection[str] = ()) -> None:
        """Deletes what Ringlet stored of the model, except those revisions. Nobody else's files are touched."""
        for known_name, revision in list(self._revisions):
            if known_name == name and revision not in keep:
                self._revisions.pop((name, revision), None)
        kept_folders = [self._cache.folder(name, revision) for revision in keep]
        folders = list(self._cache.folder(name).glob("*")) if keep else [self._cache.folder(name)]
        for folder in folders:
            if folder not in kept_folders:
                shutil.rmtree(folder, ignore_errors=True)

    def _revision(self, model: Model) -> _Revision:
        key = (model.name, model.revision)
        revision = self._revisions.get(key)
        if revision is None:  # another thread may be making it too, and the first one stays
            files = ModelFiles(model, self._cache.folder(*key) / "kept", self._peers, self.folder_revisions)
            revision = self._revisions.setdefault(key, _Revision(files))
        revision.files.look_in(model.folder)
        return revision
