"""Text to tokens and back."""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import llguidance
import tokenizers

from cluster.text.fim import find_fim_tokens
from cluster.text.plain_text import PlainEncoder
from cluster.text.template import special_tokens
from engines.errors import ModelError
from engines.formats.files import Files, read_file, read_json

PIECE_CHARACTERS = 1 << 14
CUT_TOKENS = 8  # cutting a text in two may add this many
BROKEN = "\ufffd"  # what bytes decode to while they make no character
MAX_HELD_TOKENS = 16
LOOK_BACK = 4  # tokens: a character has at most four bytes

# A byte-level vocabulary spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, files: Files, vocab_size: int = 0, between_turns: str = "") -> None:
        """`vocab_size` is the model's, which may be padded.

        `between_turns` is what the chat template writes between the assistant's text and the user's.
        """
        if "tokenizer.json" not in files.sizes:
            raise ModelError("there is no tokenizer.json; saving the tokenizer with transformers writes one")
        data = read_file(files, "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(bytes(data))
        except MemoryError:
            raise
        except Exception as error:  # the library has no exception class of its own
            raise ModelError(f"tokenizer.json can't be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: number for number, token in added.items()}
        self._decoder = repr(self._tokenizer.decoder)
        self.special_tokens = frozenset(number for number, token in added.items() if token.special)
        self.stop_tokens = self._stop_tokens(files)
        # If the files name none of the tokens that the template writes after a turn, its first marker ends one.
        marker = self._unnamed_end_of_turn(between_turns)
        self.end_of_turn = self._tokenizer.token_to_id(marker)
        self.spelled_end_of_turn = marker if self.end_of_turn is None else ""
        self.turn_stop_tokens = self.stop_tokens + (() if self.end_of_turn is None else (self.end_of_turn,))
        self.fim = find_fim_tokens(self._tokenizer.token_to_id, read_json(files, "tokenizer_config.json"))
        self._vocab_size = max(vocab_size, self._tokenizer.get_vocab_size())
        # Such a decoder only joins the tokens' bytes, so after a whole character a token's text is its own.
        self.is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self._texts: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the caches, which another thread may be filling. llguidance's doesn't pickle at all."""
        state: dict[str, Any] = vars(self) | {"_texts": {}, "_bytes": {}}
        state.pop("for_grammars", None)
        state.pop("plain", None)
        return state

    @functools.cached_property
    def opening_tokens(self) -> list[int]:
        """The special tokens that are added before a text, such as BOS."""
        encoding = self._tokenizer.encode("a")
        added = encoding.special_tokens_mask
        return list(encoding.ids[: added.index(0)]) if 0 in added else []

    @functools.cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        """The vocabulary for llguidance. Its first use takes up to a second, and may raise ValueError."""
        return llguidance.LLTokenizer(
            self._tokenizer.to_str(), self._vocab_size, list(self.turn_stop_tokens) or None
        )

    @functools.cached_property
    def plain(self) -> PlainEncoder:
        """The encoder for text in which no special token is recognised."""
        return PlainEncoder(
            self._tokenizer, {*self.turn_stop_tokens, *(self.fim.markers if self.fim else ())}
        )

    def _stop_tokens(self, files: Files) -> tuple[int, ...]:
        """Finds the end-of-text tokens, which a model may name in any of four places."""
        named = special_tokens(files).get("eos_token")
        found = [self._tokenizer.token_to_id(named) if named else None]
        config = read_json(files, "config.json")
        for settings in (read_json(files, "generation_config.json"), config, config.get("text_config")):
            value = settings.get("eos_token_id") if isinstance(settings, dict) else None
            found += value if isinstance(value, list) else [value]
        stops = {token for token in found if isinstance(token, int) and token >= 0}
        added = self.added_tokens
        if {"<|channel|>", "<|call|>", "<|return|>", "<|end|>"} <= added.keys():
            # In gpt-oss a call ends the turn too, and <|end|> doesn't. Its files often have one of them wrong.
            stops = (stops | {added["<|call|>"], added["<|return|>"]}) - {added["<|end|>"]}
        return tuple(sorted(stops))

    def _unnamed_end_of_turn(self, between_turns: str) -> str:
        """Returns the marker that the text starts with, or "" if it has none or holds a stop token."""
        text = between_turns.lstrip()
        if not {*self.encode(text, add_special_tokens=False)}.isdisjoint(self.stop_tokens):
            return ""
        if "<|channel|>" in self.added_tokens and text.startswith("<|end|>"):  # gpt-oss goes on after it
            return ""
        tokens = [token for token in self.added_tokens if text.startswith(token)]
        tag = re.match(r"<[^\s<>]+>", text)
        return max(tokens, key=len, default=tag[0] if tag else "")

    def differs_from(self, other: "Tokenizer") -> str:
        """Says how the vocabularies differ, or returns "". Added tokens don't count, since releases rename them."""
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

    def encode_pair(self, first: str, second: str) -> tokenizers.Encoding:
        """Encodes two texts as one input, with the special tokens that go around and between them."""
        return self._tokenizer.encode(first, second)

    def count_beyond(self, text: str, limit: int) -> int | None:
        """Returns a lower bound on a long text's tokens if that is over `limit`, and otherwise None.

        Encoding takes hundreds of bytes a token, so such a text is counted in pieces, and never whole.
        """
        most_tokens = 1 if text.isascii() else 4  # a character makes at most a token for each of its bytes
        if len(text) <= PIECE_CHARACTERS or len(text) * most_tokens <= limit:
            return None
        for end, count in self.running_counts(text, PIECE_CHARACTERS):
            if count > limit:
                return count
            if count + (len(text) - end) * most_tokens <= limit:
                break
        return None

    def running_counts(self, text: str, step: int) -> Iterator[tuple[int, int]]:
        """Yields lengths of the text's start, `step` characters apart, each with a lower bound on its tokens."""
        count = 0
        for start in range(0, len(text), step):
            piece = text[start : start + step]
            count += max(0, len(self.encode(piece, add_special_tokens=False)) - CUT_TOKENS)
            yield start + len(piece), count

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def name_of(self, token: int) -> str:
        """Returns the token as the vocabulary spells it. A padded row has no name."""
        return self._tokenizer.id_to_token(token) or ""

    def text_of(self, token: int) -> str:
        """Decodes one token alone, even a special one."""
        text = self._texts.get(token)
        if text is None:
            text = self.decode([token], special=True)
            self._texts[token] = text
        return text

    def bytes_of(self, token: int) -> bytes:
        """Returns what the token adds in the middle of a text, which may be part of a character."""
        data = self._bytes.get(token)
        if data is None:
            data = self._find_bytes(token)
            self._bytes[token] = data
        return data

    def _find_bytes(self, token: int) -> bytes:
        name = self.name_of(token)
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
        self._tokenizer = tokenizer
        self._special = tokenizer.special_tokens - {tokenizer.added_tokens.get(text) for text in shown}
        self._window = [token for token in prompt[-LOOK_BACK:] if token not in self._special]
        while self._decode().startswith(BROKEN):  # it would spoil the bytes that follow
            del self._window[0]
        text = self._decode()
        self._shown = len(text.rstrip(BROKEN))  # characters of the window
        self._held = 0  # tokens at its end whose text is not out yet
        self._stands_alone = self._ends_cleanly(text)  # the window can't change the next token's text

    def add(self, token: int) -> str:
        if token in self._special:
            return ""
        if self._stands_alone:
            text = self._tokenizer.text_of(token)
            if not text.endswith(BROKEN):
                self._window = [token]
                self._shown = len(text)
                return text
            self._stands_alone = False
        return self._add_behind_window(token)

    def flush(self) -> str:
        return self._decode()[self._shown :]

    def _add_behind_window(self, token: int) -> str:
        self._window.append(token)
        self._held += 1
        text = self._decode()
        if not text.endswith(BROKEN):
            new = text[self._shown :]
            self._window = self._window[-self._held :]
            kept = self._decode()
            self._shown = len(kept)
            self._stands_alone = self._ends_cleanly(kept)
        elif self._held < MAX_HELD_TOKENS:
            return ""
        else:  # all but the last character is broken for good
            new = text[self._shown : -1]
            self._window = self._window[-LOOK_BACK:]
            self._shown = len(self._decode()) - 1
        self._held = 0
        return new

    def _decode(self) -> str:
        if len(self._window) == 1:
            return self._tokenizer.text_of(self._window[0])
        return self._tokenizer.decode(self._window, special=True)

    def _ends_cleanly(self, text: str) -> bool:
        return self._tokenizer.is_byte_level and not text.endswith(BROKEN)
