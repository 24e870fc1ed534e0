"""Checks a chat's images, and finds the positions of their rows in its prompt. It runs in a sandbox."""

from dataclasses import dataclass

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.images import JobImage
from cluster.protocol.request import Chat, Image
from cluster.text.images import render_with_images, with_notes
from cluster.text.language import Language
from cluster.text.prompt import Turn, render
from engines.vision.layouts import Expansion, ImageLayout
from engines.vision.pixels import BadImage, open_upright

MAX_IMAGES = 100
MAX_IMAGE_BYTES = 10 << 20

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class _Shown:
    digest: str
    expansion: Expansion
    row_tokens: range  # which of the prompt's row tokens are its own. The user's text may spell others.


@dataclass(frozen=True)
class Rendered:
    """A prompt's text, with any images expanded into their tokens."""

    text: str
    turn: Turn | None = None  # of a chat
    images: tuple[_Shown, ...] = ()

    def locate(self, tokens: Tokens, language: Language) -> tuple[Tokens, tuple[JobImage, ...]]:
        """Takes the text's tokens. Returns them as a job has them, and the images' places among them."""
        layout = language.image_layout
        if not (layout and self.images):
            return tokens, ()
        row_id = language.tokenizer.added_tokens.get(layout.row_token)
        found = [position for position, token in enumerate(tokens) if token == row_id]
        if len(found) != self.text.count(layout.row_token):
            raise InvalidRequest(
                f"the model's tokenizer lacks its image token, {layout.row_token}", "messages"
            )
        images = tuple(
            JobImage(
                digest=each.digest,
                positions=tuple(found[each.row_tokens.start : each.row_tokens.stop]),
                tiles=each.expansion.tiles,
                columns=each.expansion.columns,
                bidirectional=layout.bidirectional,
            )
            for each in self.images
        )
        if layout.row_id is not None:
            rows = {position for image in images for position in image.positions}
            tokens = tuple(layout.row_id if at in rows else token for at, token in enumerate(tokens))
        return tokens, images


def render_chat(chat: Chat, language: Language) -> Rendered:
    images = chat.images
    layout = language.image_layout
    if not (images and layout):
        _refuse_newest(chat, language.why_blind)
        return Rendered(*render(with_notes(chat), language.template, language.style))
    if len(images) > MAX_IMAGES:
        raise InvalidRequest(
            f"the request has {len(images)} images, and the limit is {MAX_IMAGES}", "messages"
        )
    expansions = [_expand(image, index + 1, layout) for index, image in enumerate(images)]
    pieces, turn = render_with_images(chat, language.template, language.style, layout)
    texts = []
    shown = []
    row_tokens = 0
    for piece in pieces:
        text = piece if isinstance(piece, str) else expansions[piece].text
        own = range(row_tokens, row_tokens + text.count(layout.row_token))
        if isinstance(piece, int):
            shown.append(_Shown(images[piece].digest, expansions[piece], own))
        texts.append(text)
        row_tokens = own.stop
    return Rendered("".join(texts), turn, tuple(shown))


def _refuse_newest(chat: Chat, why_blind: str) -> None:
    """Refuses a question about an image. An older image must not end a chat, since clients send it for ever."""
    newest = next((message for message in reversed(chat.messages) if message.role == "user"), None)
    if newest and newest.images:
        reason = f": {why_blind}" if why_blind else ""
        raise InvalidRequest(
            f"the newest user message has an image, which is not supported by this model{reason}", "messages"
        )


def _expand(image: Image, number: int, layout: ImageLayout) -> Expansion:
    try:
        if image.fault:
            raise BadImage(image.fault)
        if len(image.data) > MAX_IMAGE_BYTES:
            raise BadImage(f"has {len(image.data):,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB")
        width, height = open_upright(image.data).size
        expansion = layout.expand(width, height)
        if layout.row_token not in expansion.text:
            raise BadImage(f"is {width} by {height}, which is too thin for this model")
    except BadImage as fault:
        raise InvalidRequest(f"image {number} of the request {fault}", "messages") from None
    return expansion
