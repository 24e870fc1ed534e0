"""Tells from their names which GGUF files make one model, and which are only a model's companions."""

import contextlib
import re
from collections import defaultdict

from engines.errors import ModelError
from engines.precision import Precision

DEFAULT_TAG = "Q4_K_M"

_GGUF = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<count>\d{5}))?\.gguf", re.DOTALL)
_NO_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)
# A draft head says so first or last, or has a folder. `MTP` further inside marks a whole model that includes one.
_DRAFT = re.compile(r"(^|/)mtp[-_./]|[-_.]mtp$|(^|[-_./])(draft|dflash|eagle3)([-_./]|$)", re.IGNORECASE)


def stem_of(name: str) -> str | None:
    match = _GGUF.fullmatch(name)
    return match["stem"] if match else None


def is_same_gguf(name: str, other: str) -> bool:
    """Says whether the two are one file, or parts of one split."""
    return _split_of(name) == _split_of(other)


def gguf_models(names: list[str], with_drafts: bool = False) -> dict[str, list[str]]:
    """Returns each model's files by their stem. Drafts count as models only if there are no others."""
    splits = defaultdict[tuple[str, int], list[str]](list)
    for name in names:
        stem, count = _split_of(name)
        if stem and not _NO_MODEL.search(name):
            splits[stem, count].append(name)
    models: dict[str, list[str]] = {}
    # Of one stem, a whole file comes first, and a split that lacks a part last.
    for stem, count in sorted(splits, key=lambda split: (len(splits[split]) < split[1], split)):
        models.setdefault(stem, splits[stem, count])
    mains = {stem: files for stem, files in models.items() if not _DRAFT.search(stem)}
    return models if with_drafts or not mains else mains


def choose_gguf(names: list[str], tag: str) -> list[str]:
    """Returns the files of the model whose name ends in the tag. Only a tag that says so chooses a draft."""
    models = gguf_models(names, with_drafts=_DRAFT.search(tag) is not None)
    if not models:
        raise ModelError(f"{tag!r} is not a precision; choose from {', '.join(Precision)}")
    matching = [stem for stem in models if re.search(rf"(^|[-./_]){re.escape(tag)}$", stem, re.IGNORECASE)]
    if not matching:
        tags = ", ".join(dict.fromkeys(f":{re.split('[-./]', stem)[-1]}" for stem in models))
        raise ModelError(
            f"it has no {tag}; name one of its GGUF files, by ending the model's name with one of {tags}"
        )
    return models[min(matching, key=len)]


def shortest_tag(names: list[str], stem: str) -> str:
    """Returns the type at the end of the stem if that chooses its file, and otherwise the whole stem."""
    tag = re.split("[-./]", stem)[-1]
    if tag and tag.lower() not in set(Precision):
        with contextlib.suppress(ModelError):
            if stem_of(choose_gguf(names, tag)[0]) == stem:
                return tag
    return stem


def _split_of(name: str) -> tuple[str, int]:
    """Returns the stem, which is empty if it is no GGUF, and the number of parts, which is 0 for a whole file."""
    match = _GGUF.fullmatch(name)
    return (match["stem"], int(match["count"] or 0)) if match else ("", 0)
