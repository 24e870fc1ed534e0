"""The formats whose calls are JSON objects with a name, such as those of Hermes, Llama 3 and Mistral."""

import hashlib
import json
import re
from collections.abc import Sequence

from cluster.protocol.request import Call
from cluster.text.formats.base import Demand, Format
from cluster.text.lark import Lark, either
from cluster.text.output import Output
from cluster.text.scanner import Scan, Scanner
from cluster.text.values import parse_object

ARGUMENT_KEYS = ('"arguments"', '"parameters"')
IDLE_KEYS = ('"id"', '"type"')  # some models add these


class _Objects(Format):
    """A call is an object with a name and arguments. Models stray, so each format reads the others' variants."""

    closers: tuple[str, ...] = ()
    key = "arguments"

    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        yield from scanner.take(*self.openers)
        listed = yield from scanner.token("[")
        end = scanner.at
        while True:
            calls = output.calls
            whole = yield from self._read_object(scanner, output)
            if output.calls > calls:
                end = scanner.at
            if not whole:
                break
            yield from scanner.token(",", ";")
        scanner.at = end
        if listed:
            yield from scanner.token("]")
        yield from scanner.token(*self.closers)

    def _read_object(self, scanner: Scanner, output: Output) -> Scan[bool]:
        """Reads one call, which starts as soon as its name is known and its arguments begin."""
        if not (yield from scanner.token("{")):
            return False
        names = {json.dumps(n, ensure_ascii=plain): n for n in output.tools for plain in (True, False)}
        name = ""
        held = ""
        while True:
            key = yield from scanner.token('"name"', *ARGUMENT_KEYS, *IDLE_KEYS)
            if not key or not (yield from scanner.token(":")):
                return False
            yield from scanner.skip_space()
            if key == '"name"':
                if name:
                    return False
                name = names.get((yield from scanner.take(*names)), "")
                if not name:
                    return False
            elif key in IDLE_KEYS:
                if not (yield from self._read_value(scanner, '"')):
                    return False
            elif name and not held and (yield from scanner.peek("{")):
                output.call(name)
                whole = yield from scanner.json(output.arguments, self.markers)
                return whole and (yield from self._read_end(scanner))
            elif held:
                return False
            else:
                held = _unquoted((yield from self._read_value(scanner, "{", '"')))
                if not held:
                    return False
            if not (yield from scanner.token(",")):
                break
        if not name or not (yield from scanner.token("}")):
            return False
        output.call(name)
        output.arguments(held or "{}")
        return True

    def _read_value(self, scanner: Scanner, *starts: str) -> Scan[str]:
        parts: list[str] = []
        whole = (yield from scanner.peek(*starts)) and (yield from scanner.json(parts.append, self.markers))
        return "".join(parts) if whole else ""

    def _read_end(self, scanner: Scanner) -> Scan[bool]:
        """Reads what follows the arguments. Anything unexpected stays unread."""
        start = scanner.at
        while (yield from scanner.token(",")):
            idle = (yield from scanner.token(*IDLE_KEYS)) and (yield from scanner.token(":"))
            yield from scanner.skip_space()
            if not idle or not (yield from self._read_value(scanner, '"')):
                scanner.at = start
                return False
        return bool((yield from scanner.token("}")))

    def _head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.key}": '

    def _write_object(self, call: Call) -> str:
        return f"{self._head(call.name)}{call.arguments}}}"

    def _any_object(self, lark: Lark, demand: Demand) -> str:
        calls = (f"{lark.literal(self._head(tool.name))} {lark.arguments(tool)}" for tool in demand.tools)
        return lark.rule(f'{either(calls)} "}}"')


def _unquoted(value: str) -> str:
    """Returns arguments that are an object, or a string that holds one, as the object's text. Otherwise ""."""
    if not value.startswith('"'):
        return value
    inner = (parse_object(f'{{"": {value}}}') or {}).get("", "")
    return inner if parse_object(inner) is not None else ""


class Hermes(_Objects):
    name = "Hermes"
    sign = r"""<tool_call>\s*\{\s*["'](name|arguments)["']"""
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    markers = openers + closers

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"<tool_call>\n{self._write_object(call)}\n</tool_call>" for call in calls)

    def expression(self, lark: Lark, demand: Demand) -> str:
        start = "<tool_call>\n"
        end = lark.literal("\n</tool_call>")
        rest = lark.rule(f"{self._any_object(lark, demand)} {end}")
        # Some models end their last line too, which must not commit them to another call.
        more = f'("\\n" {lark.literal(start)} {rest})* "\\n"?' if demand.many else ""
        return f"{demand.opening(lark, start)} {rest} {more}"


class Llama(_Objects):
    name = "Llama 3"
    sign = r'<\|(end_header_id|header_end)\|>\s*(<\|python_tag\|>)?\{"name": "\w+", "parameters"'
    openers = markers = ("<|python_tag|>",)
    unmarked = ("{",)
    key = "parameters"

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(map(self._write_object, calls))

    def expression(self, lark: Lark, demand: Demand) -> str:
        """Matches one call, since the models are trained to make one at a time."""
        tag = demand.opening(lark, self.openers[0])
        return f"{tag}{'' if demand.marked else '?'} {self._any_object(lark, demand)}"


class _Listed(_Objects):
    end = ""  # what follows the list

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.openers[0]}[{', '.join(map(self._write_object, calls))}]{self.end}"

    def expression(self, lark: Lark, demand: Demand) -> str:
        call = self._any_object(lark, demand)
        more = f'(", " {call})*' if demand.many else ""
        return f'{demand.opening(lark, self.openers[0])} " "? "[" {call} {more} "]" {lark.literal(self.end)}'


class Granite(_Listed):
    name = "Granite"
    sign = r"(?s)<\|start_of_role\|>.*<\|tool_call\|>"
    openers = markers = ("<|tool_call|>", "<tool_call>")
    closers = ("</tool_call>",)


class Apriel(_Listed):
    name = "Apriel"
    sign = r'<tool_calls>\[\{"name"'
    openers = ("<tool_calls>",)
    end = "</tool_calls>"
    closers = (end,)
    markers = openers + closers


class MistralList(_Listed):
    name = "Mistral"
    sign = r"\[TOOL_CALLS\]"
    openers = ("[TOOL_CALLS]",)
    markers = (*openers, "[CALL_ID]", "[ARGS]")

    def call_id(self, given: str, name: str, number: int) -> str:
        """Returns an id of nine letters or digits, on which the templates insist."""
        if re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


class MistralArgs(MistralList):
    name = "Mistral with [ARGS]"
    sign = r"\[TOOL_CALLS\][^\n]*\[ARGS\]"

    def read(self, scanner: Scanner, output: Output) -> Scan[None]:
        start = scanner.at
        yield from scanner.take(*self.openers)
        heads = {name + end: name for name in output.tools for end in ("[ARGS]", "[CALL_ID]")}
        head = yield from scanner.token(*heads)
        if not head:
            scanner.at = start
            yield from super().read(scanner, output)
            return
        if head.endswith("[CALL_ID]"):
            yield from scanner.until(self.markers, lambda _: None)
            if not (yield from scanner.take("[ARGS]")):
                return
        yield from scanner.skip_space()
        if (yield from scanner.peek("{")):
            output.call(heads[head])
            yield from scanner.json(output.arguments, self.markers)

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"[TOOL_CALLS]{call.name}[ARGS]{call.arguments}" for call in calls)

    def expression(self, lark: Lark, demand: Demand) -> str:
        calls = (f"{lark.literal(f'{tool.name}[ARGS]')} {lark.arguments(tool)}" for tool in demand.tools)
        rest = lark.rule(either(calls))
        more = f"({lark.literal(self.openers[0])} {rest})*" if demand.many else ""
        return f"{demand.opening(lark, self.openers[0])} {rest} {more}"
