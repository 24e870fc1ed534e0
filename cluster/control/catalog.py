"""The models, adapters, aliases and tokens that the cluster knows. Heartbeats keep the nodes' copies alike."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from cluster.control.access_tokens import AccessTokens
from cluster.control.aliases import Aliases
from cluster.control.versioned_list import VersionedList
from cluster.models.names import split_precision
from cluster.models.spellings import candidates_of, is_from_ollama, matching, original_of, suggestion
from cluster.protocol.caller import require_admin
from cluster.protocol.errors import UnknownModel
from topology.state import IDLE, Adapter, Alias, Model, NodeId, NodeState
from topology.wanted import in_order


class Catalog:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.model_list = VersionedList[Model](self._changed)
        self.adapter_list = VersionedList[Adapter](self._changed)
        self.access_tokens = AccessTokens(on_change)
        self._aliases = Aliases()
        self._met: set[NodeId] = set()
        self._stuck: Collection[str] = ()
        self._on_change = on_change

    def model_records(self) -> tuple[Model, ...]:
        """Returns every model's record, even those marked as removed, in the order of their ranks."""
        return in_order(self.model_list.records())

    def models(self) -> list[Model]:
        """Returns the models that a request may name, with the default first."""
        listed = [model for model in self.model_records() if not model.removed]
        return sorted(listed, key=lambda model: (model.embeds, model.name in self._stuck))

    def adapters(self) -> list[Adapter]:
        """Returns the adapters that a request may name."""
        bases = {model.name for model in self.models()}
        records = self.adapter_list.records()
        return [adapter for adapter in records if not adapter.removed and adapter.model in bases]

    def aliases(self) -> tuple[Alias, ...]:
        return tuple(self._aliases.by_name.values())

    def aliases_to_announce(self, peers: Iterable[NodeState]) -> tuple[Alias, ...]:
        return self._aliases.to_announce({peer.id for peer in peers})

    def is_alias(self, name: str) -> bool:
        return name in self._aliases.by_name

    def find(self, text: str) -> Model:
        """Finds a model by its name, an alias or a copy, or raises UnknownModel. An empty text is the default.

        A name without a precision, or without a GGUF's type, matches the model as it is. So does another
        spelling of its name, if that fits no other model.
        """
        target = self._resolve(text)
        models = self.models()
        exact = next((model for model in models if model.name == target), None)
        if exact:
            return exact
        name, precision = split_precision(target)
        meant = _meant_by(name, models)
        for model in meant:
            own_precision = model.precision or model.ask.precision
            if not own_precision or precision in ("", own_precision):
                return model
        known = ", ".join(f"{model.name}:{model.precision}".rstrip(":") for model in models) or "none"
        problem = f"there is no model {text[:200]!r}." if text else "no model is loaded."
        if not meant:
            problem += suggestion(name, [each for model in models for each in (model.name, *model.copies)])
        raise UnknownModel(f"{problem} Available: {known}. Add one with `ringlet load NAME`.", "model")

    def find_adapter(self, text: str) -> Adapter | None:
        """Finds an adapter by its name or an alias."""
        name = self._resolve(text)
        return next((adapter for adapter in self.adapters() if adapter.name == name), None)

    def hear(self, state: NodeState) -> None:
        """Merges a peer's copy into this one."""
        if state.id not in self._met:
            self._met.add(state.id)
            self.model_list.meet(state.models)
            self.adapter_list.meet(state.adapters)
        self.model_list.merge(state.models)
        self.adapter_list.merge(state.adapters)
        self._aliases.hear(state)
        self.access_tokens.hear(state.access_tokens)

    def add_aliases(self, aliases: Iterable[Alias]) -> None:
        """Adds those of this node's flags, which outrank its peers'."""
        self._aliases.add_own(aliases)

    def end_aliases(self, aliases: Iterable[Alias]) -> None:
        """Names those that this node's flags made at earlier starts, which older nodes may still repeat."""
        self._aliases.end(aliases)

    def pass_over(self, stuck: Collection[str]) -> None:
        """Names the models that can't answer just now. One of them is the default only if no other can be."""
        self._stuck = stuck

    def add(self, model: Model, afresh: bool) -> None:
        """Publishes the model without changing the default. `afresh` makes nodes that failed try again."""
        old = self.model_list.get(model.name)
        if afresh and old:
            self.model_list.amend(old)
        ranks = {known.name: known.rank for known in self.models()}
        last_rank = max(ranks.values(), default=-1) + 1
        cause = old.unload_cause if old and not old.removed and model.unloaded else ""
        self.model_list.publish(replace(model, rank=ranks.get(model.name, last_rank), unload_cause=cause))

    def set_split(self, model: Model) -> None:
        """Gives a known model that record's split. `add` alone would never return it to `auto`."""
        old = self.model_list.get(model.name)
        if (
            old
            and old.revision == model.revision
            and (old.ask.split, old.division) != (model.ask.split, model.division)
        ):
            self.model_list.amend(
                replace(old, ask=replace(old.ask, split=model.ask.split), division=model.division)
            )

    def wake(self, model: Model) -> None:
        """Loads the model if it is unloaded. A guest's request may undo only an unloading for idleness."""
        if model.unloaded:
            if model.unload_cause != IDLE:
                require_admin(f"load {model.name}, which is unloaded")
            self.model_list.amend(replace(model, unloaded=False, unload_cause=""))

    def expect_images(self, model: Model) -> None:
        if not model.gets_images:
            self.model_list.amend(replace(model, gets_images=True))

    def unload(self, model: Model, cause: str = "") -> None:
        self.model_list.amend(replace(model, unloaded=True, keep_alive=0, unload_cause=cause))

    def keep_alive(self, model: Model, seconds: float) -> None:
        """Wakes the model, and sets its `keep_alive`, whose idle seconds start now."""
        if seconds or model.keep_alive or model.unloaded:
            self.model_list.amend(replace(model, unloaded=False, keep_alive=seconds, unload_cause=""))

    def set_copies(self, model: Model, copies: Iterable[str], unlisted: bool) -> None:
        changed = replace(model, copies=tuple(copies), unlisted=unlisted)
        if changed != model:
            self.model_list.amend(changed)

    def _resolve(self, name: str) -> str:
        alias = self._aliases.by_name.get(name)
        return alias.model if alias else name

    def _changed(self) -> None:
        """Withdraws the adapters of removed models, and tells the owner of the change."""
        removed = {model.name for model in self.model_list.records() if model.removed}
        adapters = self.adapter_list.records()
        self.adapter_list.withdraw(*(a for a in adapters if a.model in removed and not a.removed))
        self._on_change()


def _meant_by(name: str, models: list[Model]) -> list[Model]:
    """Returns the models that a name without a precision stands for, the best first."""
    exact = [model for model in models if name in ("", model.name)]
    original = original_of(name, models)
    if original and not exact:
        return [original]
    # To Ollama, no tag is the tag `latest`, and not any tag.
    tagged = [m for m in models if m.name.partition(":")[0] == name and not is_from_ollama(m)]
    if exact or tagged:
        return exact + tagged
    spelled = matching(name, candidates_of(models))
    return [model for model in models if [model.name] == spelled]
