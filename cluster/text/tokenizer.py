"""Text to tokens and back."""

import functools
import re
from collections.abc import Collection, Sequence

import llguidance
import tokenizers

from cluster.text.template import special_tokens
from engines.errors import ModelError
from engines.formats.checkpoint import Files, read_file, read_json

PIECE_CHARACTERS = 1 << 18
BROKEN = "\ufffd"  # what bytes decode to while they make no character
MAX_HELD_TOKENS = 16
LOOK_BACK = 4  # tokens: a character has at most four bytes

# A byte-level vocabulary spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, files: Files, vocab_size: int = 0) -> None:
        """`vocab_size` is the model's, which may be padded."""
        if "tokenizer.json" not in files.sizes:
            raise ModelError("there is no tokenizer.json; saving the tokenizer with transformers writes one")
        data = read_file(files, "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(bytes(data))
        except Exception as error:  # the library has no exception class of its own
            raise ModelError(f"tokenizer.json can't be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: number for number, token in added.items()}
        self._decoder = repr(self._tokenizer.decoder)
        self.special_tokens = frozenset(number for number, token in added.items() if token.special)
        self.stop_tokens = self._stop_tokens(files)
        self._vocab_size = max(vocab_size, self._tokenizer.get_vocab_size())

    @functools.cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        """Made on first use, which takes up to a second. Raises ValueError if llguidance can't read it."""
        return llguidance.LLTokenizer(
            self._tokenizer.to_str(), self._vocab_size, list(self.stop_tokens) or None
        )

    def _stop_tokens(self, files: Files) -> tuple[int, ...]:
        """Models name their end-of-turn token in any one of three places."""
        named = special_tokens(files).get("eos_token")
        found = [self._tokenizer.token_to_id(named) if named else None]
        for name in ("generation_config.json", "config.json"):
            value = read_json(files, name).get("eos_token_id")
            found += value if isinstance(value, list) else [value]
        stops = {token for token in found if isinstance(token, int) and token >= 0}
        added = self.added_tokens
        if {"<|channel|>", "<|call|>", "<|return|>", "<|end|>"} <= added.keys():
            # In gpt-oss a call ends the turn too, and <|end|> doesn't. Its files often have one of them wrong.
            stops = (stops | {added["<|call|>"], added["<|return|>"]}) - {added["<|end|>"]}
        return tuple(sorted(stops))

    def differs_from(self, other: "Tokenizer") -> str:
        """How the vocabularies differ; empty if they don't. Added tokens are renamed between releases, and may."""
        added = {*self._tokenizer.get_added_tokens_decoder(), *other._tokenizer.get_added_tokens_decoder()}
        for token in range(max(self._tokenizer.get_vocab_size(), other._tokenizer.get_vocab_size())):
            mine = self._tokenizer.id_to_token(token)
            theirs = other._tokenizer.id_to_token(token)
            if mine != theirs and token not in added:
                return f"token {token} is {mine!r}, not {theirs!r}"
        return ""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def count_beyond(self, text: str, limit: int) -> int | None:
        """For a huge text, a lower bound on its tokens if that is over `limit`.

        Encoding takes hundreds of bytes a token, so such a text is counted in pieces, and never whole.
        """
        count = 0
        for start in range(0, len(text) - 4 * PIECE_CHARACTERS, PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            count += len(self.encode(piece, False)) - 8  # a cut may add a few
            if count > limit:
                return count
        return None

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def bytes_of(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        name: str = self._tokenizer.id_to_token(token) or ""  # a padded row has none
        if self.added_tokens.get(name) == token:
            return name.encode()
        if "ByteLevel" in self._decoder and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        if "ByteFallback" in self._decoder and re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        # A decoder may strip the first token's space.
        return self.decode([token, token])[len(self.decode([token])) :].encode()


class Detokenizer:
    """Gives each token's text once it is whole. (The library's DecodeStream can't flush its last bytes.)

    A token's text depends on what precedes it, so each is decoded behind the last text given out.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), shown: Collection[str] = ()) -> None:
        """Special tokens have no text, except those in `shown`."""
        self._decode = functools.partial(tokenizer.decode, special=True)
        self._special = tokenizer.special_tokens - {tokenizer.added_tokens.get(text) for text in shown}
        self._window = [token for token in prompt[-LOOK_BACK:] if token not in self._special]
        while self._decode(self._window).startswith(BROKEN):  # it would spoil the bytes that follow
            del self._window[0]
        self._shown = len(self._decode(self._window).rstrip(BROKEN))  # characters of the window
        self._held = 0  # tokens at its end whose text is not out yet

    def add(self, token: int) -> str:
        if token in self._special:
            return ""
        self._window.append(token)
        self._held += 1
        text = self._decode(self._window)
        unfinished = text.endswith(BROKEN)
        if unfinished and self._held < MAX_HELD_TOKENS:
            return ""
        new = text[self._shown : len(text) - unfinished]
        self._window = self._window[-(LOOK_BACK if unfinished else self._held) :]
        self._shown = len(self._decode(self._window)) - unfinished
        self._held = 0
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._shown :]
