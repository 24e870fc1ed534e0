"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from cluster.protocol.request import Schema, Tool
from cluster.text.schemas import required_of

# With no bound, a model that would rather write something else writes white space until its tokens run out.
JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"
SPACE = r"/[ \n]{1,4}/?"
ANY_TEXT = "(?s:.*)"
_WIDENING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
# llguidance follows references by recursion. At about twice this, it overflows 8 MiB of stack and ends the process.
MAX_REACH = 1000


class Unenforceable(Exception):
    """A schema or a grammar can't be given to llguidance. The message says why."""


def _reach(schema: Schema) -> int:
    """Bounds how deep references can lead. A path follows each one once, from no deeper than it is written."""
    depths: dict[tuple[int, str], int] = {}
    left: list[tuple[object, int, int]] = [(dict(schema), 0, 0)]
    while left:
        value, depth, scope = left.pop()
        if isinstance(value, dict):
            if isinstance(value.get("$id", value.get("id")), str):  # references below it have another base
                scope = id(value)
            reference = value.get("$ref")
            if isinstance(reference, str):
                depths[scope, reference] = max(depth, depths.get((scope, reference), 1))
            value = list(value.values())
        if isinstance(value, list):
            left += [(inner, depth + 1, scope) for inner in value if isinstance(inner, dict | list)]
    return sum(depths.values())


def check_reach(schema: Schema) -> None:
    reach = _reach(schema)
    if reach > MAX_REACH:
        raise Unenforceable(
            f"too many different `$ref`s; their depths add up to {reach}, and the limit is {MAX_REACH}"
        )


def bound(schema: Schema, key: str) -> int | None:
    """Returns a bound on a length, if the schema has one. JSON Schema counts 3.0 as an integer."""
    value = schema.get(key)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else None


def text_within(schema: Schema, ending: str = "") -> str:
    """Returns a regular expression for any text of a length that the schema allows, and then `ending`."""
    most = bound(schema, "maxLength")
    return f"(?s:.{{{bound(schema, 'minLength') or 0},{'' if most is None else most}}}){escaped(ending)}"


def escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Builds one grammar. Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, special: Mapping[str, int], stop_tokens: Collection[int] = ()) -> None:
        """`special` has the markers that are special tokens, which no text in a grammar matches.

        One that is a stop token is left out of the grammar, since it comes as what follows the grammar's end.
        """
        self._stop_tokens = stop_tokens
        self._special = special
        self._split = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})").split
        self._rules: dict[str, str] = {}  # their names, by their bodies
        self._terminals: dict[str, str] = {}  # likewise
        self._declared: dict[str, str] = {}  # their bodies, by their names

    def grammar(self, start: str) -> str:
        rules = [name + body for body, name in self._rules.items()]
        rules += [f"{name}: {body}" for name, body in self._declared.items()]
        rules += [f"{name}: {body}" for body, name in self._terminals.items()]
        return "\n".join([f"start: {start}", *rules])

    def declare(self) -> str:
        """Names a rule that `define` gives a body later, so that the body may lead back to it."""
        name = f"declared_{len(self._declared)}"
        self._declared[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._declared[name] = body

    def rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {body}", f"rule_{len(self._rules)}")

    def terminal(self, body: str) -> str:
        """Makes one lexeme of an expression, which may use `&` and `~` but no rule."""
        return self._terminals.setdefault(body, f"TERMINAL_{len(self._terminals)}")

    def is_token(self, marker: str) -> bool:
        return marker in self._special and self._special[marker] not in self._stop_tokens

    def split_at_token(self, marker: str) -> tuple[str, str]:
        """Splits a marker before its first special token. If it has none, the second part is empty."""
        before, *rest = self._split(marker)
        return before, "".join(rest)

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part, ensure_ascii=False)
            for part in self._split(text)
            if part and self._special.get(part) not in self._stop_tokens
        )

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches text up to and with the first marker, whether that comes as its token or is spelled out."""
        spelled = self.rule(f"/{text}/ {json.dumps(marker, ensure_ascii=False)}", "[lazy]")
        before, rest = self.split_at_token(marker)
        if not rest:
            return spelled
        # The text would swallow what precedes the marker's first special token, so it is matched with that.
        return either([spelled, f"{self.rule(f'/{text}{escaped(before)}/')} {self.literal(rest)}"])

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """Matches JSON that follows the schema. `lenient` passes over the keywords that llguidance can't enforce."""
        check_reach(schema)
        options = {"whitespace_pattern": JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def arguments(self, tool: Tool) -> str:
        """Matches a tool's arguments. A schema allows properties that it doesn't list, but a function doesn't."""
        schema = {**tool.parameters, "type": "object"}
        listed = schema.get("properties", {})
        required = schema.get("required", [])
        plain = isinstance(listed, dict) and isinstance(required, list) and not _WIDENING & schema.keys()
        if plain and (listed or "properties" in schema or not tool.parameters):
            schema.setdefault("additionalProperties", not required_of(schema).keys() <= listed.keys())
        return self.json(schema, lenient=True)
