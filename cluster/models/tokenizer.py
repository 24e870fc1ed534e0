"""Text to tokens and back."""

from collections.abc import Sequence

import tokenizers

from cluster.models.template import special_tokens
from engines.checkpoint import Files, read_json
from engines.errors import ModelError

PIECE_CHARACTERS = 1 << 18
MAX_HELD_TOKENS = 16  # a character has at most four bytes, so a longer run will never complete one
LOOK_BACK = 4


class Tokenizer:
    def __init__(self, files: Files) -> None:
        if "tokenizer.json" not in files.sizes:
            raise ModelError("there is no tokenizer.json; saving the tokenizer with transformers writes one")
        data = files.read("tokenizer.json", 0, files.sizes["tokenizer.json"])
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(bytes(data))
        except Exception as error:  # the library has no exception class of its own
            raise ModelError(f"tokenizer.json can't be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.stop_tokens = self._stop_tokens(files)

    def _stop_tokens(self, files: Files) -> tuple[int, ...]:
        """Models name their end-of-turn token in any one of three places."""
        named = special_tokens(files).get("eos_token")
        found = [self._tokenizer.token_to_id(named) if named else None]
        for name in ("generation_config.json", "config.json"):
            value = read_json(files, name).get("eos_token_id")
            found += value if isinstance(value, list) else [value]
        return tuple(sorted({token for token in found if isinstance(token, int) and token >= 0}))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def count_beyond(self, text: str, limit: int) -> int | None:
        """For a huge text, a lower bound on its tokens if that is over `limit`.

        Encoding takes hundreds of bytes a token, so such a text is counted in pieces, and never whole.
        """
        count = 0
        for start in range(0, len(text) - 4 * PIECE_CHARACTERS, PIECE_CHARACTERS):
            count += (
                len(self.encode(text[start : start + PIECE_CHARACTERS], False)) - 8
            )  # a cut may add a few
            if count > limit:
                return count
        return None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


class Detokenizer:
    """Gives each token's text once it is whole. (The library's DecodeStream can't flush its last bytes.)

    A token's text depends on what precedes it, so each is decoded behind the last text given out.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._before = list(before[-LOOK_BACK:])
        self._shown = self._decode(self._before).rstrip("\ufffd")
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._decode(self._before + self._held)
        if not text.endswith("\ufffd"):
            new = text[len(self._shown) :]
            self._before = self._held if new else (self._before + self._held)[:MAX_HELD_TOKENS]
        elif len(self._held) >= MAX_HELD_TOKENS:
            # Mostly bytes that make no character. Only the last few may yet complete one.
            new = text[len(self._shown) : -1]
            self._before, self._held = self._held[-LOOK_BACK:], []
            self._shown = self._decode(self._before)[:-1]
            return new
        else:
            return ""
        self._shown, self._held = self._decode(self._before), []
        return new

    def flush(self) -> str:
        return self._decode(self._before + self._held)[len(self._shown) :] if self._held else ""
