"""Keeps the catalog over a restart, and this node's disk in step with it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cluster.errors import SetupError
from cluster.models.library import Library
from cluster.peers.roster import Roster
from cluster.storage import read_record, write_record
from topology.state import Model, Plan

log = logging.getLogger(__name__)

MODELS_FORMAT = 1
JOINING_SECONDS = 30  # a cluster that is met this soon is the one that the node's flags were meant for
TIDY_SECONDS = 0.5
TIDY_PASSES = 60  # a download that was under way may still land, and Windows holds files that were mapped
_MODELS, _PLANS = TypeAdapter(list[Model]), TypeAdapter(list[Plan])


class Keeper:
    def __init__(self, path: Path) -> None:
        self._path = path
        record = read_record(path, MODELS_FORMAT, cluster=str, models=list, plans=list) or {}
        try:
            self.stored = {model.name: model for model in _MODELS.validate_python(record.get("models", []))}
            # After a restart the ring keeps its order, and so each node the layers that it has on disk.
            self.last_plans = {
                plan.model.name: plan for plan in _PLANS.validate_python(record.get("plans", []))
            }
        except ValidationError:
            raise SetupError(f"{path} is damaged; restore it, or delete it to start afresh") from None
        self._cluster = record.get("cluster")

    def restore(self, roster: Roster, cluster: str, asked: Sequence[Model]) -> None:
        """With `--model`, the others are still known, but load only on request."""
        ranks = {model.name: model.rank for model in asked}
        for model in self.stored.values() if cluster == self._cluster else ():
            unloaded = model.unloaded or (bool(asked) and model.name not in ranks)
            roster.catalog.merge([replace(model, unloaded=unloaded, rank=ranks.get(model.name, model.rank))])
        for model in asked:
            roster.catalog.ask(model)
        self._cluster = cluster

    async def run(self, roster: Roster, asked: Sequence[Model]) -> None:
        saved: tuple[list[Model], list[Plan]] = ([], [])
        deadline = time.monotonic() + JOINING_SECONDS
        while True:
            changed = roster.changed.next()
            if asked and roster.peers():
                # The cluster's own records may have overridden the flags. Those that ask for more now win.
                for model in asked if time.monotonic() < deadline else ():
                    roster.catalog.ask(model)
                asked = ()
            if (current := (list(roster.catalog.records()), list(self.last_plans.values()))) != saved:
                await asyncio.to_thread(self._save, *(saved := current))
            await changed.wait()

    async def tidy(self, roster: Roster, library: Library) -> None:
        """Deletes removed models, and a model's other revisions once it runs on a new one."""
        passes = Counter[tuple[str, int]]()
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            nodes = roster.nodes()
            for model in nodes[0].models:
                running = [
                    holding
                    for node in nodes
                    for holding in node.holdings
                    if holding.plan.model.name == model.name
                ]
                renewed = any(h.ready for h in running) and all(
                    h.plan.model.revision == model.revision for h in running
                )
                if (not running if model.removed else renewed) and passes[
                    model.name, model.version
                ] < TIDY_PASSES:
                    passes[model.name, model.version] += 1
                    for each in (model, *(model.drafts if model.removed else ())):
                        await library.run(
                            library.remove, each.name, _revisions_in_use(each.name, nodes[0].models)
                        )

    def _save(self, models: list[Model], plans: list[Plan]) -> None:
        try:
            write_record(
                self._path,
                MODELS_FORMAT,
                cluster=self._cluster,
                models=_MODELS.dump_python(models),
                plans=_PLANS.dump_python(plans),
            )
        except OSError as error:
            log.warning(
                "The list of models won't outlast a restart: can't write %s: %s", self._path, error.strerror
            )


def _revisions_in_use(name: str, models: Sequence[Model]) -> set[str]:
    """As a model, or as another's draft."""
    return {
        m.revision for model in models if not model.removed for m in (model, *model.drafts) if m.name == name
    }
