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
_TYPE = re.compile(r"(?<![a-z0-9])((ud|i1)[-.])?([it]?q\d\w*|b?fp?(16|32)|mxfp4\w*)(?![a-z0-9])")
# An encoder is held in 16 bits, so these lose nothing, and the smaller come first.
_MMPROJ_TYPES = ("bf16", "f16", "fp16", "f32", "fp32")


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


def choose_mmproj(names: list[str], model_file: str) -> str | None:
    """Returns the mmproj that goes with one of the files of a folder or a repository.

    It is named for the model or, where there is no other model, it may be named for nothing.
    """
    own = _words(model_file)
    is_alone = all(_words(files[0]) == own for files in gguf_models(names).values())
    ranks = {}
    for name in names:
        if "mmproj" not in name.rpartition("/")[2].lower() or stem_of(name) is None:
            continue
        words = _words(name)
        if (words <= own or own <= words) and (is_alone or (words and own)):
            types = [kind for kind in _MMPROJ_TYPES if kind in re.split("[-._/]", name.lower())]
            precision = _MMPROJ_TYPES.index(types[0]) if types else len(_MMPROJ_TYPES)
            ranks[name] = (len(words ^ own), precision, name)
    return min(ranks, key=ranks.__getitem__, default=None)


def _words(name: str) -> set[str]:
    """Returns the words of a GGUF's name that say which model it is."""
    stem = _split_of(name.rpartition("/")[2])[0].lower()
    return set(re.split("[-._ ]", _TYPE.sub("", stem))) - {"", "mmproj", "model"}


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
