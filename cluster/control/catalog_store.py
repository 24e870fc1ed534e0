"""Keeps the catalog's two lists, and each model's last plan, over a restart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.config.state_file import StateFile
from cluster.control.catalog import Catalog
from cluster.tasks import Signal
from topology.protocol_1 import with_kv_unmarked
from topology.state import IDLE, Adapter, Alias, Model, Plan
from topology.wanted import carry

MODELS_FORMAT = 1
ADAPTERS_FORMAT = 1
CARRIED_RANK = 1000  # after the models of any cluster that the node joins


@dataclass(frozen=True)
class FlaggedOptions:
    """What this node's flags asked of a model when `--model` last named it. An absent flag is empty."""

    model: str
    placement: str = ""
    template: str = ""
    draft: str = ""
    replicas: str = ""
    split: str = ""


@dataclass(frozen=True)
class LastFlags:
    """The flags of earlier starts, by which a node tells one that was dropped from one that it never had."""

    placement: str = ""
    models: tuple[FlaggedOptions, ...] = ()
    aliases: tuple[Alias, ...] = ()  # of every start
    unshared: tuple[str, ...] = ()  # the models whose records the flags have edited since a peer was last met


@dataclass(frozen=True)
class _ModelsFile:
    models: tuple[Model, ...] = ()
    plans: tuple[Plan, ...] = ()
    flags: LastFlags | None = None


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
        self.flags = self._models.value.flags  # None in a new home, and in one of release 70dc826

    @property
    def models(self) -> tuple[Model, ...]:
        return tuple(
            map(with_kv_unmarked, self._models.value.models)
        )  # protocol 1 stores them as it got them

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self._adapters.value.adapters

    def restore(self, catalog: Catalog, fingerprint: str, flagged: Sequence[Model] = ()) -> None:
        """Puts in the catalog what was stored. `fingerprint` is that of the cluster key.

        If `--model` named some models, as `flagged`, the others are still known, but load only on request.
        """
        self._models.adopt(fingerprint, _carry_models)
        self._adapters.adopt(fingerprint, _carry_adapters)
        ranks = {model.name: model.rank for model in flagged}
        for model in self.models:
            passed_over = bool(flagged) and model.name not in ranks
            restored = replace(model, rank=ranks.get(model.name, model.rank))
            if passed_over and not model.unloaded:  # no admin unloaded it, so a guest may load it again
                restored = replace(restored, unloaded=True, unload_cause=IDLE)
            catalog.model_list.merge([restored])
        catalog.adapter_list.merge(self.adapters)

    async def run(self, catalog: Catalog, changed: Signal) -> None:
        """Writes each change to disk."""
        while True:
            next_change = changed.next()
            plans = tuple(self.last_plans.values())
            await self._models.save(_ModelsFile(catalog.model_records(), plans, self.flags))
            await self._adapters.save(_AdaptersFile(catalog.adapter_list.records()))
            await next_change.wait()


def _carry_models(stored: _ModelsFile) -> _ModelsFile:
    """Keeps the models under a new key, which may be another cluster's. So removals are forgotten."""
    kept = sorted((model for model in stored.models if not model.removed), key=lambda model: model.rank)
    models = (replace(carry(model), rank=rank) for rank, model in enumerate(kept, CARRIED_RANK))
    return replace(stored, models=tuple(models))


def _carry_adapters(stored: _AdaptersFile) -> _AdaptersFile:
    return _AdaptersFile(tuple(carry(each) for each in stored.adapters if not each.removed))
