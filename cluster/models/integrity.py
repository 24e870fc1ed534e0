"""Checks on bytes from the hub: against a file's hash where that is possible, and else by their values."""

import hashlib
import re
from collections.abc import Iterable

from engines.errors import ModelError

MIN_BLOCK_BYTES = 1 << 10
MAX_BLOCK_BYTES = 1 << 20
BLOCKS = 256  # of a file, within those limits


def hash_in(etag: str) -> str:
    """Returns the hash that an ETag of the hub is: SHA-256 for a large file, and git's SHA-1 for another."""
    value = etag.removeprefix("W/").strip('"')
    return value if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", value) else ""


def has_hash(pieces: Iterable[bytes | bytearray], size: int, expected: str) -> bool:
    if len(expected) == 64:
        digests = [hashlib.sha256()]
    else:  # git hashes a prefix too, and a mirror may not
        digests = [hashlib.sha1(prefix, usedforsecurity=False) for prefix in (b"blob %d\0" % size, b"")]
    for piece in pieces:
        for digest in digests:
            digest.update(piece)
    return any(digest.hexdigest() == expected for digest in digests)


def is_zeros(data: bytes | bytearray) -> bool:
    return not any(data[:64]) and data.count(0) == len(data)


def block_bytes(size: int) -> int:
    """Returns the length of a run of zeros that, in a file of that size, is worth checking."""
    return max(MIN_BLOCK_BYTES, min(MAX_BLOCK_BYTES, size // BLOCKS))


def zero_blocks(data: bytes | bytearray, offset: int, size: int) -> set[int]:
    """Returns the offsets of the file's blocks that lie within `data`, read at `offset`, and are all zeros."""
    block = block_bytes(size)
    starts = range(-offset % block, len(data) - block + 1, block)
    zeros = bytes(block)
    return {offset + start for start in starts if data.startswith(zeros, start)}


def is_blank(name: str, offset: int, data: bytes | bytearray) -> bool:
    """Says whether a header or a small file has zeros that no sound one has."""
    is_text = name.endswith((".json", ".jinja")) or (name.endswith(".safetensors") and offset <= 8)
    if is_text:
        return bytes(8) in data
    return name.endswith(".gguf") and len(data) > 0 and is_zeros(data)


def damaged_download(name: str, fault: str) -> ModelError:
    return ModelError(
        f"the hub's copy of {name} is damaged: {fault}. Nothing of it was kept. Check any mirror "
        "(HF_ENDPOINT) or proxy, or download the model yourself and name its folder"
    )
