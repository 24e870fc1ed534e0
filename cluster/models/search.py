"""Lists models that could be loaded: the recommended ones, those on this machine, and the hub's."""

import contextlib
import json
import re
from dataclasses import dataclass

from huggingface_hub import ModelInfo

from cluster.models.hub_client import search_hub
from cluster.models.installed import Installed, installed
from cluster.models.recommended import RECOMMENDED, Recommended
from engines.errors import ModelError

# The bytes of a parameter, for a repository's default: a Q4_K_M, or safetensors that are held as q8.
Q4_BYTES = 0.61
Q8_BYTES = 1.07
HUB_ASKED = 60
HUB_SHOWN = 20
TASKS = (
    None,
    "text-generation",
    "image-text-to-text",
    "sentence-similarity",
    "feature-extraction",
    "text-ranking",
)

_MIXTURE = re.compile(r"(?<![\d.])(\d{1,4}(?:\.\d+)?)b-a(\d{1,4}(?:\.\d+)?)b", re.IGNORECASE)  # as in 30B-A3B


@dataclass(frozen=True)
class Found:
    name: str  # as `ringlet run` takes it
    source: str  # "recommended", "hub", or the program that has it
    weights: int  # an estimate of its bytes in memory
    is_q4: bool
    read_share: float  # of the weights, by one token
    note: str = ""


def search(words: str) -> tuple[list[Found], str]:
    """Returns the models that have all the words, and why the hub's are missing, if they are. It blocks."""
    own = [*map(_of_recommended, RECOMMENDED), *map(_of_installed, installed().values())]
    wanted = words.lower().split()
    found = [each for each in own if all(word in f"{each.name} {each.note}".lower() for word in wanted)]
    if not wanted:
        return found, ""
    try:
        listed = search_hub(" ".join(wanted), HUB_ASKED)
    except ModelError as error:
        return found, str(error)
    on_hub = [each for each in map(_of_hub, listed) if each and each.name not in {f.name for f in found}]
    return found + on_hub[:HUB_SHOWN], ""


def _of_recommended(entry: Recommended) -> Found:
    is_q4 = ":" in entry.name
    return Found(
        name=entry.short_name,
        source="recommended",
        weights=round(entry.billions * 1e9 * (Q4_BYTES if is_q4 else Q8_BYTES)),
        is_q4=is_q4,
        read_share=entry.active_billions / entry.billions or 1,
        note=f"{entry.use}: {entry.name}",
    )


def _of_installed(model: Installed) -> Found:
    size = sum(model.sizes.values())
    is_gguf = "config.json" not in model.sizes
    if not is_gguf:
        stored_bytes = 2
        with contextlib.suppress(OSError, ValueError, AttributeError):
            config = json.loads((model.folder / "config.json").read_bytes())
            if config.get("dtype", config.get("torch_dtype", "float32")) == "float32":
                stored_bytes = 4
        size = round(size / stored_bytes * Q8_BYTES)
    is_q4 = is_gguf and "q8" not in model.name.lower()
    return Found(model.name, model.owner, size, is_q4, _read_share(model.name))


def _of_hub(info: ModelInfo) -> Found | None:
    """Passes over a repository that has no weights of a kind that Ringlet reads."""
    is_gguf = info.safetensors is None
    parameters = info.safetensors.total if info.safetensors else (info.gguf or {}).get("total")
    if not isinstance(parameters, int) or info.pipeline_tag not in TASKS:
        return None
    weights = round(parameters * (Q4_BYTES if is_gguf else Q8_BYTES))
    return Found(info.id, "hub", weights, is_gguf, _read_share(info.id))


def _read_share(name: str) -> float:
    match = _MIXTURE.search(name)
    return float(match[2]) / float(match[1]) if match and float(match[1]) > float(match[2]) else 1
