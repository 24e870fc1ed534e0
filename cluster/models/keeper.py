"""Keeps the catalog over a restart, and this node's disk in step with it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cluster.errors import SetupError
from cluster.models.library import Library
from cluster.peers.roster import Roster
from cluster.storage import read_record, write_record
from topology.state import Model

log = logging.getLogger(__name__)

MODELS_FORMAT = 1
JOINING_SECONDS = 30  # a cluster that is met this soon is the one that the node's flags were meant for
_MODELS = TypeAdapter(list[Model])


class Keeper:
    def __init__(self, path: Path) -> None:
        self._path = path
        record = read_record(path, MODELS_FORMAT, cluster=str, models=list) or {"cluster": "", "models": []}
        try:
            self.stored = {model.name: model for model in _MODELS.validate_python(record["models"])}
        except ValidationError:
            raise SetupError(f"{path} is damaged; restore it, or delete it to start afresh") from None
        self._cluster = record["cluster"]

    def restore(self, roster: Roster, cluster: str, asked: Sequence[Model]) -> None:
        """With `--model`, the others are still known, but load only on request."""
        stored = dict(self.stored) if cluster == self._cluster else {}
        for model in asked:
            stored.pop(model.name, None)
            roster.catalog.ask(model)
        roster.catalog.merge(replace(model, unloaded=True) if asked else model for model in stored.values())
        self._cluster = cluster

    async def run(self, roster: Roster, library: Library, asked: Sequence[Model]) -> None:
        saved: tuple[Model, ...] = ()
        deadline = time.monotonic() + JOINING_SECONDS
        while True:
            changed = roster.changed.next()
            if asked and roster.peers():
                # The cluster's own records may have overridden the flags. Those that ask for more now win.
                for model in asked if time.monotonic() < deadline else ():
                    roster.catalog.ask(model)
                asked = ()
            if (records := roster.catalog.records()) != saved:
                for model in records:
                    if model.removed and model not in saved:
                        await library.run(library.remove, model.name)
                await asyncio.to_thread(self._save, saved := records)
            await changed.wait()

    def _save(self, records: Sequence[Model]) -> None:
        try:
            write_record(
                self._path, MODELS_FORMAT, cluster=self._cluster, models=_MODELS.dump_python(list(records))
            )
        except OSError as error:
            log.warning(
                "The list of models won't outlast a restart: can't write %s: %s", self._path, error.strerror
            )
