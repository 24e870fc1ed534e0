"""Puts adapters in the catalog and takes them out: from flags, from requests, and from before a restart."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.adapters.experts_file import AdapterSpec, read_experts
from cluster.adapters.store import AdapterStore
from cluster.config.paths import typed_path
from cluster.config.settings import Settings
from cluster.config.state_file import StateFile
from cluster.control.catalog import Catalog
from cluster.peers.roster import JOINING_SECONDS, Roster
from cluster.protocol.errors import SetupError
from cluster.tasks import wait_at_most
from engines.errors import ModelError
from topology.state import Adapter, Model

log = logging.getLogger(__name__)

ADAPTERS_FORMAT = 1
MAX_NAME_CHARACTERS = 200
LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class _Kept:
    adapters: tuple[Adapter, ...] = ()


def check_name(name: str, taken: Sequence[str]) -> None:
    """`taken` are the names of models and aliases: a request names all three in one field."""
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name == name.strip()):
        raise ModelError(
            f"an adapter's name must be 1 to {MAX_NAME_CHARACTERS} printable characters, with no space at "
            f"either end, and {name[:MAX_NAME_CHARACTERS]!r} is not"
        )
    if name in taken:
        raise ModelError(f"the adapter {name} needs another name: a model or an alias has that one")


def publish(catalog: Catalog, adapter: Adapter) -> None:
    """Overrides the record of that name, unless it says the same already."""
    if not _stands(catalog, adapter):
        version = next((old.version for old in catalog.adapter_records() if old.name == adapter.name), 0)
        catalog.merge_adapters([replace(adapter, version=version + 1)])


def _stands(catalog: Catalog, adapter: Adapter) -> bool:
    return any(replace(adapter, version=known.version) == known for known in catalog.adapter_records())


def withdraw(catalog: Catalog, adapter: Adapter) -> None:
    """The record stays, so that a node which was away unloads the adapter too."""
    publish(catalog, replace(adapter, removed=True, files=(), layers=(), examples=(), patterns=()))


class AdapterRegistry:
    def __init__(self, path: Path, settings: Settings, adapter_store: AdapterStore) -> None:
        self._settings = settings
        self._adapter_store = adapter_store
        self._file = StateFile(path, ADAPTERS_FORMAT, _Kept())
        self._routed = read_experts(settings.experts) if settings.experts else []
        self._given = [*(AdapterSpec(*pair) for pair in settings.adapters), *self._routed]
        for name, count in Counter(expert.name for expert in self._given).items():
            if count > 1:
                raise SetupError(f"--adapter and --experts name the adapter {name} {count} times")
        self._asked: list[Adapter] = []
        self._fault = ""

    @property
    def stored(self) -> tuple[Adapter, ...]:
        return self._file.value.adapters

    def warnings(self) -> list[str]:
        return [self._fault] if self._fault else []

    def describe(self, models: Sequence[Model]) -> None:
        """Reads the flags' adapters for the first of those models, if there is one. It blocks."""
        taken = [*(model.name for model in models), *(name for name, _ in self._settings.aliases)]
        for expert in self._given:
            check_name(expert.name, taken)
        if models:
            self._asked = [self._describe(expert, models[0]) for expert in self._given]

    def restore(self, catalog: Catalog, cluster: str) -> None:
        self._file.adopt(cluster)
        catalog.merge_adapters(self.stored)
        self._ask(catalog)

    async def follow_flags(self, roster: Roster) -> None:
        """Without `--model`, the flags' adapters wait for the cluster's default model."""
        catalog = roster.catalog
        deadline = time.monotonic() + JOINING_SECONDS
        if self._given and not self._asked:
            self._fault = "Its adapters are waiting for a model: load one with `ringlet load NAME`."
            while roster.starting() or not (models := [m for m in catalog.models() if not m.embeds]):
                await wait_at_most(roster.changed.next(), LOOK_SECONDS)
            try:
                self._fault = ""
                await self._adapter_store.run(self.describe, models)
            except ModelError as error:
                self._fault = f"It left out the adapters of its flags: {error}."
                log.error("%s", self._fault)
            self._ask(catalog)
        while self._asked and not roster.peers():
            if not all(_stands(catalog, adapter) for adapter in self._asked):
                return  # the user has changed them since
            await roster.changed.next().wait()
        if time.monotonic() < deadline:  # the cluster's older records may have overridden the flags
            self._ask(catalog)

    async def keep(self, roster: Roster) -> None:
        while True:
            changed = roster.changed.next()
            catalog = roster.catalog
            removed = {model.name for model in catalog.records() if model.removed}
            for adapter in catalog.adapter_records():
                if adapter.model in removed and not adapter.removed:
                    withdraw(catalog, adapter)
            await self._file.keep(_Kept(catalog.adapter_records()))
            await changed.wait()

    def _describe(self, expert: AdapterSpec, base: Model) -> Adapter:
        """One from the hub stays at the revision that it was loaded at, and needs no network."""
        on_hub = {(a.model, a.source): a for a in self.stored if not (a.folder or a.removed)}
        adapter = None if typed_path(expert.source).exists() else on_hub.get((base.name, expert.source))
        return replace(
            adapter or self._adapter_store.describe(expert.name, expert.source, base),
            name=expert.name,
            routed=expert in self._routed,
            examples=expert.examples,
            patterns=expert.patterns,
            sampling=expert.sampling,
        )

    def _ask(self, catalog: Catalog) -> None:
        """An experts file is the whole list of its model's experts."""
        names = {adapter.name for adapter in self._asked}
        for old in catalog.adapter_records() if self._routed and self._asked else ():
            if old.routed and not old.removed and old.model == self._asked[0].model and old.name not in names:
                withdraw(catalog, old)
        for adapter in self._asked:
            publish(catalog, adapter)
