"""Renders a chat that has images.

Each image goes through the history's rewriting as a numbered mark in its message's text. The marks are random, so
no text of the user's can pass for an image.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Chat, Message
from cluster.text.prompt import Turn, render
from cluster.text.style import Style
from cluster.text.template import ChatTemplate
from engines.vision.layouts import ImageLayout

NOTE = "[An image was left out here, because this model can't see images.]"


def with_notes(chat: Chat) -> Chat:
    """Returns the chat with a note in place of each image."""

    def noted(message: Message) -> Message:
        if not message.images:
            return message
        lines = (text for text in _interleaved(message, [NOTE] * len(message.images)) if text)
        return replace(message, content="\n".join(lines), images=())

    return replace(chat, messages=tuple(map(noted, chat.messages)))


def render_with_images(
    chat: Chat, template: ChatTemplate, style: Style, layout: ImageLayout
) -> tuple[list[str | int], Turn]:
    """Returns the prompt as texts and, between them, indices into `chat.images`."""
    marks = _Marks()
    messages = []
    first = 0
    for message in chat.messages:
        texts = _interleaved(message, [marks.of(first + index) for index in range(len(message.images))])
        messages.append(replace(message, content="".join(texts), images=()))
        first += len(message.images)
    marked = replace(chat, messages=tuple(messages))
    text, turn = render(marked, _MarkingTemplate(template, layout, marks), style)
    pieces = marks.split(text)
    missing = set(range(first)).difference(pieces)
    if missing:
        raise InvalidRequest(f"the model's chat template leaves out image {min(missing) + 1}", "messages")
    return pieces, turn


def _interleaved(message: Message, stand_ins: Sequence[str]) -> list[str]:
    """Returns the pieces of the message's text, with a stand-in for each image between them."""
    texts = []
    start = 0
    for image, stand_in in zip(message.images, stand_ins, strict=True):
        texts += [message.content[start : image.offset], stand_in]
        start = image.offset
    return [*texts, message.content[start:]]


class _Marks:
    def __init__(self) -> None:
        self._fence = secrets.token_hex(12)
        self._pattern = re.compile(rf"{self._fence}_(\d+)_")

    def of(self, index: int) -> str:
        return f"{self._fence}_{index}_"

    def split(self, text: str) -> list[str | int]:
        pieces = self._pattern.split(text)
        return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces) if piece]

    def surround(self, text: str, before: str, after: str) -> str:
        return self._pattern.sub(lambda mark: before + mark[0] + after, text)


class _MarkingTemplate:
    """A chat template whose result has a mark wherever the model expects an image's placeholder."""

    def __init__(self, template: ChatTemplate, layout: ImageLayout, marks: _Marks) -> None:
        self._template = template
        self._layout = layout
        self._marks = marks

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """A template that takes no images as parts gets them as text, as they are in roles but the user's."""
        try:
            text = self._render_parts(messages, variables)
        except InvalidRequest:
            text = None
        return text or self._marks.surround(self._template.render(messages, variables), *self._layout.around)

    def _render_parts(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str | None:
        """Lets the template write the user's images itself. Returns None unless it writes each of them once."""
        placeholder = self._layout.placeholder
        spelled = secrets.token_hex(12)  # stands for the placeholder wherever the request's text spells it
        indices: list[int] = []
        in_parts = [self._in_parts(message, indices) for message in _replaced(messages, placeholder, spelled)]
        text = self._template.render(in_parts, _replaced(variables, placeholder, spelled))
        first, *rest = self._marks.surround(text, *self._layout.around).split(placeholder)
        if len(rest) != len(indices):
            return None
        marked = (self._marks.of(index) + after for index, after in zip(indices, rest, strict=True))
        return (first + "".join(marked)).replace(spelled, placeholder)

    def _in_parts(self, message: Mapping[str, Any], indices: list[int]) -> Mapping[str, Any]:
        """Turns the marks in a message of the user's into parts, and adds their numbers to `indices`."""
        content = message["content"]
        pieces = self._marks.split(content if isinstance(content, str) else content[-1]["text"])
        own = [piece for piece in pieces if isinstance(piece, int)]
        if message["role"] != "user" or not own:
            return message
        indices += own
        parts = [{"type": "image"} if isinstance(p, int) else {"type": "text", "text": p} for p in pieces]
        return {**message, "content": parts}


def _replaced(value: Any, old: str, new: str) -> Any:
    """Replaces in every string of a JSON value."""
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, Mapping):
        return {_replaced(key, old, new): _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value
