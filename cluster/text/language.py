"""A model's tokenizer, chat template and style: what an entry node needs of it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from cluster.protocol.request import Options
from cluster.text.sampling import model_defaults
from cluster.text.style import Style, style_of
from cluster.text.template import ChatTemplate
from cluster.text.tokenizer import Tokenizer
from engines.vision.layouts import ImageLayout

if TYPE_CHECKING:  # it imports torch, which a sandbox does without
    from engines.select import Opened

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    template: ChatTemplate
    style: Style
    vocab_size: int
    continues_prompt: bool
    sampling: Options  # the model's own defaults
    image_layout: ImageLayout | None = None  # if it can see
    why_blind: str = ""  # if it can't, and there is more to say than that it is a text model
    replacement_fault: str = ""  # why the template that was to replace the model's own is not used

    @classmethod
    def open(
        cls, name: str, opened: "Opened", template: str, probe: Callable[[ChatTemplate], Style] = style_of
    ) -> Self:
        """Reads the model's text files. `template`, unless it is empty or unusable, replaces the model's own.

        Only `probe` runs the template, which is a program that may never end.
        """
        engine = opened.engine
        text = opened.text
        vision = opened.vision
        chat_template = ChatTemplate(text, template)
        style = probe(chat_template)
        chats = not engine.capabilities.embeds  # a reranker's template takes a query and a document
        if chats and template and style.fault:
            log.warning("The template given for %s gives way to the model's own: %s.", name, style.fault)
            return replace(cls.open(name, opened, "", probe), replacement_fault=style.fault)
        if chats and chat_template.source:
            _warn(name, style)
        return cls(
            tokenizer=Tokenizer(text, engine.vocab_size, style.between_turns),
            template=chat_template,
            style=style,
            vocab_size=engine.vocab_size,
            continues_prompt=not engine.capabilities.whole_prompt,
            sampling=model_defaults(name, text),
            image_layout=None if isinstance(vision, str) else vision.layout,
            why_blind=vision if isinstance(vision, str) else "",
        )


def _warn(name: str, style: Style) -> None:
    if style.fault or not style.takes_answers:
        log.warning(
            "%s has a chat template that fails on a plain chat: %s. Replace it with --chat-template.",
            name,
            style.fault or "it refuses the assistant's messages",
        )
    if style.unknown_tools:
        log.warning(
            "%s writes tool calls in a format that Ringlet doesn't know. Requests with tools will get a "
            "generic prompt, which the model may follow less well.",
            name,
        )
    if style.unknown_thoughts:
        log.warning(
            "%s marks its reasoning in a way that Ringlet doesn't know. It may appear in answers.", name
        )
