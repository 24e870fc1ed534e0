"""The models that Ollama, LM Studio and the hub client have on this machine. Their files are only ever read."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from cluster.config.paths import typed_path
from cluster.models.folder import is_needed
from cluster.models.gguf_names import choose_mmproj, gguf_models, shortest_tag
from cluster.models.spellings import LATEST
from engines.errors import ModelError

OLLAMA = "Ollama"
LM_STUDIO = "LM Studio"
HUB_CLIENT = "the hub client"

OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the second is its Linux service's
LM_STUDIO_FOLDERS = ("~/.lmstudio/models", "~/.cache/lm-studio/models")
MAX_TEXT_BYTES = 1 << 18  # of a manifest, a system prompt or a list of settings

_LAYER = "application/vnd.ollama.image."
# One entry that can't be read, or that has another shape, hides no other.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ModelError)


@dataclass(frozen=True)
class Installed:
    name: str
    owner: str  # the program
    folder: Path
    sizes: dict[str, int]  # of the model's files
    manifest: Path | None = None  # Ollama's
    mmproj: str | None = None  # the name of that file


def installed() -> dict[str, Installed]:
    """Lists the models by name. Of two with one name, the first program's counts."""
    found: dict[str, Installed] = {}
    for model in (*_of_ollama(), *_of_hub_client(), *_of_lm_studio()):
        found.setdefault(model.name, model)
    return found


def read_modelfile(manifest: Path, blobs: Path) -> dict[str, Any]:
    """Returns the `system`, `params` and `messages` that Ollama keeps beside a model's weights."""
    try:
        layers = _layers(manifest)
        if "adapter" in layers:
            raise ModelError("Ollama's model has an ADAPTER, and a LoRA in GGUF form can't be read")
        texts = {
            kind: _text(blobs / layers[kind]) for kind in ("system", "params", "messages") if kind in layers
        }
        return {kind: text if kind == "system" else json.loads(text) for kind, text in texts.items()}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"can't read the settings that {manifest} lists: {error}") from None


def _of_ollama() -> Iterator[Installed]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip("\"' ")
    for root in map(typed_path, [chosen] if chosen else OLLAMA_FOLDERS):
        for manifest in _glob(root, "manifests/*/*/*/*"):
            with contextlib.suppress(*_UNREADABLE):
                host, namespace, model, tag = manifest.parts[-4:]
                name = f"{host}/{namespace}/{model}:{tag}".removesuffix(LATEST)
                name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
                layers = _layers(manifest)
                blob = root / "blobs" / layers["model"]
                sizes = {f"{blob.name}.gguf": blob.stat().st_size}
                mmproj = f"{layers['projector']}.gguf" if "projector" in layers else None
                yield Installed(name, OLLAMA, blob.parent.resolve(), sizes, manifest, mmproj)


def _layers(manifest: Path) -> dict[str, str]:
    """Returns the names of a manifest's blobs by their kind."""
    blobs = {}
    for layer in json.loads(_text(manifest))["layers"]:
        if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", layer["digest"]):
            raise ValueError("a layer's digest is not a SHA-256")
        blobs[layer["mediaType"].removeprefix(_LAYER)] = layer["digest"].replace(":", "-")
    return blobs


def _of_lm_studio() -> Iterator[Installed]:
    roots = list(LM_STUDIO_FOLDERS)
    with contextlib.suppress(*_UNREADABLE):
        roots.insert(0, str(json.loads(_text(typed_path("~/.lmstudio/settings.json")))["downloadsFolder"]))
    for root in map(typed_path, roots):
        for folder in _glob(root, "*/*"):
            with contextlib.suppress(*_UNREADABLE):
                sizes = {path.name: path.stat().st_size for path in _glob(folder, "*.gguf") if path.is_file()}
                yield from _ggufs("/".join(folder.parts[-2:]), LM_STUDIO, folder.resolve(), sizes)


def _of_hub_client() -> Iterator[Installed]:
    for root in _glob(Path(constants.HF_HUB_CACHE), "models--*"):
        with contextlib.suppress(*_UNREADABLE):
            repo = root.name.removeprefix("models--").replace("--", "/")
            snapshot = root / "snapshots" / _text(root / "refs/main").strip()
            paths = (path for path in snapshot.rglob("*") if path.is_file())
            sizes = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in paths}
            needed = {name: size for name, size in sizes.items() if is_needed(name)}
            has_weights = any(name.endswith(".safetensors") for name in needed)
            if has_weights and needed.keys() >= {"config.json", "tokenizer.json"}:
                yield Installed(repo, HUB_CLIENT, snapshot, needed)
            yield from _ggufs(repo, HUB_CLIENT, snapshot, sizes)


def _ggufs(repo: str, owner: str, folder: Path, sizes: dict[str, int]) -> Iterator[Installed]:
    names = sorted(sizes)
    for stem, files in gguf_models(names).items():
        name = f"{repo}:{shortest_tag(names, stem)}"
        yield Installed(
            name, owner, folder, {file: sizes[file] for file in files}, mmproj=choose_mmproj(names, files[0])
        )


def _glob(folder: Path, pattern: str) -> list[Path]:
    """Lists the paths that can be sent to peers. A folder that can't be read has none."""
    with contextlib.suppress(OSError):
        return sorted(path for path in folder.glob(pattern) if not re.search("[\ud800-\udfff]", str(path)))
    return []


def _text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path.name} is missing, or is over {MAX_TEXT_BYTES} bytes")
    return path.read_text("utf-8-sig")
