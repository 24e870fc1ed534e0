"""Finds TeX between the delimiters that models use, and turns it into MathML."""

import html
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from cluster.text.markup.tree import Element, Node, element

MAX_TEX = 4000  # characters
MAX_DEPTH = 60
BLOCK_DELIMITERS = {"$$": "$$", "\\[": "\\]"}

# Single dollars follow Pandoc's rule, by which "$5 and $6" are prices. So is "$5 for ...".
INLINE = re.compile(
    rf"""
      \$\$ (?P<double>.{{1,{MAX_TEX}}}?) \$\$
    | \\\[ (?P<square>.{{1,{MAX_TEX}}}?) \\\]
    | \\\( (?P<round>.{{1,{MAX_TEX}}}?) \\\)
    | (?<![0-9A-Za-z]) \$ (?!\s | [0-9][0-9.,]* \s [A-Za-z]{{2}})
      (?P<single>[^$`\n]{{1,{MAX_TEX}}}) (?<![\s\\]) \$ (?![0-9A-Za-z_{{(])
    """,
    re.VERBOSE | re.DOTALL,
)
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]{1,6};")  # latex2mathml leaves these in its elements' text
_SIGNS = ("&#x000B1;", "&#x02213;")  # it takes plus-minus and minus-plus for variables, which get no space


def inline_rule(state: StateInline, silent: bool) -> bool:
    match = INLINE.match(state.src, state.pos, state.posMax)
    if not match or not match.lastgroup:
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content = match[match.lastgroup]
        token.markup = match[0]
        token.info = "block" if match.lastgroup in ("double", "square") else "inline"
    state.pos = match.end()
    return True


def block_rule(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Takes a formula of several lines whole, since a line such as `=` or `- x` would otherwise be Markdown."""
    opening = _line(state, first)
    closer = BLOCK_DELIMITERS.get(opening[:2])
    if not closer or closer in opening[2:] or state.is_code_block(first):
        return False
    lines = [opening]
    for number in range(first + 1, end):
        lines.append(_line(state, number))
        if not lines[-1] or closer in lines[-1]:
            break
    if len(lines) == 1 or not lines[-1].endswith(closer):
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.markup = "\n".join(lines)
        token.content = token.markup[2:-2]
        token.info = "block"
        state.line = first + len(lines)
    return True


def formula(tex: str, display: str, as_typed: str) -> Node:
    """Returns the formula, or else the text as it was typed."""
    if len(tex) > MAX_TEX:
        return as_typed
    try:
        return _converted(convert_to_element(tex, display=display), depth=0)
    except Exception:  # its errors share no base, and bad TeX also raises built-in ones
        return as_typed


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _converted(source: ElementTree.Element, depth: int) -> Element:
    if depth > MAX_DEPTH:
        raise ValueError("the formula is nested too deeply")
    converted = element("mo" if source.text in _SIGNS else source.tag)
    converted["attributes"].update(source.attrib)
    if source.text:
        converted["children"].append(_REFERENCE.sub(lambda match: html.unescape(match[0]), source.text))
    converted["children"] += [_converted(child, depth + 1) for child in source]
    return converted
