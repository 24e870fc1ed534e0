"""Keeps characters that CommonMark would take for markup, where a model almost always means them as they are."""

import re

from markdown_it.rules_inline import StateInline

from cluster.text.markup import maths

PIPE = "\ufdd0"  # a noncharacter, which stands for a pipe while tables are divided into cells

_LITERAL = re.compile(
    r"""
      _{2,}                                     # __init__
    | (?<=[0-9A-Za-z)\]]) \* (?=[0-9A-Za-z(])   # 2*3*4
    | (?<=[0-9A-Za-z)\]]) \*\* (?=[0-9])        # x**2
    """,
    re.VERBOSE,
)
_CODE_OR_MATHS = re.compile(rf"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`) | {maths.INLINE.pattern}", re.VERBOSE)
_BARE_PIPE = re.compile(r"(?<!\\)\|")


def literal_rule(state: StateInline, silent: bool) -> bool:
    match = _LITERAL.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def hide_pipes(text: str) -> str:
    """Hides the pipes in code and in formulas, at which a table would begin a new cell."""
    lines = text.replace(PIPE, "\ufffd").split("\n")
    return "\n".join(_CODE_OR_MATHS.sub(_hidden, line) if "|" in line else line for line in lines)


def show_pipes(text: str) -> str:
    return text.replace(PIPE, "|")


def _hidden(match: re.Match[str]) -> str:
    return _BARE_PIPE.sub(PIPE, match[0])
