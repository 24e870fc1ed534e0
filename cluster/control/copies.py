"""A model's further names, as Ollama's `cp` and `rm` treat them: the weights stay for as long as any name does."""

from cluster.control.catalog import Catalog
from cluster.models.names import split_precision
from cluster.models.spellings import LATEST, candidates_of, matching, original_of
from cluster.protocol.errors import InvalidRequest
from topology.state import Model

MAX_COPIES = 64  # of one model. They travel with its record.


def copy_named(name: str, model: Model) -> str:
    """Returns the model's copy that the name stands for, or ""."""
    wanted = split_precision(name)[0].lower().removesuffix(LATEST)
    return next((copy for copy in model.copies if copy.lower() == wanted), "")


def own_name_is_deleted(model: Model) -> bool:
    """An unlisted name still stands while a copy is only another spelling of it, such as its short name."""
    return model.unlisted and not _spellings(model)


def add_copy(catalog: Catalog, model: Model, name: str, in_place: bool = False) -> None:
    """Gives the model a further name, which another model's copy gives up. `in_place` unlists its own."""
    if name.lower() == model.name.lower():
        catalog.set_copies(model, model.copies, unlisted=False)
        return
    taken = [each.name for each in catalog.models()] + [each.name for each in catalog.adapters()]
    if name.lower() in map(str.lower, taken + [alias.name for alias in catalog.aliases()]):
        raise InvalidRequest(f"a model, an adapter or an alias is already called {name}", "destination")
    if copy_named(name, model):
        return
    if len(model.copies) >= MAX_COPIES:
        raise InvalidRequest(f"{model.name} has {MAX_COPIES} copies, which is the limit", "destination")
    last_owner = original_of(name, catalog.models())
    if last_owner:  # it keeps its weights, under its own name if it has no other
        rest = [copy for copy in last_owner.copies if copy.lower() != name.lower()]
        catalog.set_copies(last_owner, rest, last_owner.unlisted and bool(rest))
    catalog.set_copies(model, [*model.copies, name], model.unlisted or in_place)


def delete_name(catalog: Catalog, model: Model, name: str) -> None:
    """Deletes a copy or the model's own name. With its last name, the model is removed."""
    copy = copy_named(name, model)
    deleted = [copy] if copy else _spellings(model)
    rest = [each for each in model.copies if each not in deleted]
    unlisted = model.unlisted or not copy
    if unlisted and not rest:
        catalog.model_list.withdraw(model)
    else:
        catalog.set_copies(model, rest, unlisted)


def remove(catalog: Catalog, model: Model, name: str) -> str:
    """Removes the model with all its names, unless the name is a copy that `cp` made. Returns what went."""
    copy = copy_named(name, model)
    if copy and copy not in _spellings(model):
        delete_name(catalog, model, copy)
        return copy
    catalog.model_list.withdraw(model)
    return model.name


def reveal(catalog: Catalog, model: Model) -> None:
    """Brings back the model's own name, if that was deleted."""
    if own_name_is_deleted(model):
        catalog.set_copies(model, model.copies, unlisted=False)


def _spellings(model: Model) -> list[str]:
    return [copy for copy in model.copies if matching(copy, candidates_of([model]))]
