"""Decides whether a typed name means a model that is already here. It looks at the disk, but not at the network."""

import os
from collections.abc import Mapping
from pathlib import Path

from cluster.config.paths import typed_path
from cluster.models.gguf_names import DEFAULT_TAG, stem_of
from cluster.models.installed import HUB_CLIENT, LM_STUDIO, OLLAMA, Installed, installed
from cluster.models.names import split_precision
from cluster.models.spellings import (
    LATEST,
    candidates_of,
    is_file_on_hub,
    is_hub_address,
    matching,
    original_of,
    standard_name,
)
from engines.errors import ModelError
from topology.state import Model


def resolve(text: str, remembered: Mapping[str, Model]) -> tuple[str, str]:
    """Returns the name and the precision. The name is a known model's or Ollama's, if the text is one's spelling."""
    listed = {key: model for key, model in remembered.items() if not model.removed}
    if text in listed:
        return text, ""
    name, precision = split_precision(text)
    path = typed_path(name)
    if not name or name in listed or is_path(name) or os.path.exists(path):  # noqa: PTH110
        return name, precision
    original = original_of(name, listed.values())
    if original:
        return original.name, precision
    here = installed()
    for typed, rest in ((text, ""), (name, precision)):  # Ollama's tag may look like a precision
        own = _ollamas_own(typed, here)
        if own:
            return own.name, rest
    meant = matching(name, candidates_of(listed.values()), any_tag=False)
    if len(meant) > 1:
        raise ModelError(f"it could mean {' or '.join(meant)}")
    return meant[0] if meant else name, precision


def find_installed(name: str, here: Mapping[str, Installed]) -> Installed | None:
    """Finds a model of another program's by its whole name, in any spelling."""
    own = _ollamas_own(name, here)
    wanted = standard_name(name)
    if own or "/" not in wanted:
        return own
    found = [here[key] for key in matching(wanted, {key: list(each.sizes) for key, each in here.items()})]
    if len(found) == 1:
        return found[0]
    if any(each.owner == HUB_CLIENT for each in found):
        return None  # the hub's own choice is then read from that cache, if it is there
    default = (each for each in found if each.owner == LM_STUDIO and each.name.endswith(f":{DEFAULT_TAG}"))
    return next(default, None)


def is_path(name: str) -> bool:
    """Says whether the name can only be a path."""
    if is_hub_address(name) or is_file_on_hub(name):
        return False
    return typed_path(name).is_absolute() or name.startswith((".", "~")) or name.endswith(".gguf")


def was_at(model: Model, path: Path) -> bool:
    if model.removed or not model.folder:
        return False
    is_gguf = any(stem_of(file.name) == model.name for file in model.files)
    if is_gguf:
        return stem_of(path.name) == model.name and os.path.realpath(path.parent) == model.folder
    return os.path.realpath(path) == model.folder


def _ollamas_own(name: str, here: Mapping[str, Installed]) -> Installed | None:
    wanted = name.lower().removesuffix(LATEST)
    return next(
        (each for each in here.values() if each.owner == OLLAMA and each.name.lower() == wanted), None
    )
