"""From a name that a user typed to a model's files, at one revision."""

import functools
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cluster.config.paths import typed_path
from cluster.models.folder import Folder, is_needed
from cluster.models.gguf_names import DEFAULT_TAG, choose_gguf, gguf_models, is_same_gguf, stem_of
from cluster.models.hub import look_up
from cluster.models.names import split_precision
from cluster.models.revisions import FolderRevisions
from engines.errors import ModelError
from engines.formats.checkpoint import INDEX, WEIGHTS
from topology.state import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Location:
    name: str  # in the API
    precision: str
    folder: str  # empty on the hub
    revision: str
    sizes: dict[str, int]


def locate(text: str, remembered: dict[str, Model], revisions: FolderRevisions) -> Location:
    """Finds the files that a name stands for.

    `remembered` are the models that this node has served. They stand in for a hub that is out of reach,
    and for a folder that is gone.
    """
    name, precision = split_precision(text)
    path = typed_path(name)
    if name and path.exists():
        return _on_disk(path, precision, remembered, revisions)
    gone = next((model for model in remembered.values() if name and _was_at(model, path)), None)
    if gone:
        log.warning("%s is gone, so %s is served from what the cluster has stored", path, gone.name)
        return Location(gone.name, precision, gone.folder, gone.revision, _sizes(gone))
    if path.is_absolute() or name.startswith((".", "~")) or name.endswith(".gguf"):
        raise ModelError("there is no such folder or file on this node")
    return _on_hub(name, precision, remembered)


def _on_hub(name: str, precision: str, remembered: dict[str, Model]) -> Location:
    """A GGUF that is chosen by default goes by its tag, so that one name never stands for two files' weights."""
    repo, _, tag = name.partition(":")
    tagged_name = f"{repo}:{DEFAULT_TAG}"
    names_a_file = not tag and precision in ("bf16", "f32")  # in a repository of GGUFs
    on_hub = {key: model for key, model in remembered.items() if not model.folder}
    known = on_hub.get(name)
    own_files = set(_sizes(known)) if known and not known.removed and not names_a_file else set()
    default_files: set[str] = set()
    if known is None and not tag and not names_a_file and tagged_name in on_hub:
        known = on_hub[tagged_name]
        default_files.update(_sizes(known))

    def choose(names: list[str]) -> list[str]:
        if gguf_models(list(own_files)) and own_files.issubset(names):
            return sorted(own_files)
        models = gguf_models(names)
        if not tag and (WEIGHTS in names or INDEX in names or not models):
            return list(filter(is_needed, names))
        if tag or names_a_file:
            return choose_gguf(names, tag or precision)
        if len(models) == 1:
            return next(iter(models.values()))
        chosen = choose_gguf(names, DEFAULT_TAG)
        default_files.update(chosen)
        return chosen

    revision, sizes = look_up(repo, choose, (known.revision, _sizes(known)) if known else None)
    api_name = name if default_files.isdisjoint(sizes) else tagged_name
    return Location(name=api_name, precision=precision, folder="", revision=revision, sizes=sizes)


def _sizes(model: Model) -> dict[str, int]:
    return {file.name: file.size for file in model.files}


def _was_at(model: Model, path: Path) -> bool:
    if model.removed or not model.folder:
        return False
    is_gguf = any(stem_of(file.name) == model.name for file in model.files)
    if is_gguf:
        return stem_of(path.name) == model.name and os.path.realpath(path.parent) == model.folder
    return os.path.realpath(path) == model.folder


def _on_disk(
    path: Path, precision: str, remembered: dict[str, Model], revisions: FolderRevisions
) -> Location:
    if re.search("[\ud800-\udfff]", f"{path} {path.resolve()}"):
        raise ModelError("its path is not valid UTF-8, so other nodes can't be told of it; rename it")
    stem = stem_of(path.name)
    if path.is_dir():
        name = path.resolve().name if path.name in ("", "..") else path.name
        folder = path.resolve()
        files = Folder(folder)
    elif stem is not None:
        name = stem
        folder = path.parent.resolve()
        files = Folder(folder, functools.partial(is_same_gguf, path.name))
    else:
        raise ModelError("that file is not a .gguf; for safetensors, name the folder that holds config.json")
    known = remembered.get(name)
    revision = revisions.revision(name, files, known.revision if known and known.folder else "")
    return Location(
        name=name, precision=precision, folder=str(folder), revision=revision, sizes=dict(files.sizes)
    )
