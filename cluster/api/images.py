"""Images in requests. They come as data: a node fetches no URL."""

import binascii
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal, Protocol
from urllib.parse import unquote

from pydantic import Field

from cluster.api.fields import Fields, Many, TextPart, one_text, or_string
from cluster.protocol.request import Image

_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")

NOT_DATA = "is not given as data. A node fetches no URL and stores no file, so send its bytes in base64"


def image_from(text: str) -> Image:
    """Reads base64, or a `data:` URL with it. A fault is kept for later, since a model may never look."""
    if text[:5].lower() == "data:":
        text = unquote(text.partition(",")[2])
    elif ":" in text[:16]:
        return Image(fault=NOT_DATA)
    digits = text.translate(_FROM_URL_SAFE)
    try:
        data = binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        return Image(fault="is not valid base64")
    return Image(data, hashlib.sha256(data).hexdigest())


class ImageFields(Fields):
    """A part of a message's content that is an image."""

    def image(self) -> Image:
        raise NotImplementedError


class _Readable(Protocol):
    @property
    def text(self) -> str: ...


class ImageUrl(Fields):
    url: str = Field(description="A `data:` URL with base64.")


class ImagePart(ImageFields):
    type: Literal["image_url", "input_image"]
    image_url: Annotated[ImageUrl, or_string(ImageUrl, lambda url: {"url": url})] | None = None

    def image(self) -> Image:
        return image_from(self.image_url.url) if self.image_url else Image(fault=NOT_DATA)


MixedPart = Annotated[TextPart | ImagePart, Field(discriminator="type")]
MixedContent = Annotated[Many[MixedPart], or_string(list[MixedPart], one_text)]


def text_of(parts: Iterable[_Readable | ImageFields]) -> str:
    return "".join(piece for piece in _pieces(parts) if isinstance(piece, str))


def images_of(parts: Iterable[_Readable | ImageFields], offset: int = 0) -> tuple[Image, ...]:
    """Returns the images, each with its place in `text_of(parts)` plus `offset`."""
    images = []
    for piece in _pieces(parts):
        if isinstance(piece, str):
            offset += len(piece)
        else:
            images.append(replace(piece.image(), offset=offset))
    return tuple(images)


def _pieces(parts: Iterable[_Readable | ImageFields]) -> Iterator[str | ImageFields]:
    """Yields the parts in order. A line break goes between two texts, unless an image is there."""
    separator = ""
    for part in parts:
        if isinstance(part, ImageFields):
            yield part
            separator = ""
        else:
            yield separator + part.text
            separator = "\n"
