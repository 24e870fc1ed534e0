"""Arguments that are nested values as in JSON, but spelled another way: as Gemma 4 or as Python does."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.protocol.request import Schema, Tool
from cluster.text.formats.layout import Notation
from cluster.text.lark import Lark, bound, check_reach, either, text_within
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner
from cluster.text.schemas import UNIONS, branches_of, choices_of, members_of, types_of
from cluster.text.values import dumps, parse_literal, parse_object

CLOSERS = ("}", "]", ")")
KINDS = ("string", "number", "boolean", "null", "array", "object")
FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"


@dataclass(frozen=True)
class Braces:
    """How an object is spelled."""

    opener: str
    assign: str
    closer: str
    quotes_keys: bool = False

    def key(self, name: str) -> str:
        return (dumps(name) if self.quotes_keys else name) + self.assign


class Literals(Notation):
    def __init__(
        self, top: Braces, nested: Braces, comma: str, quote: str = "", python: bool = False
    ) -> None:
        """Strings are bare text between two of `quote`, or else as in JSON. `python` has True, False and None."""
        self.top = top
        self.nested = nested
        self.comma = comma
        self.quote = quote
        self._python = python
        self.opener = top.opener
        self.markers = (quote,) if quote else ()

    def read(self, scanner: Scanner, output: Output, tool: Tool, markers: Sequence[str]) -> Scan[bool]:
        ends = [marker for marker in markers if marker != self.quote]
        yield from scanner.take(self.top.opener)
        output.arguments("{")
        unclosed = ["}"]
        comma = ""  # held until something follows it
        wants_key = True
        while unclosed:
            yield from scanner.skip_space()
            if not (yield from scanner.more()) or (yield from scanner.peek(*ends)):
                return False
            sign = yield from scanner.take("{", "[", "(", ",", ":", "=", *CLOSERS)
            if sign in CLOSERS:
                output.arguments(unclosed.pop())
            elif sign in (":", "="):
                output.arguments(": ")
                wants_key = False
            elif sign == ",":
                wants_key = unclosed[-1] == "}"
            elif sign:
                wants_key = sign == "{"
                output.arguments(comma + ("{" if wants_key else "["))
                unclosed.append("}" if wants_key else "]")
            else:
                output.arguments(comma)
                yield from self._read_scalar(scanner, output, wants_key, ends)
            comma = ", " if sign == "," else ""
        return True

    def _read_scalar(self, scanner: Scanner, output: Output, is_key: bool, ends: Sequence[str]) -> Scan[None]:
        if self.quote and (yield from scanner.take(self.quote)):
            output.arguments('"')
            if (yield from scanner.until((self.quote,), lambda text: output.arguments(dumps(text)[1:-1]))):
                yield from scanner.take(self.quote)
                output.arguments('"')
            return
        start = scanner.at
        quote = yield from scanner.take('"', "'")
        if quote:
            yield from _read_escaped(scanner, quote)
        else:
            stops = (self.top.assign, ":") if is_key else ()
            yield from scanner.until((*stops, ",", *CLOSERS, *ends), lambda _: None)
        value: Any = scanner.read_since(start).strip()
        if quote or not is_key:
            with contextlib.suppress(ValueError):
                value = parse_literal(value)
        output.arguments(dumps(value))

    def write(self, arguments: str) -> str:
        return self._write_object(parse_object(arguments) or {}, self.top)

    def _write_object(self, value: dict[str, Any], spelling: Braces) -> str:
        members = (spelling.key(key) + self.spell(value[key]) for key in self.ordered(list(value)))
        return spelling.opener + self.comma.join(members) + spelling.closer

    def spell(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._write_object(value, self.nested)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.spell, value))}]"
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        return repr(value) if self._python and (value is None or isinstance(value, bool)) else dumps(value)

    def ordered(self, keys: list[str]) -> list[str]:
        """Orders an object's keys. Gemma's template sorts them, so its models learned to."""
        return keys if self._python else sorted(keys, key=str.lower)

    def expression(self, lark: Lark, tool: Tool) -> str:
        check_reach(tool.parameters)
        return _Grammar(self, lark, tool.parameters).arguments()


def _read_escaped(scanner: Scanner, quote: str) -> Scan[None]:
    """Reads the rest of a string that has backslash escapes."""
    while (yield from scanner.until((quote, "\\"), lambda _: None)) == "\\":
        yield from scanner.take("\\")
        yield from scanner.take(quote, "\\")
    yield from scanner.take(quote)


class _Grammar:
    """One tool's rules. llguidance knows only JSON, so it is left only the numbers."""

    def __init__(self, notation: Literals, lark: Lark, root: Schema) -> None:
        self._notation = notation
        self._lark = lark
        self._root = root
        self._comma = lark.literal(notation.comma)
        self._anything: Schema = {}
        self._names: dict[int, str] = {}  # of each schema's rule, by its id. References may lead back to one.
        self._undefined: list[Schema] = []

    def arguments(self) -> str:
        start = self._object(self._root, self._notation.top)
        while self._undefined:
            schema = self._undefined.pop()
            self._lark.define(self._names[id(schema)], either(self._forms(schema)))
        return start

    def _value(self, schema: Any) -> str:
        branches = branches_of(schema, self._root) or [self._anything]
        for branch in branches:
            if id(branch) not in self._names:
                self._names[id(branch)] = self._lark.declare()
                self._undefined.append(branch)
        return either(self._names[id(branch)] for branch in branches)

    def _forms(self, schema: Schema) -> Iterator[str]:
        lark = self._lark
        quote = self._notation.quote
        choices = choices_of(schema)
        kinds = [] if choices else [kind for kind in KINDS if kind in types_of(schema)] or KINDS
        for kind in kinds:
            if kind == "object":
                yield self._object(schema, self._notation.nested)
            elif kind == "array":
                yield self._array(schema)
            elif kind in ("boolean", "null"):
                choices += [True, False] if kind == "boolean" else [None]
            elif kind == "string" and quote:
                yield f"{lark.literal(quote)} {lark.through(quote, text_within(schema))}"
            else:
                yield lark.json(_scalar(schema, kind), lenient=True)
        yield from (lark.literal(self._notation.spell(choice)) for choice in choices)

    def _array(self, schema: Schema) -> str:
        item = self._value(schema.get("items"))
        items = self._repeated(item, bound(schema, "minItems") or 0, bound(schema, "maxItems"))
        return f'"[" {items} "]"'

    def _repeated(self, item: str, least: int, most: int | None) -> str:
        if most == 0:
            return ""
        count = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        items = item if most == 1 else f"{item} ({self._comma} {item}){{{count}}}"
        return items if least else f"({items})?"

    def _object(self, schema: Schema, spelling: Braces) -> str:
        lark = self._lark
        members = members_of(schema, self._root)
        names = self._notation.ordered(members.names())
        rules = {
            name: lark.rule(f"{lark.literal(spelling.key(name))} {self._value(members.schemas.get(name))}")
            for name in names
        }
        takes_any = "properties" not in schema and schema.get("additionalProperties") is not False
        if members.required:
            # A comma follows each member before the first required one, and precedes each after it.
            first = next(place for place, name in enumerate(names) if name in members.required)
            parts = [f"({rules[name]} {self._comma})?" for name in names[:first]] + [rules[names[first]]]
            for name in names[first + 1 :]:
                parts.append(f"({self._comma} {rules[name]}){'' if name in members.required else '?'}")
            inside = " ".join(parts)
        elif names:
            inside = self._repeated(lark.rule(either(rules.values())), 0, len(names))
        elif takes_any and (schema or schema is not self._root):
            key = lark.json({"type": "string"}) if spelling.quotes_keys else FREE_KEY
            value = self._value(schema.get("additionalProperties"))
            inside = self._repeated(lark.rule(f"{key} {lark.literal(spelling.assign)} {value}"), 0, None)
        else:
            inside = ""
        return f"{lark.literal(spelling.opener)} {inside} {lark.literal(spelling.closer)}"


def _scalar(schema: Schema, kind: str) -> Schema:
    """Narrows a schema to its strings or its numbers."""
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    is_integer = kind == "number" and "integer" in names and "number" not in names
    nested = (*UNIONS, "$ref", "$defs", "items", "properties", "additionalProperties")
    own = {key: value for key, value in schema.items() if key not in nested}
    return own | {"type": "integer" if is_integer else kind}
