"""From a name that a user typed to a model's files, at one revision."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cluster.config.paths import typed_path
from cluster.models.folder import Folder, is_needed
from cluster.models.hub import look_up, look_up_cached
from cluster.models.names import split_precision
from cluster.models.revisions import FolderRevisions
from engines.errors import ModelError
from engines.formats.checkpoint import INDEX, WEIGHTS
from engines.precision import Precision
from topology.state import Model

log = logging.getLogger(__name__)

_GGUF = re.compile(r"(?P<stem>.*?)(?P<piece>-\d{5}-of-\d{5})?\.gguf", re.DOTALL)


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
        sizes = {file.name: file.size for file in gone.files}
        return Location(gone.name, precision, gone.folder, gone.revision, sizes)
    if path.is_absolute() or name.startswith((".", "~")) or name.endswith(".gguf"):
        raise ModelError("there is no such folder or file on this node")
    repo, _, tag = name.partition(":")

    def choose(names: list[str]) -> list[str]:
        if (WEIGHTS in names or INDEX in names or not _gguf_sets(names)) and not tag:
            return list(filter(is_needed, names))
        if not tag and precision in ("bf16", "f32"):  # in a repository of GGUFs, these name a file
            return _choose_gguf(names, precision)
        return _choose_gguf(names, tag)

    try:
        revision, sizes = look_up(repo, choose)
    except ModelError:
        known = remembered.get(name)
        if known and not known.folder:
            revision = known.revision
            sizes = {file.name: file.size for file in known.files}
        else:
            cached = look_up_cached(repo, choose)
            if cached is None:
                raise
            revision, sizes = cached
    return Location(name=name, precision=precision, folder="", revision=revision, sizes=sizes)


def _was_at(model: Model, path: Path) -> bool:
    if model.removed or not model.folder:
        return False
    is_gguf = any(_stem(file.name) == model.name for file in model.files)
    if is_gguf:
        return _stem(path.name) == model.name and os.path.realpath(path.parent) == model.folder
    return os.path.realpath(path) == model.folder


def _on_disk(
    path: Path, precision: str, remembered: dict[str, Model], revisions: FolderRevisions
) -> Location:
    if re.search("[\ud800-\udfff]", f"{path} {path.resolve()}"):
        raise ModelError("its path is not valid UTF-8, so other nodes can't be told of it; rename it")
    stem = _stem(path.name)
    if path.is_dir():
        name = path.resolve().name if path.name in ("", "..") else path.name
        folder = path.resolve()
        files = Folder(folder)
    elif stem is not None:
        name = stem
        folder = path.parent.resolve()
        files = Folder(folder, lambda other: _stem(other) == name)
    else:
        raise ModelError("that file is not a .gguf; for safetensors, name the folder that holds config.json")
    known = remembered.get(name)
    revision = revisions.revision(name, files, known.revision if known and known.folder else "")
    return Location(
        name=name, precision=precision, folder=str(folder), revision=revision, sizes=dict(files.sizes)
    )


def _stem(name: str) -> str | None:
    match = _GGUF.fullmatch(name)
    return match["stem"] if match else None


def _gguf_sets(names: list[str]) -> dict[str, list[str]]:
    """Groups each model's files by their common stem. A vision projector is not a model."""
    sets: dict[str, list[str]] = {}
    for name in names:
        stem = _stem(name)
        if stem and not re.search("mmproj|imatrix", name.lower()):
            sets.setdefault(stem, []).append(name)
    return sets


def _choose_gguf(names: list[str], tag: str) -> list[str]:
    sets = _gguf_sets(names)
    if not sets:
        raise ModelError(f"{tag!r} is not a precision; choose from {', '.join(Precision)}")
    matching = [
        stem for stem in sets if not tag or re.search(rf"(^|[-./_]){re.escape(tag)}$", stem, re.IGNORECASE)
    ]
    if not matching or (not tag and len(matching) > 1):
        tags = ", ".join(dict.fromkeys(f":{re.split('[-./]', stem)[-1]}" for stem in sets))
        raise ModelError(f"name one of its GGUF files, by ending the model's name with one of {tags}")
    return sets[min(matching, key=len)]
