"""The many ways to write one model's name. Nothing here looks at the disk or the network."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import parse_qs, unquote

from cluster.models.gguf_names import stem_of
from cluster.models.recommended import RECOMMENDED, recommended
from engines.errors import ModelError
from topology.state import Model

LATEST = ":latest"  # Ollama's clients add it to a name that has no tag
MAX_NAME = 300  # characters. A longer text is compared with nothing.
SIMILAR = 0.75

_HUB = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/|hf://", re.IGNORECASE)
_IN_REPOSITORY = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*/.+\.gguf")
_OLLAMA_BLOB = re.compile(r"sha256-[0-9a-f]{64}\.gguf")

Candidates = Mapping[str, Sequence[str]]  # models' files, by the models' names


def is_hub_address(name: str) -> bool:
    return _HUB.match(name) is not None


def is_file_on_hub(name: str) -> bool:
    """Says whether the name has the form `org/repo/file.gguf`."""
    return _IN_REPOSITORY.fullmatch(name) is not None


def is_ollama_blob(file: str) -> bool:
    """Says whether that is a file of Ollama's, under the name that a record gives it: with `.gguf` added."""
    return _OLLAMA_BLOB.fullmatch(file) is not None


def is_from_ollama(model: Model) -> bool:
    return any(is_ollama_blob(file.name) for file in model.files)


def hub_name(name: str) -> str:
    """Turns an address on the hub, or `org/repo/file.gguf`, into `org/repo` or `org/repo:file`.

    Any other name only loses its `:latest`.
    """
    name = name.strip().removesuffix(LATEST)
    site = _HUB.match(name)
    if not (site or is_file_on_hub(name)):
        return name
    address, _, query = name[site.end() if site else 0 :].partition("#")[0].partition("?")
    steps = unquote(address).strip("/").split("/")
    if steps[0] in ("datasets", "spaces", "collections", ""):
        raise ModelError("that address is not a model's page")
    repo = "/".join(steps[:2])
    if ":" in repo:  # a tag may have slashes
        return "/".join(steps)
    inside = steps[2:]
    if len(inside) > 1 and inside[0] in ("tree", "blob", "resolve", "raw"):
        if inside[1] != "main":
            raise ModelError(
                f"only a repository's main branch is served, not {inside[1]!r}; "
                "download that revision, and name its folder"
            )
        inside = inside[2:]
    file = parse_qs(query).get("show_file_info", ["/".join(inside)])[0]
    stem = stem_of(file)
    return f"{repo}:{stem}" if stem else repo


def standard_name(name: str) -> str:
    """Returns what `hub_name` does, and for a short name the model that it stands for."""
    entry = recommended(name)
    return entry.name if entry else hub_name(name)


def candidates_of(models: Iterable[Model]) -> Candidates:
    return {model.name: [file.name for file in model.files] for model in models}


def original_of(name: str, models: Iterable[Model]) -> Model | None:
    """Returns the model that has a copy of that name, in any case."""
    wanted = name.lower().removesuffix(LATEST)
    return next((model for model in models if wanted in map(str.lower, model.copies)), None)


def matching(name: str, candidates: Candidates, any_tag: bool = True) -> list[str]:
    """Returns the candidates that the name may mean: in any case, as an address or a short name, or with no `org/`.

    With `any_tag`, `org/repo` also means each GGUF of that repository.
    """
    if len(name) > MAX_NAME:
        return []
    with contextlib.suppress(ModelError):
        for wanted in dict.fromkeys([hub_name(name).lower(), standard_name(name).lower()]):
            exact = [each for each in candidates if _folded(each) == wanted]
            close = [each for each, files in candidates.items() if _means(wanted, each, files, any_tag)]
            if exact or close:
                return exact or close
    return []


def suggestion(name: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the names, and the short names, that are most like this one. It may be empty."""
    typed = name[:MAX_NAME].lower().removesuffix(LATEST)
    with contextlib.suppress(ModelError):
        typed = hub_name(typed)
    scores = {}
    for each in (*names, *(entry.short_name for entry in RECOMMENDED)):
        whole = each.lower()
        alone = whole.partition("/")[2] or whole
        forms = {whole, alone, whole.partition(":")[0], alone.partition(":")[0]}
        if typed != whole:
            scores[each] = max(difflib.SequenceMatcher(None, typed, form).ratio() for form in forms)
            if typed.partition(":")[0] in forms:  # only the tag is wrong
                scores[each] = max(scores[each], SIMILAR)
    least = max(SIMILAR, max(scores.values()) - 0.02)
    best = [each for each, score in scores.items() if score >= least]
    return f" Did you mean {' or '.join(best[:3])}?" if best else ""


def _folded(candidate: str) -> str:
    return _HUB.sub("", candidate, count=1).lower()


def _means(wanted: str, candidate: str, files: Sequence[str], any_tag: bool) -> bool:
    repo, _, tag = wanted.partition(":")
    own_repo, _, own_tag = _folded(candidate).partition(":")
    if repo not in (own_repo, own_repo.rpartition("/")[2]):
        return False
    if tag == own_tag:
        return True
    if not tag:  # to Ollama, no tag is the tag `latest`
        return (any_tag or repo != own_repo) and not any(map(is_ollama_blob, files))
    return any(tag == (stem_of(file) or "").lower() for file in files)
