"""A model's files on this machine."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from engines.errors import ModelError

_MODULE = r"\d+_\w+"  # a sentence model's subfolder, such as 1_Pooling
_NEEDED = re.compile(
    r"(pytorch_)?model[\w.-]*\.safetensors(\.index\.json)?|chat_template\.(jinja|json)"
    r"|(config|generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json"
    rf"|{_MODULE}/(config\.json|model\.safetensors)"
)
SAMPLE_BYTES = 1 << 16


def is_needed(name: str) -> bool:
    """Says whether a safetensors model needs that file. No other is ever opened."""
    return _NEEDED.fullmatch(name) is not None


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


def _names(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        yield path.name
        if re.fullmatch(_MODULE, path.name):
            yield from (f"{path.name}/{inner.name}" for inner in sorted(path.glob("*")))


class Folder:
    """The chosen files of a folder, with the sizes and times that they had when it was opened."""

    def __init__(self, path: Path, chosen: Callable[[str], bool] = is_needed) -> None:
        self._path = path
        try:
            self._stats = {name: (path / name).stat() for name in _names(path) if chosen(name)}
        except OSError as error:
            raise ModelError(f"can't read {error.filename}: {error.strerror}") from None
        self.sizes: Mapping[str, int] = {name: stat.st_size for name, stat in self._stats.items()}

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        return read_range(self._path / name, offset, length)

    def contents(self) -> str:
        """Returns a hash that is the same for any copy. It samples large files, since reading them takes minutes."""
        digest = hashlib.sha256(repr(dict(self.sizes)).encode())
        for name, size in self.sizes.items():
            for offset in range(0, size, max(SAMPLE_BYTES, size // 256)):
                digest.update(self.read(name, offset, min(SAMPLE_BYTES, size - offset)))
        return digest.hexdigest()[:32]

    def stamp(self) -> str:
        """Returns a hash that changes when a weights file is written, even where `contents` took no sample."""
        weights = [
            (stat.st_size, stat.st_mtime_ns)
            for name, stat in self._stats.items()
            if name.endswith((".safetensors", ".gguf"))
        ]
        return hashlib.sha256(repr(weights).encode()).hexdigest()[:8]

    def revision(self) -> str:
        return f"{self.contents()}-{self.stamp()}"
