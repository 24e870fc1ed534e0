"""A JSON file that a person typed, and the line and column of anything in it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cluster.protocol.errors import SetupError

Keys = tuple[str | int, ...]  # the way from the top to one value

BACKSLASHES = "in JSON, a backslash is written twice"
MAX_DEPTH = 16

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,:]*")


class Document:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._text = self._read(max_bytes)
        try:
            self.value: Any = json.loads(self._text)
        except json.JSONDecodeError as error:
            raise self._at(*_diagnose(error)) from None
        except (RecursionError, ValueError):
            raise SetupError(f"{path} has a number or a nesting that is too large to read") from None
        self._places: dict[Keys, int] = {}
        start = _skip(self._text, 0)
        self._index((), start, start)

    def mistake(self, keys: Keys, problem: str) -> SetupError:
        """Makes an error that points at that value or, if it is missing, at whatever should hold it."""
        nearest = next(keys[:end] for end in range(len(keys), -1, -1) if keys[:end] in self._places)
        return self._at(self._places[nearest], f"{_show(keys)} {problem}")

    def _read(self, max_bytes: int) -> str:
        try:
            with self._path.open("rb") as file:
                data = file.read(max_bytes + 1)
        except OSError as error:
            raise SetupError(f"can't read {self._path}: {error.strerror}") from None
        if len(data) > max_bytes:
            raise SetupError(f"{self._path} is over the limit of {max_bytes // 1024} KiB")
        encoding = json.detect_encoding(data)
        try:
            return _unix_lines(data.decode(encoding))
        except UnicodeDecodeError as error:
            self._text = _unix_lines(error.object[: error.start].decode(encoding, "replace"))
            raise self._at(len(self._text), "this character is not UTF-8; save the file as UTF-8") from None

    def _index(self, keys: Keys, place: int, start: int) -> None:
        if keys in self._places:
            line = self._text.count("\n", 0, self._places[keys]) + 1
            raise self._at(place, f"{_show(keys)} is given twice, first on line {line}")
        if len(keys) > MAX_DEPTH:
            raise self._at(place, "this is nested too deeply")
        self._places[keys] = place
        for key, key_start, value_start in _members(self._text, start):
            self._index((*keys, key), key_start, value_start)

    def _at(self, offset: int, problem: str) -> SetupError:
        line = self._text.count("\n", 0, offset) + 1
        column = offset - self._text.rfind("\n", 0, offset)
        return SetupError(f"{self._path}, line {line}, column {column}: {problem}")


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def _skip(text: str, at: int) -> int:
    match = _BETWEEN.match(text, at)
    return match.end() if match else at


def _members(text: str, start: int) -> Iterator[tuple[str | int, int, int]]:
    """Yields each key of the valid object or array at `start`, with where it and its value begin."""
    if text[start] not in "{[":
        return
    at = _skip(text, start + 1)
    count = 0
    while text[at] not in "}]":
        key, end = _DECODER.raw_decode(text, at) if text[start] == "{" else (count, at)
        value = _skip(text, end)
        yield key, at, value
        at = _skip(text, _DECODER.raw_decode(text, value)[1])
        count += 1


def _show(keys: Keys) -> str:
    steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]" for key in keys)
    return "".join(steps).removeprefix(".") or "the file"


def _diagnose(error: json.JSONDecodeError) -> tuple[int, str]:
    """Says what was typed, where that is a common slip. The parser says only what it expected."""
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if "escape" in error.msg:
        return error.pos, f"this is not one of JSON's escapes; {BACKSLASHES}"
    if "control character" in error.msg:
        return error.pos, "a string can't hold a line break or a tab; close it, or write \\n or \\t"
    if not rest:
        return len(before), "the file ends before its last bracket closes" if before else "the file is empty"
    if before.endswith(",") and rest[0] in "]}":
        return len(before) - 1, "JSON allows no comma after the last item"
    if rest.startswith("```"):
        return error.pos, "this is Markdown's code fence, not JSON; delete the line"
    if rest[0] in "#/":
        return error.pos, "JSON allows no comments"
    if rest[0] in "'\u2018\u2019\u201c\u201d\u201e":
        return error.pos, f'JSON takes only straight double quotes ("), not {rest[0]}'
    if not rest[0].isprintable():
        return error.pos, f"there is an invisible character here, U+{ord(rest[0]):04X}; delete it"
    return error.pos, f"this is not valid JSON: {error.msg[0].lower()}{error.msg[1:].removesuffix(' at')}"
