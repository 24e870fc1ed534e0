"""Text to tokens and back, for callers that ask for just that. It runs in a sandbox."""

from collections.abc import Sequence

from cluster.entry.prompts import MAX_TOKENIZED, check_tokens
from cluster.protocol.errors import InvalidRequest
from cluster.text.language import Language


def encode(language: Language, text: str, param: str, add_special: bool, parse_special: bool) -> list[int]:
    tokenizer = language.tokenizer
    count = tokenizer.count_beyond(text, MAX_TOKENIZED)
    if count:
        raise _too_many(count, param)
    if parse_special:
        tokens = tokenizer.encode(text, add_special)
        opening = tokenizer.opening_tokens
        if (
            add_special and tokens[: 2 * len(opening)] == 2 * opening
        ):  # as in a prompt that spells its own BOS
            del tokens[: len(opening)]
    else:
        tokens = [*(tokenizer.opening_tokens if add_special else []), *tokenizer.plain.encode(text)]
    if len(tokens) > MAX_TOKENIZED:
        raise _too_many(len(tokens), param)
    return tokens


def pieces(language: Language, tokens: Sequence[int]) -> list[bytes]:
    return [language.tokenizer.bytes_of(token) for token in tokens]


def names(language: Language, tokens: Sequence[int]) -> list[str]:
    return [language.tokenizer.name_of(token) for token in tokens]


def decode(language: Language, tokens: Sequence[int]) -> str:
    """Decodes the tokens, the special ones too."""
    check_tokens(tokens, language, "tokens")
    return language.tokenizer.decode(tokens, special=True)


def _too_many(count: int, param: str) -> InvalidRequest:
    return InvalidRequest(
        f"`{param}` has at least {count} tokens, too many to tokenize at once; send it in parts", param
    )
