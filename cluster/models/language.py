"""What an entry node needs of a model."""

from dataclasses import dataclass
from typing import Self

from cluster.models.template import ChatTemplate
from cluster.models.tokenizer import Tokenizer
from engines.select import Opened


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    template: ChatTemplate
    vocab_size: int
    continues_prompt: bool

    @classmethod
    def open(cls, name: str, opened: Opened, template: str) -> Self:
        """`template`, unless it is empty, replaces the model's own."""
        engine, text = opened.engine, opened.text
        return cls(
            Tokenizer(text, engine.vocab_size),
            ChatTemplate(text, template),
            engine.vocab_size,
            not engine.traits.whole_prompt,
        )
