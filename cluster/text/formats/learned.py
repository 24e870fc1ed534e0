"""Derives a layout from what a template makes of two calls, for a format that nobody has described."""

import json
import re
from collections.abc import Sequence

from cluster.protocol.events import CallArguments
from cluster.protocol.request import Tool
from cluster.text.formats.base import TAG
from cluster.text.formats.layout import Layout, Notation
from cluster.text.formats.tagged import Tagged
from cluster.text.output import Output
from cluster.text.scanner import Scanner

NAME = "probe_tool"
ARGUMENTS = ({"probe_key": "probe_value_0", "probe_number": 7654321}, {"probe_key": "probe_value_1"})
MAX_CHARACTERS = 2000  # of the two calls

_PIECE = re.compile(rf"(?s){TAG.pattern}|<?\w+|.")  # a layout's parts meet only between two of these
_JSON = re.compile(
    rf"(?s)(?P<start>.*?){NAME}(?P<head>.*?){re.escape(json.dumps(ARGUMENTS[0]))}"
    rf"(?P<middle>.*?){NAME}(?P=head){re.escape(json.dumps(ARGUMENTS[1]))}(?P<end>.*)"
)
_TAGGED = re.compile(
    rf"(?s)(?P<start>.*?){NAME}(?P<head>.*?)probe_key(?P<assign>.+?)probe_value_0"
    rf"(?P<next>.+?)probe_number(?P=assign)7654321"
    rf"(?P<middle>.*?){NAME}(?P=head)probe_key(?P=assign)probe_value_1(?P<end>.*)"
)


def learn(with_calls: str, with_answer: str) -> Layout | None:
    """Compares a chat that ends in calls with `ARGUMENTS` to one that ends in an answer.

    Returns a layout only if its calls start with a tag, and it reads the template's own text back.
    """
    text = with_calls.removeprefix(_shared_start(with_calls, with_answer))
    text = text.removesuffix(_shared_end(text, with_answer)).strip()
    if len(text) > MAX_CHARACTERS or "$" in text or not TAG.match(text):
        return None
    layout = _with_json(text) or _with_tags(text)
    return layout if layout and _reads_back(layout, text) else None


def _with_json(text: str) -> Layout | None:
    found = _JSON.fullmatch(text)
    return _layout(found["start"], found["head"], None, found["middle"], found["end"]) if found else None


def _with_tags(text: str) -> Layout | None:
    found = _TAGGED.fullmatch(text)
    if not found:
        return None
    before_key = _shared_end(found["head"], found["next"]).lstrip("\"'>").lstrip()
    after_value = found["next"].removesuffix(before_key)
    if not before_key or not found["assign"].strip() or not TAG.fullmatch(after_value.strip()):
        return None
    return _layout(
        found["start"],
        found["head"].removesuffix(before_key),
        Tagged(f"{before_key}$key{found['assign']}$value{after_value}"),
        found["middle"].removeprefix(after_value),
        found["end"].removeprefix(after_value),
    )


def _layout(start: str, head: str, arguments: Notation | None, middle: str, end: str) -> Layout | None:
    """`start` precedes the first name, `head` follows each, and `middle` and `end` follow the arguments."""
    before_name = _shared_end(start, middle).lstrip()
    middle = middle.removesuffix(before_name)
    tail = _shared_start(middle, end)
    call = f"{before_name}$name{head}$arguments{tail}"
    if "probe" in start + call + middle + end:  # the ids, which differ from call to call
        return None
    return Layout(
        f"learned: {call}",
        start=start.removesuffix(before_name),
        call=call,
        arguments=arguments,
        between=middle.removeprefix(tail),
        end=end.removeprefix(tail),
    )


def _reads_back(layout: Layout, text: str) -> bool:
    scanner = Scanner()
    scanner.add(text)
    scanner.ended = True
    properties = {"probe_key": {"type": "string"}, "probe_number": {"type": "integer"}}
    output = Output([Tool(NAME, parameters={"properties": properties})])
    next(layout.read(scanner, output), None)
    found = [event.text for event in output.drain() if isinstance(event, CallArguments)]
    return found == [json.dumps(arguments) for arguments in ARGUMENTS] and not scanner.unread()


def _shared(one: Sequence[str], other: Sequence[str]) -> Sequence[str]:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((place for place, (mine, theirs) in pairs if mine != theirs), len(other))]


def _shared_start(one: str, other: str) -> str:
    return "".join(_shared(_PIECE.findall(one), _PIECE.findall(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(_PIECE.findall(one)[::-1], _PIECE.findall(other)[::-1])))
