"""Tells what a file really is from its first bytes, so that an error can name the remedy."""

import re
from dataclasses import dataclass

from engines.errors import ModelError

SIGNATURE_BYTES = 64


@dataclass(frozen=True)
class FileKind:
    pattern: bytes
    description: str
    remedy: str


_CONVERT = "That format can run code, so Ringlet doesn't read it. Use the model's safetensors or GGUF"

GGUF = FileKind(rb"GGUF", "a GGUF file", "Give it a name that ends in .gguf, and load it by that path")
SAFETENSORS = FileKind(
    rb"(?!\0{4}).{4}\0{4}\s*\{\s*\"",
    "a safetensors file",
    "Name it model.safetensors, in a folder with its config.json, and load that folder",
)
JSON = FileKind(
    rb'(\xef\xbb\xbf)?\s*\{\s*"', "JSON text, perhaps a server's error message", "Download it again"
)
EMPTY = FileKind(rb"\Z", "empty", "Download or copy it again, and check that the disk has room")
# A safetensors file starts with a length, which may look like any short signature. So it comes first.
_KINDS = (
    SAFETENSORS,
    GGUF,
    EMPTY,
    FileKind(
        rb"version https://git-lfs",
        "a Git LFS pointer, not the file itself",
        "Run `git lfs pull` in its folder",
    ),
    FileKind(
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml)",
        "a web page, probably of an error or a login",
        "Download it again; on the hub, a file's address has /resolve/ in it, not /blob/",
    ),
    FileKind(rb"PK\x03\x04", "a zip archive, as torch.save writes", _CONVERT),
    FileKind(rb"\x80[\x02-\x05][^\0]", "a Python pickle", _CONVERT),
    FileKind(rb"\x1f\x8b\x08", "compressed with gzip", "Unpack it"),
    FileKind(rb"\0{8,}\Z", "blank, with zeros at its start", "Download or copy it again"),
    JSON,
)


def kind_of(start: bytes | bytearray) -> FileKind | None:
    """Returns the kind of the file that starts with those bytes, or None if it is of no known kind."""
    signature = bytes(start[:SIGNATURE_BYTES])
    return next((kind for kind in _KINDS if re.match(kind.pattern, signature, re.DOTALL)), None)


def refuse_other_kinds(name: str, start: bytes | bytearray, *expected: FileKind) -> None:
    """Raises ModelError if the file is of a known kind, and not of one that is expected."""
    kind = kind_of(start)
    if kind and kind not in expected:
        raise ModelError(f"{name} is {kind.description}. {kind.remedy}")
