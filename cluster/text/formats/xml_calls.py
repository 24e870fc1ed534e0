"""Qwen3-Coder's format. Each argument is bare text in a tag, and only the tool's schema tells its type."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cluster.protocol.request import Call, Schema, Tool
from cluster.text.formats.base import Demand, Format
from cluster.text.lark import Lark, either, on_lines
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner
from cluster.text.schemas import (
    branches_of,
    choices_of,
    field,
    required_of,
    standing_alone,
    type_of,
    types_of,
)
from cluster.text.values import parse, parse_object

CLOSE = "</parameter>"
# The last two end a value that the model left open.
VALUE_ENDS = (f"\n{CLOSE}", CLOSE, "\n<parameter=", "\n</function>\n</tool_call>")


class QwenXml(Format):
    name = "Qwen3-Coder XML"
    sign = r"<tool_call>\s*<function=\w+>\s*<parameter="
    openers = ("<tool_call>", "<function=")  # the models often leave the first out
    markers = (*openers, "</tool_call>", "</function>", "<parameter=", CLOSE)

    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        yield from scanner.take("<tool_call>")
        heads = {f"<function={name}>": tool for name, tool in output.tools.items()}
        tool = heads.get((yield from scanner.token(*heads)))
        if not tool:
            return
        output.call(tool.name)
        output.arguments("{")
        separator = ""
        while key := (yield from _read_key(scanner)):
            output.arguments(f"{separator}{_dumps(key)}: ")
            separator = ", "
            if not (yield from _read_value(scanner, output, _types(tool, key))):
                return
        if not _is_cut_short(scanner.unread().lstrip()):  # such a call must not look whole
            output.arguments("}")
        yield from scanner.token("</function>")
        yield from scanner.token("</tool_call>")

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines += ["<tool_call>", f"<function={call.name}>"]
            for key, value in (parse_object(call.arguments) or {}).items():
                lines += [f"<parameter={key}>", _bare(value), CLOSE]
            lines += ["</function>", "</tool_call>"]
        return "\n".join(lines)

    def expression(self, lark: Lark, demand: Demand) -> str:
        functions = (
            " ".join([lark.literal(f"<function={tool.name}>\n"), *_parameters(lark, tool)])
            for tool in demand.tools
        )
        start = lark.literal("<tool_call>\n")
        end = lark.literal("</function>\n</tool_call>")
        call = lark.rule(f"{start} {either(functions)} {end}")
        return on_lines(call, demand.many)


def _read_key(scanner: Scanner) -> Scan[str]:
    start = scanner.at
    parts = list[str]()
    if (yield from scanner.token("<parameter=")):
        yield from scanner.until((">", "\n"), parts.append)
        key = "".join(parts)
        if key and (yield from scanner.take(">")):
            return key
    scanner.at = start
    return ""


def _is_cut_short(rest: str) -> bool:
    """Says whether another argument may have been coming. Such text is left only at the reply's end."""
    return "<parameter=".startswith(rest) or re.fullmatch(r"<parameter=[^>\n]*", rest) is not None


def _read_value(scanner: Scanner, output: Output, types: set[str]) -> Scan[bool]:
    """Reads one value. A string streams, but any other value is known only when it is whole."""
    if not (yield from scanner.peek(*VALUE_ENDS)):
        yield from scanner.take("\n")
    if types == {"string"}:
        output.arguments('"')
        end = yield from scanner.until(VALUE_ENDS, lambda text: output.arguments(_dumps(text)[1:-1]))
        output.arguments('"' if end else "")
    else:
        parts: list[str] = []
        end = yield from scanner.until(VALUE_ENDS, parts.append)
        output.arguments(_typed("".join(parts), types))
    yield from scanner.token(CLOSE)
    return bool(end)


def _typed(text: str, types: set[str]) -> str:
    """Returns the value as JSON. Text that is no value of the right type stays a string."""
    # Templates print earlier calls' values as Python does, and the models follow them.
    for read in (parse, lambda text: parse(json.dumps(ast.literal_eval(text.strip())))):
        # Python's parser says MemoryError of text that is nested too deeply for its own stack.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = read(text)
            kind = type_of(value)
            if kind != "string" and (kind in types or not types):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _dumps(text)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else _dumps(value)


def _types(tool: Tool, key: str) -> set[str]:
    schema = field(tool.parameters, "properties", dict).get(key)
    return {name for branch in branches_of(schema, tool.parameters) for name in types_of(branch)}


def _parameters(lark: Lark, tool: Tool) -> Iterator[str]:
    root = tool.parameters
    if "properties" not in root:
        root = {**root, **next(iter(branches_of(root, root)), {})}
    required = required_of(root)
    listed = field(root, "properties", dict)
    for key in dict.fromkeys([*listed, *required]):
        branches = branches_of(listed.get(key), root) or [{}]
        values = either(value for branch in branches for value in _values(lark, branch, root))
        start = lark.literal(f"<parameter={key}>\n")
        parameter = lark.rule(f'{start} {values} "\\n"')
        yield parameter if key in required else f"{parameter}?"


def _length(schema: Schema, key: str) -> str:
    """Returns a bound on a string's length, or "". JSON Schema counts 3.0 as an integer."""
    value = schema.get(key)
    return str(int(value)) if isinstance(value, int | float) and 0 <= value < 2**31 else ""


def _values(lark: Lark, schema: Schema, root: Schema) -> Iterator[str]:
    """Yields an expression for each form of the value, with its closing tag."""
    types = types_of(schema)
    close = lark.literal(f"\n{CLOSE}")
    choices = choices_of(schema)
    if choices:
        yield from (lark.literal(f"{_bare(choice)}\n{CLOSE}") for choice in choices)
    elif "string" in types or not types:
        count = f"{_length(schema, 'minLength') or 0},{_length(schema, 'maxLength')}"
        yield lark.through(CLOSE, f"/(?s:.{{{count}}})\\n/")
    else:
        yield f"{lark.json(standing_alone(schema, root), lenient=True)} {close}"
