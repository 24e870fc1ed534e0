"""Tools' parameters, which nothing has checked: reading them, and rewriting them for a template or a grammar."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from cluster.protocol.request import Schema

TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
DEFINITIONS = ("$defs", "definitions")
UNIONS = ("anyOf", "oneOf", "allOf")
MAX_DEPTH = 32  # of references and unions


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def field(schema: Schema, key: str, kind: type) -> Any:
    """Returns a field, or an empty one if it has another type."""
    value = schema.get(key)
    return value if isinstance(value, kind) else kind()


def required_of(schema: Schema) -> dict[str, None]:
    """Returns the required properties' names, as an ordered set."""
    return {name: None for name in field(schema, "required", list) if isinstance(name, str)}


def choices_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(field(schema, "enum", list))


def types_of(schema: Schema) -> set[str]:
    """Returns the types of JSON that a schema names or lists. An integer is a number."""
    names = [*field(schema, "type", list), field(schema, "type", str), *map(type_of, choices_of(schema))]
    return {"number" if name == "integer" else str(name) for name in names if name}


def branches_of(schema: Any, root: Schema) -> list[Schema]:
    """Returns the schemas that a value may follow, behind any references and unions."""
    return list(_branches(schema, root, set(), 0))


def _branches(schema: Any, root: Schema, followed: set[str], depth: int) -> Iterator[Schema]:
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return
    inner = [branch for key in UNIONS for branch in field(schema, key, list)]
    reference = field(schema, "$ref", str)
    if reference.startswith("#/") and reference not in followed:
        followed.add(reference)
        inner.append(_target(reference, root))
    if not inner or "type" in schema:
        yield schema
    else:
        for branch in inner:
            yield from _branches(branch, root, followed, depth + 1)


@dataclass(frozen=True)
class Members:
    """An object's properties."""

    schemas: dict[str, Any]
    required: dict[str, None]

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.schemas, *self.required]))


def object_behind(schema: Schema, root: Schema) -> Schema:
    """Returns the schema that lists an object's properties, which may be behind a reference."""
    return schema if "properties" in schema else {**schema, **next(_branches(schema, root, set(), 0), {})}


def members_of(schema: Schema, root: Schema) -> Members:
    found = object_behind(schema, root)
    return Members(field(found, "properties", dict), required_of(found))


def _path(reference: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]]


def _target(reference: str, root: Schema) -> Any:
    """Returns what a JSON pointer leads to, or None."""
    value: Any = root
    for step in _path(reference):
        if isinstance(value, list):
            is_index = re.fullmatch("0|[1-9][0-9]{0,8}", step) and int(step) < len(value)
            value = value[int(step)] if is_index else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """Returns a part of `root`, with those of its definitions that the part leads to."""
    used: dict[str, dict[str, Any]] = {}
    left: list[Any] = [schema]
    while left:
        value = left.pop()
        if isinstance(value, list):
            left += value
        elif isinstance(value, dict):
            left += value.values()
            match _path(field(value, "$ref", str)):
                case [section, name, *_] if section in DEFINITIONS and name not in used.get(section, ()):
                    definition = field(root, section, dict).get(name)
                    if definition is not None:
                        used.setdefault(section, {})[name] = definition
                        left.append(definition)
    return {**used, **schema}


def plain_parameters(schema: Schema) -> dict[str, Any]:
    """Rewrites parameters so that each has one type. What else its schema said goes into its description."""
    return {"properties": {}, "required": [], **_plain({**schema, "type": "object"}, schema)}


def _plain(given: Any, root: Schema) -> dict[str, Any]:
    schema = given if isinstance(given, dict) else {}
    plain: dict[str, Any] = {"type": _one_type(schema, root)}
    rest = dict(schema)
    if rest.get("type") == plain["type"]:
        del rest["type"]
    if plain["type"] == "array":
        plain["items"] = _plain(rest.pop("items") if isinstance(rest.get("items"), dict) else {}, root)
    if isinstance(rest.get("properties"), dict):
        plain["properties"] = {name: _plain(inner, root) for name, inner in rest.pop("properties").items()}
        plain["required"] = list(required_of(schema))
        rest.pop("required", None)
    choices = field(schema, "enum", list)
    if choices and all(isinstance(choice, str) for choice in choices):
        plain["enum"] = rest.pop("enum")
    rest.pop("description", None)
    remark = json.dumps(rest, ensure_ascii=False) if rest else ""
    plain["description"] = f"{field(schema, 'description', str)} {remark}".strip()
    return plain


def _one_type(schema: Schema, root: Schema) -> str:
    for branch in branches_of(schema, root):
        names = [field(branch, "type", str), *field(branch, "type", list), *map(type_of, choices_of(branch))]
        for name in names:
            if name == "integer" or name in TYPES.values():
                return str(name)
    return "string"


def without_faults(root: Schema, accepts: Callable[[Schema], bool]) -> Schema:
    """Leaves out each keyword that `accepts` refuses in a schema of its own, and each reference to nothing."""

    def clean(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            if key in ("properties", "patternProperties", *DEFINITIONS) and isinstance(value, dict):
                if key != "patternProperties" or accepts({key: dict.fromkeys(value, True)}):
                    kept[key] = {name: clean(inner) for name, inner in value.items()}
            elif key in (*UNIONS, "prefixItems") and isinstance(value, list) and value:
                kept[key] = [clean(inner) for inner in value]
            elif key in ("items", "additionalProperties") and isinstance(value, dict):
                kept[key] = clean(value)
            elif key == "$ref":
                if (
                    isinstance(value, str)
                    and value.partition("/")[0] == "#"
                    and _target(value, root) is not None
                ):
                    kept[key] = value
            elif accepts({key: value}):
                kept[key] = value
        if "patternProperties" in schema and "patternProperties" not in kept:
            kept["additionalProperties"] = True  # in place of those that the patterns allowed
        return kept

    cleaned: Schema = clean(dict(root))
    return cleaned
