"""A model's files on this machine."""

import hashlib
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from cluster.models.links import TEMPLATES, WEIGHT_SUFFIXES, may_follow
from cluster.models.spellings import is_ollama_blob
from engines.errors import ModelError
from topology.state import File, Model

log = logging.getLogger(__name__)

_MODULE = r"\d+_\w+"  # a sentence model's subfolder, such as 1_Pooling
_NEEDED = re.compile(
    r"(pytorch_)?model[\w.-]*\.safetensors(\.index\.json)?|chat_template\.(jinja|json)"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
    rf"|{_MODULE}/(config\.json|model\.safetensors)"
)
SAMPLE_BYTES = 1 << 16
SAMPLES = 256  # of each file
HASH_BYTES = 4 << 20  # at a time


def is_needed(name: str) -> bool:
    """Says whether a safetensors model needs that file. No other is ever opened."""
    return _NEEDED.fullmatch(name) is not None


def served_files(model: Model) -> tuple[File, ...]:
    """Returns a record's files, less a template that is passed over. A record of release 70dc826 may list one."""
    folder = Path(model.folder)
    present = _templates_in(folder) if model.folder else []
    passed_over = [name for name in present if not may_follow(folder, name)]
    return tuple(file for file in model.files if file.name not in passed_over)


def _templates_in(folder: Path) -> list[str]:
    # Path.is_file raises for a folder that may not be read.
    return [name for name in TEMPLATES if os.path.isfile(folder / name)]  # noqa: PTH113


def read_range(path: Path, offset: int, length: int) -> bytearray:
    data = bytearray(length)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(data)
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from None
    if count != length:
        raise ModelError(f"{path} is cut short: it ends before byte {offset + length}")
    return data


def _path(folder: Path, name: str) -> Path:
    """Returns where a model's file is. Ollama's GGUFs have no suffix on disk."""
    path = folder / name
    return path.with_suffix("") if is_ollama_blob(name) and not path.exists() else path


def _names(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        yield f"{path.name}.gguf" if is_ollama_blob(f"{path.name}.gguf") else path.name
        if re.fullmatch(_MODULE, path.name):
            yield from (f"{path.name}/{inner.name}" for inner in sorted(path.glob("*")))


def _stat(folder: Path, name: str) -> os.stat_result | None:
    """Returns the status of one of a model's files, or None for a template that is passed over."""
    path = _path(folder, name)
    if path.is_symlink() and not path.exists():
        raise ModelError(f"{path} is a link to a file that is not there")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{path} is not a file")
    if may_follow(folder, name):
        return status
    problem = f"{path} is a link that leads out of its folder, and not to a model's file; copy the file in"
    if name not in TEMPLATES:
        raise ModelError(problem)
    log.warning("%s. Until then it is passed over.", problem)
    return None


def _sample_hash(sizes: Mapping[str, int], read: Callable[[str, int, int], bytearray]) -> str:
    digest = hashlib.sha256(repr(dict(sizes)).encode())
    for name, size in sizes.items():
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            digest.update(read(name, offset, min(SAMPLE_BYTES, size - offset)))
    return digest.hexdigest()[:32]


class Folder:
    """The chosen files of a folder, with the sizes and times that they had when it was opened."""

    def __init__(self, path: Path, chosen: Callable[[str], bool] = is_needed) -> None:
        self.path = path
        try:
            found = {name: _stat(path, name) for name in _names(path) if chosen(name)}
        except OSError as error:
            raise ModelError(f"can't read {error.filename}: {error.strerror}") from None
        self._stats = {name: status for name, status in found.items() if status}
        self._weights = [status for name, status in self._stats.items() if name.endswith(WEIGHT_SUFFIXES)]
        self.sizes: Mapping[str, int] = {name: status.st_size for name, status in self._stats.items()}

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        """Reads from the file as it was when the folder was opened, or raises ModelError."""
        data = read_range(_path(self.path, name), offset, length)
        if not self._is_unchanged(name):
            raise ModelError(f"{self.path / name} changed while it was being read; is a trainer saving it?")
        return data

    def is_unchanged(self) -> bool:
        return all(map(self._is_unchanged, self.sizes))

    def sample_hash(self) -> str:
        """Returns a hash that is the same for any copy. It samples large files, since reading them takes minutes."""
        return _sample_hash(self.sizes, self.read)

    def has_samples(self, samples: str) -> bool:
        """Says whether that is its sample hash, now or as release 70dc826 took it, with any linked template."""
        if samples == self.sample_hash():
            return True
        left_out = [name for name in _templates_in(self.path) if name not in self.sizes]
        if not left_out:
            return False
        try:
            known = {**self.sizes, **{name: (self.path / name).stat().st_size for name in left_out}}
            sizes = {name: known[name] for name in _names(self.path) if name in known}
            return samples == _sample_hash(sizes, lambda name, *span: read_range(self.path / name, *span))
        except (ModelError, OSError):  # a template that can't be read is no reason to stop
            return False

    @property
    def is_sampled_whole(self) -> bool:
        return all(size // SAMPLES <= SAMPLE_BYTES for size in self.sizes.values())

    def full_hash(self) -> str:
        """Reads and hashes every byte."""
        digest = hashlib.sha256()
        for name, size in self.sizes.items():
            for offset in range(0, size, HASH_BYTES):
                digest.update(self.read(name, offset, min(HASH_BYTES, size - offset)))
        return digest.hexdigest()[:16]

    def stamp(self) -> str:
        """Returns a hash that changes when any of the files is written. It differs between copies."""
        times = [(name, status.st_size, status.st_mtime_ns) for name, status in self._stats.items()]
        return hashlib.sha256(repr(times).encode()).hexdigest()[:16]

    def weights_stamp(self) -> str:
        """Returns the stamp with which release 70dc826 ends a revision."""
        times = [(status.st_size, status.st_mtime_ns) for status in self._weights]
        return hashlib.sha256(repr(times).encode()).hexdigest()[:8]

    def weights_written_at(self) -> float:
        return max((status.st_mtime for status in self._weights), default=0)

    def _is_unchanged(self, name: str) -> bool:
        then = self._stats[name]
        try:
            now = _path(self.path, name).stat()
        except OSError:
            return False
        return (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
