"""A reranker's inputs: a query with each document, tokenized as sentence-transformers' CrossEncoder would."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.text.language import Language
from cluster.text.sentences import start_of
from cluster.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # it imports torch, which a sandbox does without
    from engines.sentence.recipe import Recipe

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Pairs:
    query: str
    documents: Sequence[str]
    instruction: str | None = None  # in place of the model's default prompt
    truncate: bool = True  # without it, a pair that is too long raises ContextExceeded
    max_tokens: int | None = None  # of a pair
    max_document_tokens: int | None = None


class PairLayout:
    """Where a tokenizer puts two texts among its special tokens.

    A job holds only token ids, so a token of type 1 is marked by adding `type_offset` to its id.
    """

    def __init__(self, tokenizer: Tokenizer, type_offset: int) -> None:
        sample = tokenizer.encode_pair("a", "a")
        # Each slot has an offset, and either a text's number or a special token.
        self._slots: list[tuple[int, int | None, int]] = []
        for token, text, kind in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            if text is None or not self._slots or self._slots[-1][1] != text:
                self._slots.append((type_offset if kind else 0, text, token))
        self.special_tokens: int = sample.sequence_ids.count(None)

    def join(self, *texts: Tokens) -> Tokens:
        tokens: list[int] = []
        for offset, text, special in self._slots:
            tokens += [offset + token for token in ((special,) if text is None else texts[text])]
        return tuple(tokens)


def longest_first(query: int, document: int, room: int) -> tuple[int, int]:
    """Returns how many tokens each text may keep. The longer is cut first, and then both alike."""
    shorter = min(query, document, room // 2)
    return (room - shorter, shorter) if query > document else (shorter, room - shorter)


class PairReader:
    """A model whose chat template has the roles `query` and `document` reads a pair through it.

    Any other reads the two texts between its tokenizer's special tokens.
    """

    def __init__(self, language: Language, recipe: "Recipe", template_was_given: bool = False) -> None:
        self._tokenizer = language.tokenizer
        self._template = language.template
        self._may_use_template = template_was_given or bool(recipe.message_format)
        self._structured = recipe.message_format == "structured"
        # Its yes or no means nothing unless the template asks the question.
        self._needs_template = template_was_given or bool(recipe.score_tokens and recipe.message_format)
        self._vocab_size = language.vocab_size
        self._layout = PairLayout(language.tokenizer, language.vocab_size if recipe.token_types else 0)
        self._prefix = recipe.prefix
        self._lower_case = recipe.lower_case
        self._ignored_last_token = recipe.ignored_last_token

    def tokens(self, pairs: Pairs, context: int) -> list[Tokens]:
        """Returns one input for each document. It runs the model's template, so call it in a sandbox."""
        context = min(context, pairs.max_tokens or context)
        prompt = self._prefix if pairs.instruction is None else pairs.instruction
        read = self._rendered if self._uses_template() else self._joined
        inputs = []
        for index, (tokens, overflows) in enumerate(read(pairs, prompt, context)):
            if overflows and not pairs.truncate:
                raise ContextExceeded(
                    f"This model's maximum context length is {context} tokens, but `query` and "
                    f"`documents[{index}]` have more. Shorten them, or allow `truncation`.",
                    "documents",
                )
            if not tokens:
                raise InvalidRequest(f"`query` and `documents[{index}]` are both empty", "documents")
            end = len(tokens)
            while end > 1 and tokens[end - 1] == self._ignored_last_token:
                end -= 1
            inputs.append(tokens[:end])
        return inputs

    def _uses_template(self) -> bool:
        texts = ("first sample", "second sample")
        try:
            rendered = self._render(self._prefix, *texts) if self._may_use_template else ""
        except InvalidRequest:  # a template for chats may refuse these roles
            rendered = ""
        shows_both = all(text in rendered for text in texts)
        if self._needs_template and not shows_both:
            fault = self._template.syntax_fault() or "the chat template leaves out the query or the document"
            raise InvalidRequest(
                f"{fault}; load the model with a --chat-template that writes the roles `query` and `document`",
                "model",
            )
        return shows_both

    def _joined(self, pairs: Pairs, prompt: str, context: int) -> Iterator[tuple[Tokens, bool]]:
        """Yields each input, and whether the context cut it."""
        room = context - self._layout.special_tokens
        if room < 2:
            raise ContextExceeded(f"{context} tokens leave no room for a query and a document", "query")
        query = self._start_of(prompt + pairs.query, context)
        for text in pairs.documents:
            document = self._start_of(text, context)[: pairs.max_document_tokens]
            of_query, of_document = longest_first(len(query), len(document), room)
            overflows = len(query) + len(document) > room
            yield self._layout.join(query[:of_query], document[:of_document]), overflows

    def _rendered(self, pairs: Pairs, prompt: str, context: int) -> Iterator[tuple[Tokens, bool]]:
        """Yields each input, and whether the context cut it. A cut keeps what follows the document."""
        sample = self._start_of(self._render(prompt, pairs.query, "0"), context)
        if len(sample) > context:
            raise ContextExceeded(
                f"This model's maximum context length is {context} tokens, and `query` in its template "
                "leaves none for a document. Shorten it.",
                "query",
            )
        closing = _common_end(sample, self._start_of(self._render(prompt, pairs.query, "1"), context))
        around = len(sample) - 1  # the sample's document is one token
        for document in pairs.documents:
            tokens = self._start_of(self._render(prompt, pairs.query, document), context)
            wanted = around + (pairs.max_document_tokens or len(tokens))
            overflows = min(len(tokens), wanted) > context
            limit = min(context, wanted)
            if len(tokens) > limit:
                tokens = tokens[: limit - len(closing)] + closing
            yield tokens, overflows

    def _render(self, prompt: str, query: str, document: str) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += [("query", query), ("document", document)]
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._structured else text}
            for role, text in turns
        ]
        return self._template.render(messages, {"add_generation_prompt": False})

    def _start_of(self, text: str, context: int) -> Tokens:
        tokens, _ = start_of(self._tokenizer, text.lower() if self._lower_case else text, context)
        if max(tokens, default=0) >= self._vocab_size:
            raise InvalidRequest(
                f"a text has a token outside the model's vocabulary of {self._vocab_size}", "documents"
            )
        return tokens


def _common_end(one: Tokens, other: Tokens) -> Tokens:
    count = 0
    while count < min(len(one), len(other)) and one[-1 - count] == other[-1 - count]:
        count += 1
    return one[len(one) - count :]
