"""Arguments that are each bare text in a tag, so that only the tool's schema tells their types."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from cluster.protocol.request import Schema, Tool
from cluster.text.formats.base import TAG
from cluster.text.formats.layout import Notation, expect, words
from cluster.text.lark import Lark, either, text_within
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner
from cluster.text.schemas import (
    branches_of,
    choices_of,
    field,
    members_of,
    object_behind,
    standing_alone,
    type_of,
    types_of,
)
from cluster.text.values import dumps, parse_literal, parse_object

IS_STRING = "$is_string"


class Tagged(Notation):
    optional = True

    def __init__(self, argument: str, unclosed: tuple[str, ...] = ()) -> None:
        """`argument` holds `$key`, perhaps `$is_string`, and `$value`. Each of `unclosed` ends a value too."""
        self._before_key, rest = argument.split("$key")
        self._before_value, after = rest.split("$value")
        self._closer = after.strip()
        self._padding, self._trailer = after.split(self._closer)  # the first is a line break, or nothing
        self._value_ends = tuple(dict.fromkeys([self._padding + self._closer, self._closer, *unclosed]))
        self.opener = words(self._before_key)[0]
        self.markers = tuple(TAG.findall(" ".join([self._before_key, self._before_value, after])))

    def read(self, scanner: Scanner, output: Output, tool: Tool, markers: Sequence[str]) -> Scan[bool]:
        output.arguments("{")
        separator = ""
        while True:
            start = scanner.at
            found = yield from self._read_key(scanner, tool)
            if found is None:
                break
            key, types = found
            output.arguments(f"{separator}{dumps(key)}: ")
            separator = ", "
            if not (yield from self._read_value(scanner, output, types)):
                return False
        scanner.at = start
        if scanner.ended:
            rest = scanner.unread().lstrip()
            if self.opener.startswith(rest) or rest.startswith(self.opener):
                return False  # another argument may have been coming, so the call must not look whole
        output.arguments("}")
        return True

    def _read_key(self, scanner: Scanner, tool: Tool) -> Scan[tuple[str, set[str]] | None]:
        """Reads an argument up to its value, and returns its key and the types that the value may have."""
        if not (yield from expect(scanner, words(self._before_key))):
            return None
        before_flag, has_flag, after_flag = self._before_value.partition(IS_STRING)
        parts = list[str]()
        yield from scanner.until((words(before_flag)[0], "\n"), parts.append)
        key = "".join(parts)
        if not key or (yield from scanner.peek("\n")) or not (yield from expect(scanner, words(before_flag))):
            return None
        if not has_flag:
            schema = field(object_behind(tool.parameters, tool.parameters), "properties", dict).get(key)
            return key, {name for branch in branches_of(schema, tool.parameters) for name in types_of(branch)}
        flag = yield from scanner.take("true", "false")
        if not flag or not (yield from expect(scanner, words(after_flag))):
            return None
        return key, {"string"} if flag == "true" else set()

    def _read_value(self, scanner: Scanner, output: Output, types: set[str]) -> Scan[bool]:
        """Reads one value. A string streams, but any other value is known only when it is whole."""
        ends = self._value_ends
        if self._padding and not (yield from scanner.peek(*ends)):
            yield from scanner.take(self._padding)
        if types == {"string"}:
            output.arguments('"')
            end = yield from scanner.until(ends, lambda text: output.arguments(dumps(text)[1:-1]))
            output.arguments('"' if end else "")
        else:
            parts: list[str] = []
            end = yield from scanner.until(ends, parts.append)
            output.arguments(_typed("".join(parts), types))
        yield from scanner.token(self._closer)
        return bool(end)

    def write(self, arguments: str) -> str:
        return "".join(
            self._before_key + key + self._whole_value(value) + self._trailer
            for key, value in (parse_object(arguments) or {}).items()
        )

    def _value_start(self, is_string: bool) -> str:
        return self._before_value.replace(IS_STRING, dumps(is_string))

    def _whole_value(self, value: Any) -> str:
        is_string = isinstance(value, str)
        bare: str = value if is_string else dumps(value)
        return self._value_start(is_string) + bare + self._padding + self._closer

    def expression(self, lark: Lark, tool: Tool) -> str:
        members = members_of(tool.parameters, tool.parameters)
        expressions = []
        for key in members.names():
            branches = branches_of(members.schemas.get(key), tool.parameters) or [{}]
            start = self._before_key + key
            forms = (
                form for branch in branches for form in self._forms(lark, start, branch, tool.parameters)
            )
            argument = lark.rule(f"{either(forms)} {lark.literal(self._trailer)}")
            expressions.append(argument if key in members.required else f"{argument}?")
        return " ".join(expressions)

    def _forms(self, lark: Lark, start: str, schema: Schema, root: Schema) -> Iterator[str]:
        """Yields an expression for each form of the argument, from `start` to its closing tag."""
        types = types_of(schema)
        choices = choices_of(schema)
        is_string = not choices and ("string" in types or not types)
        for choice in choices:
            opening = self._value_start(isinstance(choice, str))
            yield f"{lark.literal(start + opening)} {lark.literal(self._whole_value(choice)[len(opening) :])}"
        if is_string:
            text = lark.through(self._closer, text_within(schema, self._padding))
            yield f"{lark.literal(start + self._value_start(True))} {text}"
        elif not choices:
            value = lark.json(standing_alone(schema, root), lenient=True)
            closer = lark.literal(self._padding + self._closer)
            yield f"{lark.literal(start + self._value_start(False))} {value} {closer}"


def _typed(text: str, types: set[str]) -> str:
    """Returns the value as JSON. Text that is no value of the right type stays a string."""
    with contextlib.suppress(ValueError):
        value = parse_literal(text)
        kind = type_of(value)
        if kind != "string" and (kind in types or not types):
            return dumps(value)
    return dumps(text)
