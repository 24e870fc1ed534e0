"""A model's files, wherever they are, and reading the small ones whole."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from engines.errors import ModelError
from engines.formats.signatures import JSON, refuse_other_kinds


class Files(Protocol):
    """A model's files at one revision. Failures are ModelErrors."""

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        """Returns exactly those bytes. `keep` marks a header or a small file, which is worth storing."""


def read_file(files: Files, name: str) -> bytearray:
    data = files.read(name, 0, files.sizes[name], keep=True)
    if data or name.endswith(".json"):  # an empty template stands for none
        refuse_other_kinds(name, data, JSON)
    return data


def parse_json(name: str, data: bytes | bytearray) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{name} must hold a JSON object")
    return value


def read_json(files: Files, name: str) -> dict[str, Any]:
    """Returns the file's JSON object, or an empty one if there is no such file."""
    return parse_json(name, read_file(files, name)) if name in files.sizes else {}
