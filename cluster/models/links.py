"""Which symbolic links in a model's folder are followed.

A model's files are shown to callers and sent to peers, and a folder may come from a stranger's archive.
So a link leads only to what is plainly a model's file.
"""

import re
from pathlib import Path

from engines.formats.signatures import GGUF, SAFETENSORS, SIGNATURE_BYTES, kind_of

WEIGHT_SUFFIXES = (".safetensors", ".gguf")

_BLOB = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")  # the hub client names a file by its hash


def may_follow(folder: Path, name: str) -> bool:
    """Says whether the folder's file of that name may be read. It raises OSError for a broken link."""
    path = folder / name
    target = path.resolve()
    if target.is_relative_to(folder.resolve()):
        return True
    if _BLOB.fullmatch(target.name) and "blobs" in target.parts[-3:-1]:
        return True
    if name.endswith(WEIGHT_SUFFIXES):
        with target.open("rb") as file:
            return kind_of(file.read(SIGNATURE_BYTES)) in (SAFETENSORS, GGUF)
    if not target.match(name):
        return False
    other_folder = target.parents[name.count("/")]  # another model's, if it has weights
    return any(other_folder.glob("*.safetensors"))
