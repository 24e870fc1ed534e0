"""The adapters that `--adapter` and `--experts` name."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cluster.adapters.experts_file import AdapterSpec, read_experts
from cluster.adapters.store import AdapterStore
from cluster.config.paths import typed_path
from cluster.config.settings import Settings
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.peers.roster import JOINING_SECONDS, Roster
from cluster.protocol.errors import SetupError
from cluster.tasks import wait_at_most
from engines.errors import ModelError
from topology.state import Adapter, Model

log = logging.getLogger(__name__)

MAX_NAME_CHARACTERS = 200
POLL_SECONDS = 0.5


def check_name(name: str, taken: Sequence[str]) -> None:
    """Raises ModelError unless an adapter may have that name.

    `taken` are the names of models and aliases, since a request names all three in one field.
    """
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name == name.strip()):
        raise ModelError(
            f"an adapter's name must be 1 to {MAX_NAME_CHARACTERS} printable characters, with no space at "
            f"either end, and {name[:MAX_NAME_CHARACTERS]!r} is not"
        )
    if name in taken:
        raise ModelError(f"the adapter {name} needs another name: a model or an alias has that one")


class AdapterFlags:
    """Turns the flags into records, and publishes them."""

    def __init__(self, settings: Settings, adapter_store: AdapterStore, catalog_store: CatalogStore) -> None:
        self._alias_names = [name for name, _ in settings.aliases]
        self._adapter_store = adapter_store
        self._catalog_store = catalog_store
        self._routed = read_experts(settings.experts) if settings.experts else []
        self._specs = [*(AdapterSpec(*pair) for pair in settings.adapters), *self._routed]
        for name, count in Counter(spec.name for spec in self._specs).items():
            if count > 1:
                raise SetupError(f"--adapter and --experts name the adapter {name} {count} times")
        self._records: list[Adapter] = []
        self._joining_until = 0.0  # from the first `run`, which is called again after a failure
        self._warning = ""

    def warnings(self) -> list[str]:
        return [self._warning] if self._warning else []

    def describe(self, models: Sequence[Model]) -> None:
        """Reads the adapters for the first of those models, if there is one. It blocks."""
        taken = [*(model.name for model in models), *self._alias_names]
        for spec in self._specs:
            check_name(spec.name, taken)
        if models:
            self._records = [self._describe(spec, models[0]) for spec in self._specs]

    def publish(self, catalog: Catalog) -> None:
        """Puts the records in the catalog. An experts file is the whole list of its model's routed adapters."""
        if self._routed and self._records:
            base = self._records[0].model
            names = {adapter.name for adapter in self._records}
            for old in catalog.adapter_list.records():
                if old.routed and not old.removed and old.model == base and old.name not in names:
                    catalog.adapter_list.withdraw(old)
        for adapter in self._records:
            catalog.adapter_list.publish(adapter)

    async def run(self, catalog: Catalog, roster: Roster) -> None:
        """Publishes the records again if the node soon meets a cluster, whose own may have overridden them."""
        self._joining_until = self._joining_until or time.monotonic() + JOINING_SECONDS
        if self._specs and not self._records:
            await self._describe_for_the_default_model(catalog, roster)
            self.publish(catalog)
        while self._records and not roster.peers():
            if not all(map(catalog.adapter_list.satisfies, self._records)):
                return  # the user has changed them since
            await roster.changed.next().wait()
        if time.monotonic() < self._joining_until:
            self.publish(catalog)

    async def _describe_for_the_default_model(self, catalog: Catalog, roster: Roster) -> None:
        self._warning = "Its adapters are waiting for a model: load one with `ringlet load NAME`."
        while roster.starting() or all(model.embeds for model in catalog.models()):
            await wait_at_most(roster.changed.next(), POLL_SECONDS)
        self._warning = ""
        bases = [model for model in catalog.models() if not model.embeds]
        try:
            await self._adapter_store.run(self.describe, bases)
        except ModelError as error:
            self._warning = f"It left out the adapters of its flags: {error}."
            log.error("%s", self._warning)

    def _describe(self, spec: AdapterSpec, base: Model) -> Adapter:
        adapter = self._stored(spec, base)
        if adapter is None:
            adapter = self._adapter_store.describe(spec.name, spec.source, base)
        return replace(
            adapter,
            name=spec.name,
            routed=spec in self._routed,
            examples=spec.examples,
            patterns=spec.patterns,
            sampling=spec.sampling,
        )

    def _stored(self, spec: AdapterSpec, base: Model) -> Adapter | None:
        """Finds its record from before a restart, unless its folder is here. So it needs no source."""
        path = typed_path(spec.source)
        if path.exists():
            return None
        for adapter in self._catalog_store.adapters:
            source = os.path.realpath(path) if adapter.folder else spec.source
            if (adapter.model, adapter.source) == (base.name, source) and not adapter.removed:
                return adapter
        return None
