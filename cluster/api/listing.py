"""The names that a request may give as its `model`."""

import contextlib
from dataclasses import dataclass

from cluster.control.catalog import Catalog
from cluster.control.copies import copy_named
from cluster.protocol.errors import UnknownModel
from topology.state import Model


@dataclass(frozen=True)
class Listed:
    name: str
    model: Model  # for an adapter, its base
    parent: str = ""  # an adapter's base, or what an alias or a copy stands for


def listing(catalog: Catalog) -> list[Listed]:
    """Lists the names, the default model's first. An alias is left out while the cluster lacks what it names."""
    names = [model.name for model in catalog.models()] + [adapter.name for adapter in catalog.adapters()]
    copies = [name for model in catalog.models() for name in model.copies]
    found = []
    for name in dict.fromkeys(names + [alias.name for alias in catalog.aliases()] + copies):
        with contextlib.suppress(UnknownModel):
            found.append(look_up(catalog, name))
    return found


def look_up(catalog: Catalog, name: str) -> Listed:
    """Finds what the name stands for, or raises UnknownModel."""
    is_alias = catalog.is_alias(name)
    adapter = catalog.find_adapter(name)
    if adapter:
        return Listed(name, catalog.find(adapter.model), parent=adapter.name if is_alias else adapter.model)
    model = catalog.find(name)
    other_name = name if is_alias else copy_named(name, model)
    return Listed(other_name, model, parent=model.name) if other_name else Listed(model.name, model)
