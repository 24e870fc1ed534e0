"""Reads `config.toml`, whose keys are the flags of `serve`."""

import contextlib
import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.config.flags import Flag, Takes
from cluster.config.paths import typed_path
from cluster.config.settings import FLAGS
from cluster.protocol.errors import SetupError

FILE_NAME = "config.toml"
FORMAT = 1  # a file may state it, as `format = 1`

# It belongs to the command, and not to the node, so it is no setting.
DETACH = Flag("detach", "Return once the node serves, and leave it running.", takes=Takes.NOTHING)

_FLAGS = {flag.name: flag for flag in (*FLAGS.values(), DETACH)}
_MAY_NAME_PATHS = ("model", "draft", "adapter")
_PATH_START = re.compile(r"(?:^|(?<==))(?=\.\.?[/\\])")  # of `./x` or `NAME=./x`
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_BACKSLASHES = "Put a Windows path in single quotes, as in 'C:\\models'"


@dataclass(frozen=True)
class Option:
    """One key of the file."""

    flag: Flag
    value: Any  # as `settings_from` takes it
    place: str  # the file and the line

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Says where the option was set, in any SetupError of the block."""
        try:
            yield
        except SetupError as error:
            raise SetupError(f"{self.place}: {error}") from None


def read_config(folder: Path) -> dict[str, Option]:
    """Returns the options in the folder's file by `Flag.name`, or none if there is no file."""
    path = folder / FILE_NAME
    text = _read_text(path)
    options: dict[str, Option] = {}
    for key, value in _parse(path, text).items():
        place = _place(path, text, key)
        if key == "format":
            if value != FORMAT:
                raise SetupError(f"{place}: this Ringlet reads format {FORMAT}, not {value!r}; upgrade it")
            continue
        try:
            flag = _flag_for(key, value, options)
            options[flag.name] = Option(flag, _converted(flag, value, folder), place)
        except SetupError as error:
            raise SetupError(f"{place}: {error}") from None
    return options


@contextlib.contextmanager
def locating_errors(options: Mapping[str, Option]) -> Iterator[None]:
    """Adds the file and the line to an error that names a flag which the file has set."""
    try:
        yield
    except SetupError as error:
        for dashed in re.findall(r"--([a-z-]+)", str(error)):
            option = options.get(dashed.replace("-", "_"))
            if option:
                raise SetupError(f"{error} ({dashed} is set in {option.place})") from None
        raise


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: it is not UTF-8; save the file as UTF-8") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        position = _POSITION.search(str(error))
        number = int(position[1]) if position and position[1] else text.rstrip().count("\n") + 1
        cause = _POSITION.sub("", str(error))
        advice = _advice(text.split("\n")[number - 1], cause)
        raise SetupError(f"{path}, line {number}: this is not valid TOML ({cause}). {advice}.") from None


def _advice(line: str, cause: str) -> str:
    """Guesses at the remedy. It never quotes the line, which may hold a key."""
    if "overwrite" in cause:
        return 'Give each option once, with a list for several values: peer = ["a", "b"]'
    if "\0" in line:
        return "Save the file as UTF-8"
    if re.search("[\u2018\u2019\u201c-\u201e]", line):
        return "Use straight quotes"
    if re.search("[\u00a0\u200b\u202f\u3000\ufeff]", line):
        return "The line has a no-break or invisible space; type it again"
    if "\\" in line:
        return _BACKSLASHES
    return 'Write lines such as memory = "8G", port = 7464 or no-mdns = true'


def _place(path: Path, text: str, key: str) -> str:
    """Finds the key's line, which tomllib doesn't tell."""
    found = re.search(rf"""^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
    if found is None:
        return str(path)
    line = text.count("\n", 0, found.start()) + 1
    return f"{path}, line {line}"


def _flag_for(key: str, value: object, earlier: Mapping[str, Option]) -> Flag:
    name = key.lower().lstrip("-").replace("-", "_")
    if isinstance(value, dict):
        raise SetupError(
            f"the file has no sections or tables such as [{key}]; write plain `option = value` lines"
        )
    if name == "home":
        raise SetupError(
            "the home is where this file is looked for, so only --home or RINGLET_HOME can set it"
        )
    if name in earlier:
        raise SetupError(f"{key} is set already, in {earlier[name].place}")
    if name not in _FLAGS:
        close = difflib.get_close_matches(name.removeprefix("ringlet_"), _FLAGS, n=1)
        advice = f"Did you mean {_FLAGS[close[0]].dashed}?" if close else "`ringlet serve --help` lists them."
        raise SetupError(f"there is no option {key!r}. {advice}")
    return _FLAGS[name]


def _converted(flag: Flag, value: object, folder: Path) -> object:
    if not isinstance(value, list):
        return _one_value(flag, value, folder)
    if not flag.repeatable:
        raise SetupError(f"{flag.dashed} takes one value, not a list")
    return [_one_value(flag, each, folder) for each in value]


def _one_value(flag: Flag, value: object, folder: Path) -> object:
    """Returns what the command line would have given. A relative path starts from the file's folder."""
    if flag.takes is Takes.NOTHING:
        if not isinstance(value, bool):
            raise SetupError(f"{flag.dashed} takes true or false, without quotes")
        return value
    if flag.takes is Takes.NUMBER:
        if not re.fullmatch(r"\s*-?[0-9]{1,20}\s*", str(value)):
            raise SetupError(f"{flag.dashed} takes a whole number")
        return int(str(value))
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise SetupError(f"{flag.dashed} takes a text in quotes")
    text = str(value)
    if re.search(r"[\x00-\x1f]", text):
        raise SetupError(f"{flag.dashed} has a control character. {_BACKSLASHES}.")
    if flag.takes is Takes.PATH and text:
        return folder / typed_path(text)
    if flag.name in _MAY_NAME_PATHS:
        return _PATH_START.sub(lambda _: f"{folder}/", text, count=1)
    return text
