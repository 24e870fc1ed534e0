"""Turns a request's prompts into tokens, each with the grammar of its reply. All of this blocks."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.protocol.request import Chat, Prompt, Request
from cluster.text.grammar import grammar_for
from cluster.text.language import Language
from cluster.text.prompt import Turn, render

MAX_TOKENIZED = 1 << 20  # tokens, each of which takes hundreds of bytes to encode


@dataclass(frozen=True)
class Prepared:
    tokens: tuple[int, ...]
    text: str  # if it is to be echoed
    turn: Turn | None  # of a chat
    grammar: str
    continued: bool  # the answer's text goes on from the prompt's


def prepare(request: Request, language: Language, context: int, answered: bool) -> list[Prepared]:
    """Renders and tokenizes each prompt. One that is only scored, and not `answered`, may fill the context."""
    check_tokens(request.biases, language, "logit_bias")
    longest = context - 1 if answered else context
    prepared = []
    plain_grammar = functools.cache(lambda: grammar_for(None, request.schema, language.tokenizer))
    for prompt in request.prompts:
        param = _param(prompt)
        text, turn = _text(prompt, language)
        count = language.tokenizer.count_beyond(text, context)
        if count:
            raise _too_long(count, context, param, "at least ")
        tokens = prompt if isinstance(prompt, tuple) else _encode(text, prompt, language)
        if not tokens:
            raise InvalidRequest(f"`{param}` is empty", param)
        if len(tokens) > longest:
            raise _too_long(len(tokens), context, param)
        check_tokens(tokens, language, param)
        if request.echo and isinstance(prompt, tuple):
            text = language.tokenizer.decode(tokens, special=True)
        grammar = grammar_for(turn, request.schema, language.tokenizer) if turn else plain_grammar()
        continued = language.continues_prompt and (not isinstance(prompt, Chat) or prompt.continues)
        prepared.append(
            Prepared(
                tokens=tokens,
                text=text if request.echo else "",
                turn=turn,
                grammar=grammar,
                continued=continued,
            )
        )
    return prepared


def tokenize(prompt: Chat | str, language: Language) -> tuple[int, ...]:
    text, _ = _text(prompt, language)
    count = language.tokenizer.count_beyond(text, MAX_TOKENIZED)
    if count:
        param = "messages" if isinstance(prompt, Chat) else "text"
        raise InvalidRequest(
            f"`{param}` has at least {count} tokens, too many to tokenize at once; send it in parts", param
        )
    return _encode(text, prompt, language)


def check_tokens(tokens: Collection[int], language: Language, param: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < language.vocab_size:
            raise InvalidRequest(
                f"`{param}` has token {token}, but the vocabulary has {language.vocab_size}", param
            )


def _param(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _text(prompt: Prompt, language: Language) -> tuple[str, Turn | None]:
    if isinstance(prompt, tuple):
        return "", None
    text, turn = (
        render(prompt, language.template, language.style) if isinstance(prompt, Chat) else (prompt, None)
    )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"`{_param(prompt)}` has half of a surrogate pair", _param(prompt)) from None
    return text, turn


def _encode(text: str, prompt: Chat | str, language: Language) -> tuple[int, ...]:
    """Tokenizes a prompt. A chat gets no special tokens added, since its template writes them."""
    return tuple(language.tokenizer.encode(text, add_special_tokens=not isinstance(prompt, Chat)))


def _too_long(count: int, context: int, param: str, bound: str = "") -> ContextExceeded:
    return ContextExceeded(
        f"This model's maximum context length is {context} tokens, but the prompt has {bound}{count} tokens, "
        "which leaves no room for an answer. Shorten it, or serve the model with a larger --context.",
        param,
        count,
        context,
    )
