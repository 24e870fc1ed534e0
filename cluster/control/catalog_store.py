"""Keeps the catalog's two lists, and each model's last plan, over a restart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.config.state_file import StateFile
from cluster.control.catalog import Catalog
from cluster.tasks import Signal
from topology.state import Adapter, Model, Plan

MODELS_FORMAT = 1
ADAPTERS_FORMAT = 1


@dataclass(frozen=True)
class _ModelsFile:
    models: tuple[Model, ...] = ()
    plans: tuple[Plan, ...] = ()


@dataclass(frozen=True)
class _AdaptersFile:
    adapters: tuple[Adapter, ...] = ()


class CatalogStore:
    def __init__(self, folder: Path, number: int) -> None:
        """`number` is that of the node's identity, among those that share the folder."""
        self._models = StateFile(folder / f"models/{number}.json", MODELS_FORMAT, _ModelsFile())
        self._adapters = StateFile(folder / f"adapters/{number}.json", ADAPTERS_FORMAT, _AdaptersFile())
        # After a restart the ring keeps its order, and so each node the layers that it has on disk.
        self.last_plans = {plan.model.name: plan for plan in self._models.value.plans}

    @property
    def models(self) -> tuple[Model, ...]:
        return self._models.value.models

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self._adapters.value.adapters

    def restore(self, catalog: Catalog, fingerprint: str, flagged: Sequence[Model] = ()) -> None:
        """Puts in the catalog what was stored under the cluster key with that fingerprint.

        If `--model` named some models, as `flagged`, the others are still known, but load only on request.
        """
        self._models.adopt(fingerprint)
        self._adapters.adopt(fingerprint)
        ranks = {model.name: model.rank for model in flagged}
        for model in self.models:
            passed_over = bool(flagged) and model.name not in ranks
            rank = ranks.get(model.name, model.rank)
            catalog.model_list.merge([replace(model, unloaded=model.unloaded or passed_over, rank=rank)])
        for model in flagged:
            catalog.model_list.publish(model)
        catalog.adapter_list.merge(self.adapters)

    async def run(self, catalog: Catalog, changed: Signal) -> None:
        """Writes each change to disk."""
        while True:
            next_change = changed.next()
            await self._models.save(_ModelsFile(catalog.model_records(), tuple(self.last_plans.values())))
            await self._adapters.save(_AdaptersFile(catalog.adapter_list.records()))
            await next_change.wait()
