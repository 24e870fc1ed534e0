"""Tokenizes text in which a token's name is only text, as source code may hold any."""

from collections.abc import Collection

import tokenizers

LEAD = "\ue000"  # a private character, which merges with nothing


class PlainEncoder:
    """It shares the vocabulary of a tokenizer, but none of its special tokens or `markers`.

    The library's own switch is not enough: Qwen's tokens for fill-in-the-middle are not marked as special.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, markers: Collection[int]) -> None:
        self._plain = tokenizers.Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder()
        kept = {
            number: token for number, token in added.items() if not token.special and number not in markers
        }
        self._plain.add_tokens(list(kept.values()))  # such as runs of spaces
        self._own_ids = {self._plain.token_to_id(token.content): number for number, token in kept.items()}
        self._adds_space = any(name.startswith(("▁", "Ġ")) for name in self._plain.encode("a").tokens)

    def encode(self, text: str) -> list[int]:
        tokens = self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [self._own_ids.get(token, token) for token in tokens]

    def encode_inner(self, text: str) -> list[int]:
        """Encodes a text from the middle of another, without the space that SentencePiece puts first."""
        if not self._adds_space:
            return self.encode(text)
        lead = self.encode(LEAD)
        return self.encode(LEAD + text)[len(lead) :]
