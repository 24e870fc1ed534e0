"""Parses Markdown with markdown-it-py, and builds the tree from its tokens."""

import functools
import json
from collections.abc import Sequence
from urllib.parse import quote

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin

from cluster.text.markup import maths
from cluster.text.markup.code import code_block
from cluster.text.markup.literals import PIPE, hide_pipes, literal_rule, show_pipes
from cluster.text.markup.tree import Element, Node, element

LINK_SCHEMES = ("http://", "https://", "mailto:")
MAX_DEPTH = 40  # of elements. What is deeper keeps only its text.


class MarkdownRenderer:
    """A sandbox keeps one, so that its parser is built once."""

    def to_json(self, text: str) -> bytes:
        return json.dumps({"nodes": self.render(text)}, separators=(",", ":")).encode()

    def render(self, text: str) -> list[Node]:
        root = element("")
        _build(self._parser.parse(hide_pipes(text)), [root])
        return root["children"]

    @functools.cached_property
    def _parser(self) -> MarkdownIt:
        parser = MarkdownIt("js-default", {"maxNesting": MAX_DEPTH})  # in this preset HTML is text
        parser.use(gfm_autolink_plugin)
        parser.inline.ruler.before("escape", "maths", maths.inline_rule)
        parser.inline.ruler.before("emphasis", "literal", literal_rule)
        parser.block.ruler.before("fence", "maths", maths.block_rule, {"alt": ["paragraph"]})
        parser.disable("reference")  # a line such as `[1]: https://...` would vanish
        return parser


def _build(tokens: Sequence[Token], parents: list[Element]) -> None:
    """`parents` are the elements that are open, the innermost last."""
    for token in tokens:
        parent = parents[-1]
        if token.type == "inline":
            _build(token.children or (), parents)
        elif token.nesting < 0:
            parents.pop()
        elif token.nesting == 0:
            _append(parent, _leaf(token))
        elif token.hidden or len(parents) > MAX_DEPTH:  # a tight list's paragraphs are hidden
            parents.append(parent)
        else:
            parents.append(_opened(token))
            _append(parent, parents[-1])


def _append(parent: Element, node: Node) -> None:
    children = parent["children"]
    if isinstance(node, str) and children and isinstance(children[-1], str):
        children[-1] += node
    elif node:
        children.append(node)


def _opened(token: Token) -> Element:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    if "start" in token.attrs:
        return element(token.tag, start=str(token.attrs["start"]))
    if "style" in token.attrs:
        return element(token.tag, align=str(token.attrs["style"]).removeprefix("text-align:"))
    return element(token.tag)


def _leaf(token: Token) -> Node:
    content = show_pipes(token.content)
    match token.type:
        case "fence" | "code_block":
            return code_block(content, show_pipes(token.info))
        case "code_inline":
            return element("code", content)
        case "maths":
            return maths.formula(content, display=token.info, as_typed=show_pipes(token.markup))
        case "image":  # it becomes a link, so that a reply can't make the browser fetch anything
            address = str(token.attrs["src"])
            return _link(address, content or address)
        case "softbreak" | "hardbreak":
            return element("br")
        case "hr":
            return element("hr")
    return content


def _link(address: str, *children: Node) -> Element:
    if not address.lower().startswith(LINK_SCHEMES):
        return element("span", *children)
    return element("a", *children, href=address.replace(quote(PIPE), quote("|")))
