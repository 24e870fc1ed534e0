"""From a name that a user typed to a model's files, at one revision."""

import functools
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cluster.config.paths import typed_path
from cluster.models.folder import Folder, is_needed
from cluster.models.gguf_names import (
    DEFAULT_TAG,
    choose_gguf,
    choose_mmproj,
    gguf_models,
    is_same_gguf,
    shortest_tag,
    stem_of,
)
from cluster.models.hub import look_up
from cluster.models.installed import HUB_CLIENT, Installed, installed, read_modelfile
from cluster.models.names import NoSuchModel, split_precision
from cluster.models.recommended import recommended
from cluster.models.resolve import find_installed, is_path, resolve, was_at
from cluster.models.revisions import FolderRevisions
from cluster.models.spellings import is_from_ollama, matching, standard_name, suggestion
from cluster.protocol.preset import preset_of
from engines.errors import ModelError
from engines.formats.checkpoint import INDEX, WEIGHTS
from topology.state import Model

log = logging.getLogger(__name__)

MMPROJ_TAG = ":mmproj"  # follows a model's name in that of its mmproj's record


@dataclass(frozen=True)
class Location:
    name: str  # in the API
    precision: str
    folder: str  # empty on the hub
    revision: str
    sizes: dict[str, int]
    preset: str = ""
    mmproj: "Location | None" = None


def locate(text: str, remembered: dict[str, Model], revisions: FolderRevisions) -> Location:
    """Finds the files that a name stands for.

    `remembered` are the models that this node has served. They stand in for a hub that is out of reach,
    and for a folder that is gone.
    """
    typed, _ = split_precision(text)
    name, precision = resolve(text, remembered)
    path = typed_path(name)
    if name == typed and name and os.path.exists(path):  # noqa: PTH110 (a long name makes `Path.exists` raise)
        return _on_disk(path, precision, remembered, revisions)
    gone = next((model for model in remembered.values() if name and was_at(model, path)), None)
    if gone:
        log.warning("%s is gone, so %s is served from what the cluster has stored", path, gone.name)
        return _as_recorded(gone, precision)
    if is_path(name):
        raise NoSuchModel("there is no such folder or file on this node")
    return _by_name(name, precision, remembered, revisions, respelled=name != typed)


def _by_name(
    name: str, precision: str, remembered: dict[str, Model], revisions: FolderRevisions, respelled: bool
) -> Location:
    """Looks in other programs' folders, and then on the hub."""
    listed = {key: model for key, model in remembered.items() if not model.removed}
    known = listed.get(name)
    if known and not known.folder:
        return _on_hub(name, precision, remembered)
    here = installed()
    found = find_installed(name, here)
    if (
        found
        and found.owner != HUB_CLIENT
        and found.name != name
        and _chooses_a_file(name, precision, listed)
    ):
        found = None
    if found and found.owner != HUB_CLIENT:
        return _in_other_program(found, precision, remembered, revisions)
    if known and (respelled or "/" in name or is_from_ollama(known)):
        return _as_recorded(known, precision)
    wanted = standard_name(name)
    # The hub takes any case, but its client's cache doesn't.
    if found and found.name.lower() == wanted.lower():
        wanted = found.name
    try:
        return _on_hub(wanted, precision, remembered, shortens_tag=".gguf" in name)
    except ModelError as error:
        # A name without `org/` comes last, since the hub has a few such names of its own.
        close = matching(name, {key: list(each.sizes) for key, each in here.items()}, any_tag=False)
        if len(close) == 1 and close[0] not in (name, wanted):
            return _by_name(close[0], precision, remembered, revisions, respelled=True)
        offer = suggestion(name, [*listed, *here])
        if offer and isinstance(error, NoSuchModel) and not recommended(name):
            raise NoSuchModel(f"{error}.{offer}") from None
        raise


def _chooses_a_file(name: str, precision: str, listed: dict[str, Model]) -> bool:
    """Says whether `org/repo` means one GGUF on the hub: that of its precision, or the default that is served."""
    if "/" not in name or ":" in name or name.endswith(".gguf"):
        return False
    default = listed.get(f"{name}:{DEFAULT_TAG}")
    return precision in ("bf16", "f32") or (default is not None and not default.folder)


def _in_other_program(
    found: Installed, precision: str, remembered: dict[str, Model], revisions: FolderRevisions
) -> Location:
    try:
        preset = preset_of(read_modelfile(found.manifest, found.folder)) if found.manifest else ""
    except ValueError as error:
        raise ModelError(f"{found.manifest} is damaged: {error}") from None
    files = Folder(found.folder, found.sizes.__contains__)
    known = remembered.get(found.name)
    log.info("Found %s in the folder of %s", found.name, found.owner)
    return Location(
        name=found.name,
        precision=precision,
        folder=str(found.folder),
        revision=revisions.revision(found.name, files, known.revision if known and known.folder else ""),
        sizes=dict(files.sizes),
        preset=preset,
        mmproj=_mmproj_in(found.folder, found.mmproj, found.name, known, revisions),
    )


def _as_recorded(model: Model, precision: str) -> Location:
    mmproj = _as_recorded(model.mmproj[0], "") if model.mmproj else None
    return Location(model.name, precision, model.folder, model.revision, _sizes(model), model.preset, mmproj)


def _mmproj_in(
    folder: Path, file: str | None, owner: str, known: Model | None, revisions: FolderRevisions
) -> Location | None:
    """`known` is the last record of the model that it goes with. One that can't be read costs only images."""
    if file is None:
        return None
    name = owner + MMPROJ_TAG
    try:
        files = Folder(folder, file.__eq__)
        revision = revisions.revision(name, files, known.mmproj_revision if known and known.folder else "")
    except ModelError as error:
        log.warning("%s takes no images: %s", owner, error)
        return None
    return Location(name, "", str(folder), revision, dict(files.sizes)) if files.sizes else None


def _mmproj_on_hub(owner: str, file: str | None, known: Model | None) -> Location | None:
    """A known one stays, as a known model does."""
    if known and known.mmproj and not known.removed:
        return _as_recorded(known.mmproj[0], "")
    if file is None:
        return None
    try:
        revision, sizes = look_up(owner.partition(":")[0], lambda names: [file] if file in names else [])
    except ModelError as error:
        log.warning("%s takes no images: %s", owner, error)
        return None
    return Location(owner + MMPROJ_TAG, "", "", revision, sizes) if sizes else None


def _on_hub(name: str, precision: str, remembered: dict[str, Model], shortens_tag: bool = False) -> Location:
    """A GGUF that is chosen by default goes by its tag, so that one name never stands for two files' weights.

    With `shortens_tag`, the tag is a file's stem, and the model goes by the type at its end if it can.
    """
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

    listed: list[str] = []

    def choose(names: list[str]) -> list[str]:
        listed[:] = names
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
    if shortens_tag and tag:
        api_name = f"{repo}:{shortest_tag(listed, stem_of(min(sizes)) or tag)}"
    ggufs = sorted(filter(stem_of, sizes))
    mmproj = _mmproj_on_hub(api_name, choose_mmproj(listed, ggufs[0]), known) if ggufs else None
    return Location(
        name=api_name, precision=precision, folder="", revision=revision, sizes=sizes, mmproj=mmproj
    )


def _sizes(model: Model) -> dict[str, int]:
    return {file.name: file.size for file in model.files}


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
        mmproj = None
    elif stem is not None:
        name = stem
        folder = path.parent.resolve()
        files = Folder(folder, functools.partial(is_same_gguf, path.name))
        mmproj = choose_mmproj([each.name for each in folder.glob("*.gguf")], path.name)
    else:
        raise ModelError("that file is not a .gguf; for safetensors, name the folder that holds config.json")
    known = remembered.get(name)
    revision = revisions.revision(name, files, known.revision if known and known.folder else "")
    return Location(
        name=name,
        precision=precision,
        folder=str(folder),
        revision=revision,
        sizes=dict(files.sizes),
        mmproj=_mmproj_in(folder, mmproj, name, known, revisions),
    )
