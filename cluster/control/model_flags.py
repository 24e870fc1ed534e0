"""The models that `--model` names, with `--context`, `--placement`, `--draft` and their like."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from cluster.config.settings import Settings
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore, FlaggedOptions, LastFlags
from cluster.control.describer import ModelDescriber
from cluster.models.folder import served_files
from cluster.models.repository import ModelRepository
from cluster.peers.roster import JOINING_SECONDS, Roster
from cluster.protocol.errors import SetupError
from engines.errors import ModelError
from topology.drafts import set_draft
from topology.state import Alias, Model

log = logging.getLogger(__name__)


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
        self._last = store.flags or _flags_of_the_release(store.models)
        self._stored_names = [model.name for model in store.models]
        self._joining_until = 0.0
        self._unshared: dict[str, Model] = {}  # as edited, with no new version
        self.models: list[Model] = []  # in the order of the flags

    async def describe(self) -> None:
        known = {model.name: model for model in self._store.models}
        self.models = await self._repository.run(self._describe_all, known)

    def publish(self, catalog: Catalog) -> None:
        """Applies the flags at the start. A stored record may be stale, so no option raises its version yet."""
        self._joining_until = time.monotonic() + JOINING_SECONDS
        self._apply(catalog, catalog.model_list.edit)
        stored = {model.name: model for model in self._store.models}
        for model in catalog.models():
            old = stored.get(model.name, model)
            if model.name in self._last.unshared or (old.ask, old.files) != (model.ask, model.files):
                self._unshared[model.name] = model
        catalog.end_aliases(self._last.aliases)
        self._remember()

    async def run(self, catalog: Catalog, roster: Roster) -> None:
        """Makes the flags hold on every node, once this one has heard a peer's records."""
        while not roster.peers():
            await roster.changed.next().wait()
        self._share(catalog)
        if time.monotonic() >= self._joining_until:
            return
        known = {model.name: model for model in catalog.models()}
        if any(_has_another_revision(model, known) for model in self.models):
            try:  # this node's folder may hold the very bytes that the cluster has under another revision
                self.models = await self._repository.run(self._describe_all, known)
            except ModelError as error:
                log.warning("%s", error)
        self._apply(catalog, catalog.model_list.amend)
        self._joining_until = 0

    def _apply(self, catalog: Catalog, change: Callable[[Model], None]) -> None:
        last = {options.model: options for options in self._last.models}
        flagged = {model.name: model for model in self.models}
        for old in catalog.models():
            new = old
            placement = self._settings.placement
            if old.name in self._stored_names and placement and placement != self._last.placement:
                new = replace(new, ask=replace(new.ask, placement=placement))
            model = flagged.get(old.name)
            if model:
                new = _with_options(
                    new, self._options_of(model), last.get(old.name, FlaggedOptions(old.name))
                )
            if model and model.folder and model.revision == old.revision:
                new = replace(
                    new, files=model.files
                )  # a template that was passed over may have been copied in
            new = replace(new, files=served_files(new))
            if new != old:
                change(new)
        for model in self.models:
            catalog.model_list.publish(model)

    def _share(self, catalog: Catalog) -> None:
        """Restores each edit that has lost a tie with a peer's copy of the same record."""
        for edited in self._unshared.values():
            now = catalog.model_list.get(edited.name) or edited
            if now.removed or (now.version, now.revision) != (edited.version, edited.revision):
                continue
            if (now.ask, now.files) != (edited.ask, edited.files):
                new = replace(
                    now, ask=edited.ask, files=edited.files, drafts=edited.drafts, costs=edited.costs
                )
                catalog.model_list.amend(new)
        self._unshared.clear()
        self._remember()

    def _remember(self) -> None:
        models = {options.model: options for options in self._last.models}
        models |= {model.name: self._options_of(model) for model in self.models}
        given = [Alias(name, model) for name, model in self._settings.aliases]
        self._store.flags = LastFlags(
            placement=self._settings.placement,
            models=tuple(models.values()),
            aliases=tuple(dict.fromkeys([*self._last.aliases, *given])),
            unshared=tuple(self._unshared),
        )

    def _options_of(self, model: Model) -> FlaggedOptions:
        ask = model.ask
        return FlaggedOptions(
            model.name,
            self._settings.placement,
            ask.template,
            ask.draft,
            self._settings.replicas,
            self._settings.split,
        )

    def _describe_all(self, known: dict[str, Model]) -> list[Model]:
        settings = self._settings
        models: dict[str, Model] = {}
        for rank, text in enumerate(settings.models):
            model = self._describer.describe(text, settings.context or 0, settings.placement or "auto", known)
            model = self._describer.with_kv(replace(model, rank=rank), settings.kv)
            model = self._describer.with_split(model, settings.split)
            model = replace(model, ask=replace(model.ask, replicas=settings.replicas))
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


def _flags_of_the_release(stored: Sequence[Model]) -> LastFlags:
    """Release 70dc826 stored no flags, so whatever a flag can have left in force counts as this node's."""
    models = (FlaggedOptions(each.name, template=each.ask.template, draft=each.ask.draft) for each in stored)
    return LastFlags(placement="memory", models=tuple(models))


def _with_options(old: Model, now: FlaggedOptions, last: FlaggedOptions) -> Model:
    """Changes a record's options, and leaves its revision, precision and context as they were settled."""
    placement = _in_force(old.ask.placement, now.placement, last.placement) or "auto"
    template = _in_force(old.ask.template, now.template, last.template)
    split = "" if now.split == "auto" else _in_force(old.ask.split, now.split, last.split)
    replicas = _in_force(old.ask.replicas, now.replicas, last.replicas)
    new = replace(
        old, ask=replace(old.ask, placement=placement, split=split, template=template, replicas=replicas)
    )
    if old.ask.draft and not _in_force(old.ask.draft, now.draft, last.draft):
        return set_draft(new, "", None)
    return new


def _in_force(recorded: str, given: str, given_last: str) -> str:
    """Returns an option's value, which is empty if the flag that set it has been dropped."""
    if given:
        return given
    return "" if recorded == given_last else recorded


def _has_another_revision(model: Model, known: dict[str, Model]) -> bool:
    return bool(model.folder) and known.get(model.name, model).revision != model.revision
