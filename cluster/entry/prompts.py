"""Turns a request's prompts into tokens, each with the grammar of its reply. All of this blocks."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from cluster.entry.images import Rendered, render_chat
from cluster.entry.stops import Stops
from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.protocol.images import JobImage
from cluster.protocol.infill import Infill
from cluster.protocol.request import Chat, Prompt, Request
from cluster.text.grammar import grammar_for
from cluster.text.infill import infill_tokens
from cluster.text.language import Language
from cluster.text.prompt import Turn

MAX_TOKENIZED = 1 << 20  # tokens, each of which takes hundreds of bytes to encode
MAX_COUNTED = 1 << 17  # tokens. A prompt that is too long is still counted exactly up to here, for its error.


@dataclass(frozen=True)
class Prepared:
    tokens: tuple[int, ...]
    text: str  # if it is to be echoed
    turn: Turn | None  # of a chat
    grammar: str
    continued: bool  # the answer's text goes on from the prompt's
    stop_tokens: tuple[int, ...]
    stops: Stops
    cut: bool = False  # to fit the context
    images: tuple[JobImage, ...] = ()


def prepare(request: Request, language: Language, context: int, answered: bool) -> list[Prepared]:
    """Renders and tokenizes each prompt. One that is only scored, and not `answered`, may fill the context."""
    check_tokens(request.biases, language, "logit_bias")
    check_tokens(request.stop_tokens, language, "stop_token_ids")
    longest = context - 1 if answered else context
    prepared = []
    plain_grammar = functools.cache(lambda: grammar_for(None, request, language.tokenizer))
    plain_stops = functools.cache(lambda: _stops(request, None, language))
    for prompt in request.prompts:
        param = _param(prompt)
        rendered = _render(prompt, language)
        text = rendered.text
        turn = rendered.turn
        count = language.tokenizer.count_beyond(text, max(context, MAX_COUNTED))
        if count:
            raise _too_long(count, context, param, "at least ")
        cut = False
        if isinstance(prompt, Infill):
            tokens, cut = _encode_infill(prompt, request, language, context)
        else:
            tokens = _encode(text, prompt, language, request.add_special_tokens)
        tokens, images = rendered.locate(tokens, language)
        if not tokens:
            raise InvalidRequest(f"`{param}` is empty", param)
        if len(tokens) > longest:
            raise _too_long(len(tokens), context, param)
        check_tokens(tokens, language, param)
        if request.echo and isinstance(prompt, tuple):
            text = language.tokenizer.decode(tokens, special=True)
        grammar = grammar_for(turn, request, language.tokenizer) if turn else plain_grammar()
        continued = language.continues_prompt and (not isinstance(prompt, Chat) or prompt.continues)
        prepared.append(
            Prepared(
                tokens=tokens,
                text=text if request.echo else "",
                turn=turn,
                grammar=grammar,
                continued=continued,
                stop_tokens=_stop_tokens(prompt, tokens, language, is_turn=bool(turn or grammar)),
                cut=cut,
                stops=_stops(request, turn, language) if turn else plain_stops(),
                images=images,
            )
        )
    return prepared


def tokenize(prompt: Chat | str, language: Language) -> tuple[int, ...]:
    text = _render(prompt, language).text
    count = language.tokenizer.count_beyond(text, MAX_TOKENIZED)
    tokens = () if count else _encode(text, prompt, language)
    if count or len(tokens) > MAX_TOKENIZED:
        param = "messages" if isinstance(prompt, Chat) else "text"
        raise InvalidRequest(
            f"`{param}` has at least {count or len(tokens)} tokens, too many to tokenize at once; "
            "send it in parts",
            param,
        )
    return tokens


def check_tokens(tokens: Collection[int], language: Language, param: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < language.vocab_size:
            raise InvalidRequest(
                f"`{param}` has token {token}, but the vocabulary has {language.vocab_size}", param
            )


def _param(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _render(prompt: Prompt, language: Language) -> Rendered:
    if isinstance(prompt, tuple):
        return Rendered("")
    if isinstance(prompt, Infill):
        return Rendered(prompt.prefix + prompt.suffix)
    rendered = render_chat(prompt, language) if isinstance(prompt, Chat) else Rendered(prompt)
    try:
        rendered.text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"`{_param(prompt)}` has half of a surrogate pair", _param(prompt)) from None
    return rendered


def _encode(
    text: str,
    prompt: Chat | str | tuple[int, ...],
    language: Language,
    add_special_tokens: bool | None = None,
) -> tuple[int, ...]:
    """Tokenizes a prompt. By default a chat gets no special tokens added, since its template writes them."""
    if isinstance(prompt, tuple):
        return prompt
    if add_special_tokens is None:
        add_special_tokens = not isinstance(prompt, Chat)
    tokens = language.tokenizer.encode(text, add_special_tokens)
    opening = language.tokenizer.opening_tokens
    if add_special_tokens and tokens[: 2 * len(opening)] == 2 * opening:  # the text spells its own BOS
        del tokens[: len(opening)]
    return tuple(tokens)


def _encode_infill(
    infill: Infill, request: Request, language: Language, context: int
) -> tuple[tuple[int, ...], bool]:
    """A prompt that may be cut leaves room for the answer, up to a quarter of the context."""
    room = context - min(request.options.max_tokens or context, max(1, context // 4))
    tokens, cut = infill_tokens(
        infill, language.tokenizer, room, with_bos=request.add_special_tokens is not False
    )
    return tuple(tokens), cut


def _stop_tokens(
    prompt: Prompt, tokens: tuple[int, ...], language: Language, is_turn: bool
) -> tuple[int, ...]:
    """Chooses the tokens that end the answer. A prompt that holds an end of turn is a chat that its caller rendered."""
    tokenizer = language.tokenizer
    if isinstance(prompt, Infill) and tokenizer.fim:
        return tuple(sorted(tokenizer.fim.markers.union(tokenizer.turn_stop_tokens)))
    return tokenizer.turn_stop_tokens if is_turn or tokenizer.end_of_turn in tokens else tokenizer.stop_tokens


def _stops(request: Request, turn: Turn | None, language: Language) -> Stops:
    tokenizer = language.tokenizer
    strings = request.stop
    if turn and tokenizer.spelled_end_of_turn and not request.ignore_eos and not request.constrained:
        strings += (tokenizer.spelled_end_of_turn,)
    markers = turn.markers if turn else ()  # the reader sees these as text
    hidden = {
        text: token
        for text, token in (tokenizer.added_tokens.items() if strings else ())
        if token in tokenizer.special_tokens and text not in markers
    }
    return Stops.of(strings, hidden)


def _too_long(count: int, context: int, param: str, bound: str = "") -> ContextExceeded:
    return ContextExceeded(
        f"This model's maximum context length is {context} tokens, but the prompt has {bound}{count} tokens, "
        "which leaves no room for an answer. Shorten it, or serve the model with a larger --context.",
        param,
        count,
        context,
    )
