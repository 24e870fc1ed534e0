"""Model names as Ollama's clients send them."""

import contextlib

from cluster.control.catalog import Catalog
from cluster.control.copies import copy_named, own_name_is_deleted
from cluster.models.spellings import LATEST
from cluster.protocol.errors import UnknownModel


def ollama_name(catalog: Catalog, name: str) -> str:
    """Drops the `:latest` that clients add to a name without a tag, unless an alias has it.

    It raises UnknownModel for a name that was deleted while the model lives on under a copy's.
    """
    if catalog.is_alias(name):
        return name
    name = name.removesuffix(LATEST)
    model = None
    if name and not catalog.find_adapter(name) and any(each.unlisted for each in catalog.models()):
        with contextlib.suppress(UnknownModel):
            model = catalog.find(name)
    if model and own_name_is_deleted(model) and not copy_named(name, model):
        raise UnknownModel(f"{name[:200]!r} was deleted. It lives on as {', '.join(model.copies)}.", "model")
    return name


def pulled_name(catalog: Catalog, name: str) -> str:
    """Drops `:latest`. A repository's name means the GGUF of it that answers requests, if the cluster has one."""
    name = name.removesuffix(LATEST)
    with contextlib.suppress(UnknownModel):
        model = catalog.find(name)
        if model.name.partition(":")[0] == name:
            return model.name
    return name
