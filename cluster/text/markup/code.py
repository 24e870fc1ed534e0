"""Highlights a block of code with Pygments."""

import functools
import itertools

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType
from pygments.util import ClassNotFound

from cluster.text.markup.tree import Element, Node, element

MAX_HIGHLIGHTED = 20_000  # characters. A longer block stays plain.
MAX_LANGUAGE = 30

# The first that holds a token's type gives its kind. The page has a colour for each kind.
KINDS = (
    (Comment.Preproc, "keyword"),
    (Comment, "comment"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (String, "string"),
    (Number, "number"),
    (Name.Function, "name"),
    (Name.Class, "name"),
    (Name.Decorator, "name"),
    (Name.Tag, "name"),
    (Name.Builtin, "builtin"),
    (Name.Attribute, "builtin"),
    (Generic.Inserted, "inserted"),
    (Generic.Deleted, "deleted"),
)


def code_block(source: str, info: str) -> Element:
    """`info` is what follows the opening fence. Its first word is the language."""
    language = next(iter(info.split()), "")[:MAX_LANGUAGE]
    source = source.removesuffix("\n")
    return element("pre", element("code", *_highlighted(source, language)), language=language)


def _highlighted(source: str, language: str) -> list[Node]:
    lexer = _lexer(language.lower())
    if not lexer or len(source) > MAX_HIGHLIGHTED:
        return [source]
    tokens = list(lexer.get_tokens(source))
    if "".join(text for _, text in tokens) != source:  # some lexers drop a last line that has no end
        return [source]
    nodes: list[Node] = []
    for kind, run in itertools.groupby(tokens, key=lambda token: _kind(token[0])):
        text = "".join(text for _, text in run)
        nodes.append(element("span", text, kind=kind) if kind else text)
    return nodes


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


@functools.cache
def _kind(token_type: _TokenType) -> str:
    return next((kind for family, kind in KINDS if token_type[: len(family)] == family), "")
