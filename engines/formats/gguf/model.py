"""A GGUF file as a checkpoint, with the config and tokenizer files that Hugging Face's would have."""

from collections import Counter
from typing import Any

import numpy as np
from gguf import LlamaFileType
from torch import Tensor

from engines.errors import ModelError
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf import rope
from engines.formats.gguf.config import make_config
from engines.formats.gguf.families import family_of
from engines.formats.gguf.header import READ_AHEAD, Header, read_header
from engines.formats.gguf.layout import unread_prefixes
from engines.formats.gguf.tensors import name_tensors
from engines.formats.gguf.text_files import text_files, token_ids

FILE_TYPES = {
    kind.value: kind.name.partition("_")[2].lower() for kind in LlamaFileType if kind != LlamaFileType.GUESSED
}


class GgufModel:
    """The checkpoint in one .gguf file, or in the files of a split model.

    An entry's offset and length cover its stored bytes, whose rows may be in another order.
    """

    def __init__(self, files: Files) -> None:
        header = read_header(files)
        self._files = files
        self._metadata = header.metadata
        self._family = family_of(header.metadata)
        factors = {
            name: _read_factors(files, name, header.tensors[name])
            for name in rope.TENSORS
            if name in header.tensors
        }
        self.config: dict[str, Any] = make_config(header, self._family, factors)
        blocks = header.metadata.under(header.metadata.text("general.architecture")).count("block_count")
        unread = unread_prefixes(self.config, blocks)
        weights = {
            name: entry
            for name, entry in header.tensors.items()
            if name not in rope.TENSORS and not name.startswith(unread)
        }
        self._tensors = name_tensors(weights, self._family, self.config)
        self.entries = {name: tensor.entry for name, tensor in self._tensors.items()}
        self.file_type = _file_type(header)
        self.config["dtype"] = {"f32": "float32", "f16": "float16"}.get(self.file_type, "bfloat16")
        ids = token_ids(header.metadata, self.config["vocab_size"])
        self.config |= {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}

    def rows(self, name: str, start: int, end: int, keep: bool = False) -> Tensor:
        """Keeps nothing: opening a GGUF depends on none of its weights."""
        return self._tensors[name].rows(self._files, start, end)

    def raw_rows(self, name: str, start: int, end: int) -> Tensor:
        return self._tensors[name].raw_rows(self._files, start, end)

    def text_files(self) -> dict[str, bytes]:
        """Makes the tokenizer's files, anew on each call. Only here is the embedded tokenizer checked."""
        return text_files(self._metadata, self._family, self.config["vocab_size"])


def _read_factors(files: Files, name: str, entry: TensorInfo) -> list[float]:
    """Reads RoPE's factors. They are settings, so they are kept with the header."""
    if entry.dtype != "F32" or len(entry.shape) != 1 or entry.length > READ_AHEAD:
        raise ModelError(f"{name} must be a short F32 vector")
    return list(np.frombuffer(files.read(entry.file, entry.offset, entry.length, keep=True), "<f4").tolist())


def _file_type(header: Header) -> str:
    """Returns the type that the file names, or else the type that holds most of its bytes."""
    number = header.metadata.get("general.file_type")
    if isinstance(number, int) and number in FILE_TYPES:
        return FILE_TYPES[number]
    sizes: Counter[str] = Counter()
    for entry in header.tensors.values():
        sizes[entry.dtype] += entry.length
    return sizes.most_common(1)[0][0].lower()
