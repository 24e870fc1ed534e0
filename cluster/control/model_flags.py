"""The models that `--model` names, with `--context`, `--placement`, `--draft` and `--chat-template`."""

import logging
import time
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore, FlaggedOptions, LastFlags
from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.peers.roster import JOINING_SECONDS, Roster
from cluster.protocol.errors import SetupError
from engines.errors import ModelError
from topology.drafts import set_draft
from topology.state import Model

log = logging.getLogger(__name__)

# Release 70dc826 stored no flags. Of its two placements, only this one can have been left in force by a flag.
_UNKNOWN_FLAGS = LastFlags(placement="memory")


class ModelFlags:
    """Turns the flags into records, and publishes them.

    A flag that is given holds. One that is absent leaves the record alone, since another node may have set
    it, unless this node gave it at its last start.
    """

    def __init__(
        self, settings: Settings, describer: ModelDescriber, repository: ModelRepository, store: CatalogStore
    ) -> None:
        self._settings = settings
        self._describer = describer
        self._repository = repository
        self._store = store
        self._last = store.flags or _UNKNOWN_FLAGS
        self._stored_names = [model.name for model in store.models]
        self._joining_until = 0.0
        self.models: list[Model] = []  # in the order of the flags

    async def describe(self) -> None:
        known = {model.name: model for model in self._store.models}
        self.models = await self._repository.run(self._describe_all, known)

    def publish(self, catalog: Catalog) -> None:
        self._joining_until = time.monotonic() + JOINING_SECONDS
        placement = self._settings.placement
        if placement and placement != self._last.placement:
            for name in self._stored_names:
                self._amend(catalog, FlaggedOptions(name, placement), last=FlaggedOptions(name))
        remembered = {options.model: options for options in self._last.models}
        for model in self.models:
            options = FlaggedOptions(model.name, placement, model.ask.template, model.ask.draft)
            self._amend(catalog, options, remembered.get(model.name, FlaggedOptions(model.name)))
            catalog.model_list.publish(model)
            remembered[model.name] = options
        self._store.flags = LastFlags(placement, tuple(remembered.values()))

    async def run(self, catalog: Catalog, roster: Roster) -> None:
        """Publishes the records again if the node soon meets a cluster, whose own may have overridden them."""
        while not roster.peers():
            await roster.changed.next().wait()
        if time.monotonic() >= self._joining_until:
            return
        known = {model.name: model for model in catalog.models()}
        if any(_has_another_revision(model, known) for model in self.models):
            try:  # this node's folder may hold the very bytes that the cluster has under another revision
                self.models = await self._repository.run(self._describe_all, known)
            except ModelError as error:
                log.warning("%s", error)
        self.publish(catalog)
        self._joining_until = 0

    def _describe_all(self, known: dict[str, Model]) -> list[Model]:
        settings = self._settings
        models: dict[str, Model] = {}
        for rank, text in enumerate(settings.models):
            model = self._describer.describe(text, settings.context or 0, settings.placement or "auto", known)
            model = replace(model, rank=rank)
            if rank == 0 and settings.chat_template:
                model = self._describer.with_template(model, settings.chat_template)
            if settings.draft in ("ngram", "off") or (settings.draft and rank == 0):
                model = self._describer.with_draft(model, settings.draft, known)
            if model.name in models:
                raise SetupError(
                    f"--model names {model.name} twice; a cluster serves a model at one precision"
                )
            models[model.name] = model
        return list(models.values())

    @staticmethod
    def _amend(catalog: Catalog, now: FlaggedOptions, last: FlaggedOptions) -> None:
        """Changes a record's options, and leaves its revision, precision and context as they were settled."""
        old = catalog.model_list.get(now.model)
        if old is None or old.removed:
            return
        placement = _in_force(old.ask.placement, now.placement, last.placement) or "auto"
        template = _in_force(old.ask.template, now.template, last.template)
        new = replace(old, ask=replace(old.ask, placement=placement, template=template))
        if old.ask.draft and not _in_force(old.ask.draft, now.draft, last.draft):
            new = set_draft(new, "", None)
        if new != old:
            catalog.model_list.amend(new)


def _in_force(recorded: str, given: str, given_last: str) -> str:
    """Returns an option's value, which is empty if the flag that set it has been dropped."""
    if given:
        return given
    return "" if recorded == given_last else recorded


def _has_another_revision(model: Model, known: dict[str, Model]) -> bool:
    return bool(model.folder) and known.get(model.name, model).revision != model.revision
