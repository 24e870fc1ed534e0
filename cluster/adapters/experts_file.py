"""Reads the file of `--experts`."""

import difflib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from unicodedata import normalize

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic_core import ErrorDetails

from cluster.adapters.document import BACKSLASHES, Document
from cluster.adapters.patterns import compile_pattern
from cluster.config.paths import typed_path
from cluster.protocol.errors import SetupError
from cluster.protocol.request import Options
from cluster.protocol.sampling import Accepts, declared_fields

MAX_BYTES = 256 << 10  # it travels in heartbeats

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_KINDS = {
    "dict_type": "an object, in braces",
    "model_type": "an object, in braces",
    "list_type": "a list, in square brackets",
    "string_type": "text, in double quotes",
    "float_type": "a number",
    "int_type": "a whole number",
}


@dataclass(frozen=True)
class AdapterSpec:
    name: str
    source: str  # an absolute folder, or a repository on the hub
    examples: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    sampling: str = ""  # a JSON object, with the fields of `request.Options`


def _text(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("has a \\u escape that is only half of a character")
    return text


def _path(text: str) -> str:
    found = re.search("[\0-\x1f]", text)
    if found:
        raise ValueError(f"has the control character {json.dumps(found[0])}; {BACKSLASHES}")
    return text.strip()


def _pattern(text: str) -> str:
    if "\b" in text:
        raise ValueError(f"has a backspace, not a word boundary; {BACKSLASHES}: \\\\b")
    if "\xa0" in text:
        raise ValueError("has a no-break space; type a plain one, or \\\\xa0 if it is meant")
    compile_pattern(text)
    return text


_Text = Annotated[str, AfterValidator(_text)]
_Whole = Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)]


class _Typed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


def _sampling_field(number: type, accepts: Accepts) -> Any:
    limits = accepts.in_experts_file or accepts.limits
    return (_Whole if number is int else number) | None, Field(None, **vars(limits))


if TYPE_CHECKING:  # a type checker can't follow a class that is built at run time
    _SamplingDefaults = _Typed
else:
    _SamplingDefaults = create_model(
        "_SamplingDefaults",
        __base__=_Typed,
        **{name: _sampling_field(number, accepts) for name, number, accepts in declared_fields(Options)},
    )


class _AdapterEntry(_Typed):
    adapter: Annotated[_Text, AfterValidator(_path)]
    examples: list[_Text] | None = None
    patterns: list[Annotated[_Text, AfterValidator(_pattern)]] | None = None
    sampling: _SamplingDefaults | None = None


_ENTRIES = TypeAdapter(dict[str, _AdapterEntry])


def read_experts(path: Path) -> list[AdapterSpec]:
    """Reads the adapters that the file lists. A mistake raises SetupError, with its line and column."""
    path = typed_path(path)
    document = Document(path, MAX_BYTES)
    if not isinstance(document.value, dict) or not document.value:
        raise document.mistake((), 'must name at least one expert: {"code": {"adapter": "adapters/code"}}')
    for name in document.value:
        if not (name and name.isprintable() and name == name.strip()):
            raise document.mistake((name,), "can't be a name: it must be printable, with no space around it")
    try:
        typed = _ENTRIES.validate_python(document.value)
    except ValidationError as error:
        # A misspelt field is also a missing one, and the spelling is what to fix.
        first = min(error.errors(), key=lambda details: details["type"] == "missing")
        raise _explain(document, first) from None

    specs = []
    for name, entry in typed.items():
        try:
            source = _source(entry.adapter, path.absolute().parent)
        except ValueError as error:
            raise document.mistake((name, "adapter"), str(error)) from None
        sampling = entry.sampling.model_dump(exclude_none=True) if entry.sampling else {}
        spec = AdapterSpec(
            name=_composed(name),
            source=source,
            examples=tuple(map(_composed, entry.examples or ())),
            patterns=tuple(map(_composed, entry.patterns or ())),
            sampling=json.dumps(sampling) if sampling else "",
        )
        specs.append(spec)
    return specs


def _composed(text: str) -> str:
    """Joins each accent to its letter, which some editors save apart."""
    return normalize("NFC", text)


def _source(text: str, beside: Path) -> str:
    """Resolves an adapter's source. `adapters/code` is a repository only if there is no `adapters` folder."""
    is_folder = os.path.isdir  # unlike `Path.is_dir`, it never raises
    for spelling in (text, *(normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))):
        folder = beside / typed_path(spelling)
        if is_folder(folder):
            return str(folder.resolve())
    if _REPOSITORY.fullmatch(text) and not is_folder(folder.parent):
        return text
    raise ValueError(f"must be an adapter's folder or a name like org/repo, but there is no folder {folder}")


def _explain(document: Document, details: ErrorDetails) -> SetupError:
    keys = details["loc"]
    kind = details["type"]
    if kind == "extra_forbidden":
        fields = list((_AdapterEntry if len(keys) == 2 else _SamplingDefaults).model_fields)
        close = difflib.get_close_matches(str(keys[-1]).lower(), fields, 1)
        advice = f'did you mean "{close[0]}"?' if close else f"the fields here are {', '.join(fields)}"
        return document.mistake(keys, f"is not a field; {advice}")
    if kind == "missing":
        return document.mistake(keys, "is missing")
    if kind == "value_error":
        return document.mistake(keys, str(details["ctx"]["error"]))
    rule = f"must be {_KINDS[kind]}" if kind in _KINDS else details["msg"].replace("Input should", "must")
    return document.mistake(keys, f"{rule}, not {_brief(details['input'])}")


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
    return text if len(text) <= 40 else f"{text[:40]}..."
