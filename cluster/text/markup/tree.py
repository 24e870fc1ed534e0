"""The tree's two kinds of node: a string, which is always text, and an element."""

from typing import TypedDict


class Element(TypedDict):
    tag: str
    attributes: dict[str, str]
    children: list["Node"]


Node = Element | str


def element(tag: str, *children: Node, **attributes: str) -> Element:
    return Element(tag=tag, attributes=attributes, children=list(children))
