"""The names that a request may give as its `model`."""

import contextlib
from dataclasses import dataclass

from cluster.control.catalog import Catalog
from cluster.protocol.errors import UnknownModel
from topology.state import Model


@dataclass(frozen=True)
class Listed:
    name: str
    model: Model  # for an adapter, its base
    parent: str = ""  # an adapter's base, or what an alias stands for


def listing(catalog: Catalog) -> list[Listed]:
    """The default model first. An alias is left out while the cluster lacks what it names."""
    names = [model.name for model in catalog.models()] + [adapter.name for adapter in catalog.adapters()]
    found = []
    for name in dict.fromkeys(names + [alias.name for alias in catalog.aliases()]):
        with contextlib.suppress(UnknownModel):
            found.append(look_up(catalog, name))
    return found


def look_up(catalog: Catalog, name: str) -> Listed:
    target = next((alias.model for alias in catalog.aliases() if alias.name == name), "")
    for adapter in catalog.adapters():
        if adapter.name == (target or name):
            return Listed(name, catalog.find(adapter.model), target or adapter.model)
    model = catalog.find(name)
    return Listed(name, model, model.name) if target else Listed(model.name, model)
