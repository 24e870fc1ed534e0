"""What an entry node needs of a model."""

import logging
from dataclasses import dataclass
from typing import Self

from cluster.text.style import Style, style_of
from cluster.text.template import ChatTemplate
from cluster.text.tokenizer import Tokenizer
from engines.select import Opened

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    template: ChatTemplate
    style: Style
    vocab_size: int
    continues_prompt: bool

    @classmethod
    def open(cls, name: str, opened: Opened, template: str) -> Self:
        """`template`, unless it is empty, replaces the model's own."""
        engine = opened.engine
        text = opened.text
        chat_template = ChatTemplate(text, template)
        style = style_of(chat_template)
        if style.unknown_tools:
            log.warning(
                "%s writes tool calls in a format that Ringlet doesn't know. Requests with tools will get a "
                "generic prompt, which the model may follow less well.",
                name,
            )
        return cls(
            Tokenizer(text, engine.vocab_size),
            chat_template,
            style,
            engine.vocab_size,
            not engine.capabilities.whole_prompt,
        )
