"""The models that the cluster knows. Each node has a copy, which heartbeats keep alike."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from cluster.models.names import split_precision
from cluster.protocol.errors import UnknownModel
from topology import wanted
from topology.state import Adapter, Alias, Model, NodeState


class Catalog:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._records: dict[str, Model] = {}
        self._adapters: dict[str, Adapter] = {}
        self._aliases: dict[str, Alias] = {}
        self._on_change = on_change

    def records(self) -> tuple[Model, ...]:
        """With those that were removed."""
        return wanted.in_order(self._records)

    def models(self) -> list[Model]:
        """The default first."""
        return [model for model in self.records() if not model.removed]

    def find(self, text: str) -> Model:
        """A name without a precision, or without a GGUF's type, matches the model as it is."""
        name, precision = split_precision(alias.model if (alias := self._aliases.get(text)) else text)
        models = self.models()
        for model in sorted(models, key=lambda model: model.name != name):
            own = model.precision or model.ask.precision
            if name in ("", model.name, model.name.partition(":")[0]) and (precision in ("", own) or not own):
                return model
        known = ", ".join(f"{m.name}:{m.precision}".rstrip(":") for m in models) or "none"
        problem = f"there is no model {text[:200]!r}" if text else "no model is loaded"
        raise UnknownModel(f"{problem}. Available: {known}. Add one with `ringlet load NAME`.", "model")

    def adapter_records(self) -> tuple[Adapter, ...]:
        """With those that were removed."""
        return tuple(self._adapters.values())

    def adapters(self) -> list[Adapter]:
        bases = {model.name for model in self.models()}
        return [a for a in self._adapters.values() if not a.removed and a.model in bases]

    def aliases(self) -> tuple[Alias, ...]:
        return tuple(self._aliases.values())

    def hear(self, state: NodeState) -> None:
        self.merge(state.models)
        self.merge_adapters(state.adapters)
        self.add_aliases(state.aliases)

    def add_aliases(self, aliases: Iterable[Alias]) -> None:
        """A name keeps the meaning that this node heard first, and it hears its own flags before any peer's."""
        for alias in aliases:
            self._aliases.setdefault(alias.name, alias)

    def merge_adapters(self, adapters: Iterable[Adapter]) -> None:
        merged = dict(self._adapters)
        for adapter in adapters:
            mine = merged.setdefault(adapter.name, adapter)
            if mine != adapter:
                merged[adapter.name] = max(mine, adapter, key=lambda a: (a.version, not a.removed, repr(a)))
        if merged != self._adapters:
            self._adapters = merged
            self._on_change()

    def merge(self, models: Iterable[Model]) -> None:
        self._set(wanted.merge(self._records, models))

    def ask(self, model: Model) -> None:
        self._set(wanted.ask(self._records, model))

    def add(self, model: Model, afresh: bool) -> None:
        """Like `ask`, but it leaves the cluster's default as it is. `afresh` makes nodes that failed try again."""
        if afresh and (old := self._records.get(model.name)):
            self.merge([wanted.amend(old)])
        ranks = {known.name: known.rank for known in self.models()}
        self.ask(replace(model, rank=ranks.get(model.name, max(ranks.values(), default=-1) + 1)))

    def wake(self, model: Model) -> None:
        if model.unloaded:
            self.merge([wanted.amend(model, unloaded=False)])

    def unload(self, model: Model, remove: bool = False) -> None:
        self.merge([wanted.amend(model, unloaded=True, removed=remove)])

    def _set(self, records: dict[str, Model]) -> None:
        if records != self._records:
            self._records = records
            self._on_change()
