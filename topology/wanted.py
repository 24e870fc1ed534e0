"""The models that the cluster should serve. Nodes merge their lists, in any order, to the same list."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from topology.state import Model


def merge(known: Mapping[str, Model], heard: Iterable[Model]) -> dict[str, Model]:
    merged = dict(known)
    for model in heard:
        mine = merged.setdefault(model.name, model)
        if mine != model:
            merged[model.name] = max(mine, model, key=_weight)
    return merged


def _weight(model: Model) -> tuple[int, bool, bool, int, str]:
    # The longer wins a tie: an older node passes a record on without the fields that it doesn't know.
    return model.version, not model.unloaded, model.settled, len(repr(model)), repr(model)


def amend(model: Model, **changes: Any) -> Model:
    """A record that overrides `model`."""
    return replace(model, version=model.version + 1, **changes)


def ask(known: Mapping[str, Model], model: Model) -> dict[str, Model]:
    """A `--model` or a `load`. Asking for what the cluster already serves changes nothing."""
    old = known.get(model.name)
    if old and _satisfies(old, model):
        return dict(known)
    return {**known, model.name: replace(model, version=old.version + 1 if old else 1)}


def _satisfies(old: Model, new: Model) -> bool:
    pinned = not (old.folder or new.folder)  # a model from the hub stays at its revision
    return (
        not old.unloaded
        and (pinned or old.revision == new.revision)
        and new.ask.precision in ("", old.precision or old.ask.precision)
        and new.ask.context in (0, old.context or old.ask.context)
        and new.ask.placement in ("auto", old.ask.placement)
        and new.ask.draft in ("", old.ask.draft or "ngram")
        and new.ask.template in ("", old.ask.template)
    )


def in_order(known: Mapping[str, Model]) -> tuple[Model, ...]:
    """The cluster's default first."""
    return tuple(
        sorted(known.values(), key=lambda model: (model.embeds, model.unloaded, model.rank, model.name))
    )
