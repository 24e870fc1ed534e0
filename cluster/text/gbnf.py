"""Translates llama.cpp's GBNF into rules of a Lark grammar.

llguidance's lexer takes the longest match and never backs up, so it misses splits that GBNF allows, such as that of
`[a-z]+ "ing"`. Each rule that can't lead back to itself therefore becomes one terminal, within which matching is exact.
llguidance's own converter never does that for the root.
"""

import json
import re
from dataclasses import dataclass, field

from cluster.text.lark import Lark, Unenforceable, escaped

# llguidance follows rules and groups by recursion, and a stack that overflows ends the process.
MAX_REACH = 1000

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
    |(?P<head>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<literal>(?:[^"\\]|\\.)*)"
    |\[(?P<characters>(?:[^\]\\]|\\.)*)\]
    |(?P<repeat>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})
    |(?P<sign>[()|.])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\"[]-'}}


@dataclass(frozen=True)
class _Reference:
    name: str


@dataclass
class _Rule:
    parts: list[str | _Reference] = field(default_factory=list)  # each string is in Lark's syntax
    open_groups: int = 0
    depth: int = 1

    def references(self) -> set[str]:
        return {part.name for part in self.parts if isinstance(part, _Reference)}

    def body(self, names: dict[str, str]) -> str:
        return " ".join(names[part.name] if isinstance(part, _Reference) else part for part in self.parts)


def gbnf_expression(lark: Lark, source: str) -> str:
    """Adds the grammar's rules, and returns the name of its root."""
    rules = _parse(source.removeprefix("\ufeff"))
    _check(rules)
    names: dict[str, str] = {}
    waiting = {name: rule.references() for name, rule in rules.items()}
    while ready := [name for name, references in waiting.items() if references <= names.keys()]:
        for name in ready:
            names[name] = lark.terminal(rules[name].body(names) or '""')
            del waiting[name]
    for name in waiting:  # these are recursive, or use a rule that is
        names[name] = lark.declare()
    for name in waiting:
        lark.define(names[name], rules[name].body(names))
    return names["root"]


def _check(rules: dict[str, _Rule]) -> None:
    if "root" not in rules:
        raise Unenforceable("it has no rule `root`")
    for name, rule in rules.items():
        if rule.open_groups:
            raise Unenforceable(f"the rule `{name[:80]}` has a ( that is never closed")
        missing = rule.references() - rules.keys()
        if missing:
            raise Unenforceable(f"the rule `{min(missing)[:80]}` is not defined")
    reach = sum(rule.depth for rule in rules.values())
    if reach > MAX_REACH:
        raise Unenforceable(f"its rules and their nesting add up to {reach}, and the limit is {MAX_REACH}")


def _parse(source: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    rule = None
    at = 0
    while at < len(source):
        token = _TOKEN.match(source, at)
        kind = token.lastgroup if token else None
        if token and kind == "head":
            rule = _Rule()
            rules[token["head"]] = rule
        elif not token or not kind or (kind != "space" and not (rule and _add(rule, kind, token[kind]))):
            line = source.count("\n", 0, at) + 1
            raise Unenforceable(f"it is not GBNF, from {source[at : at + 20]!r} in line {line}")
        at = token.end()
    return rules


def _add(rule: _Rule, kind: str, text: str) -> bool:
    """Adds one token to a rule. Returns False if it can't come there."""
    match kind, text:
        case "name", _:
            rule.parts.append(_Reference(text))
        case "literal", _:
            literal = "".join(map(_character, _CHARACTER.findall(text)))
            rule.parts.append(_string(literal))
        case "characters", _:
            rule.parts.append(_character_class(text))
        case "repeat", _:
            if not rule.parts or rule.parts[-1] in ("(", "|"):
                return False
            rule.parts.append("".join(text.split()))
        case _, ".":
            rule.parts.append("/(?s:.)/")
        case _, "(":
            rule.open_groups += 1
            rule.depth = max(rule.depth, 1 + rule.open_groups)
            rule.parts.append(text)
        case _, ")":
            rule.open_groups -= 1
            rule.parts.append(text)
        case _:
            rule.parts.append(text)
    return rule.open_groups >= 0


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else f"/{escaped(text)}/"


def _character(spelled: str) -> str:
    if len(spelled) == 1:
        return spelled
    if spelled[1] in _ESCAPES:
        return _ESCAPES[spelled[1]]
    code = int(spelled[2:], 16) if spelled[2:] else -1
    if not 0 <= code <= 0x10FFFF or 0xD800 <= code < 0xE000:
        raise Unenforceable(f"the escape {spelled} is no character")
    return chr(code)


def _character_class(text: str) -> str:
    negated = text.startswith("^")
    spelled = _CHARACTER.findall(text.removeprefix("^"))
    members = ""
    at = 0
    while at < len(spelled):
        members += escaped(_character(spelled[at]))
        if at + 2 < len(spelled) and spelled[at + 1] == "-":
            at += 2
            members += "-" + escaped(_character(spelled[at]))
        at += 1
    if not members:
        raise Unenforceable("it has a class with no characters")
    return f"/[{'^' if negated else ''}{members}]/"
